import re
from pathlib import Path

import pytest

from gpuenv.formats.read.lockfile import read_lock
from tests.support.locks import PYTHON, make_project, versions

LINUX = ("--platform", "linux-x86_64", "--python-version", PYTHON)
T4 = ("--gpu", "T4", "--driver", "580.95", *LINUX)
NAMES = ["lock.txt", "pylock.toml", "env.yml", "Dockerfile"]
PROJECT = '[project]\nname = "a"\nversion = "1"\ndependencies = ["torch"]\n'
HASH = f"--hash=sha256:{'0' * 64}"

pytestmark = pytest.mark.usefixtures("warm_indexes")


def without_contents(path):
    """The header as the first release wrote it."""
    path.write_text(re.sub(r"(?m)^# contents = .*\n", "", path.read_text()))


def test_a_file_pinned_by_hand_needs_force(gpuenv, write):
    text = "# 2.32 breaks the proxy\nrequests==2.27.1\ntqdm==4.67.1\nsix==1.0  # eval\n"
    arguments = ("lock", "requests", *T4, "-o", write("requirements.txt", text))
    result = gpuenv(*arguments)
    assert (result.code, Path("requirements.txt").read_text()) == (2, text)
    named = [line.strip() for line in result.err.splitlines() if line.startswith("  ")]
    assert named == ["# 2.32 breaks the proxy", "tqdm==4.67.1", "six==1.0  # eval"]
    assert gpuenv(*arguments, "--force").code == 0
    assert versions("requirements.txt")["requests"] == "2.27.1"


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize(
    ("name", "before", "added"),
    [
        ("lock.txt", r"\Z", "six==1.0"),
        ("lock.txt", r"\Z", f"six==1.0 {HASH}"),
        ("lock.txt", r"\Z", "--extra-index-url http://127.0.0.1:1/simple"),
        ("lock.txt", r"^tqdm", "# ask Ada first"),
        ("lock.txt", r"^tqdm", "# batch = 32"),
        ("lock.txt", r"^# machines", "# # ask Ada first"),
        ("lock.txt", r"^# Install", "# ask Ada first"),
        ("pylock.toml", r"^\[\[packages", "# ask Ada first"),
        ("pylock.toml", r"\Z", "[tool.mine]"),
        ("env.yml", r"\Z", "      - six==1.0"),
        ("env.yml", r"^name", "# ask Ada first"),
        ("Dockerfile", r"^GPUENV_LOCK", "six==1.0"),
        ("Dockerfile", r"^WORKDIR", "# ask Ada first"),
    ],
)
def test_a_line_added_to_a_lock_needs_force(gpuenv, name, before, added, first_release):
    path, arguments = Path(name), ("lock", "tqdm", *T4, "-o", name)
    assert gpuenv(*arguments).code == 0
    fresh = path.read_text()
    if first_release:
        without_contents(path)
    path.write_text(edited := re.sub(f"(?m)(?={before})", f"{added}\n", path.read_text(), count=1))
    result = gpuenv(*arguments)
    assert (result.code, path.read_text()) == (2, edited)
    assert [line for line in result.err.splitlines() if line.startswith("  ")] == [
        f"  {added.replace(HASH, '').strip()}"
    ]
    assert (gpuenv(*arguments, "--force").code, path.read_text()) == (0, fresh)


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_what_gpuenv_wrote_may_go(gpuenv, name, first_release):
    make_project("tool", "tool", ["requests"])
    Path("wheels").mkdir()
    assert gpuenv("lock", "torch", "-e", "./tool", "-f", "wheels", *T4, "-o", name).code == 0
    if first_release:
        without_contents(Path(name))
    result = gpuenv("lock", "tqdm", *T4, "-o", name)
    assert (result.code, list(versions(name))) == (0, ["tqdm"]), result.err


def test_a_marker_added_to_a_pin_needs_force(gpuenv):
    path, arguments = Path("lock.txt"), ("lock", "tqdm", *T4, "-o", "lock.txt")
    assert gpuenv(*arguments).code == 0
    path.write_text(path.read_text().replace("tqdm==4.67.1", "tqdm==4.67.1 ; os_name == 'posix'"))
    result = gpuenv(*arguments)
    assert (result.code, "os_name == 'posix'" in result.err) == (2, True)


def test_an_edited_part_of_a_split_is_not_deleted(gpuenv, write):
    write("lab.csv", "host,gpu,driver\nold,GTX 1080 Ti,580.95\nnew,RTX 5090,580.95\n")
    assert gpuenv("lock", "torch>=2.11", "--machine", "lab.csv", *LINUX, "--split", "-o", "l.txt").code == 0
    part = Path("l-cu126.txt")
    part.write_text(part.read_text() + "# for the old cards\n")
    result = gpuenv("lock", "torch>=2.11", *T4, "-o", "l.txt")
    assert (result.code, "# for the old cards" in result.err, part.exists()) == (2, True, True)


def test_a_projects_own_source_needs_force(gpuenv, write, warm_indexes):
    index = f'[[tool.uv.index]]\nname = "mine"\nurl = "{warm_indexes.torch_url}/cu118"\nexplicit = true\n'
    text = f'{PROJECT}[tool.uv.sources]\ntorch = {{ index = "mine" }}\n{index}'
    arguments = ("lock", "--gpu", "5090", *T4[2:], "-o", write("pyproject.toml", text))
    result = gpuenv(*arguments)
    assert (result.code, "the source of torch" in result.err) == (2, True)
    assert Path("pyproject.toml").read_text() == text
    assert [gpuenv(*arguments, "--force").code, gpuenv(*arguments).code] == [0, 0]


@pytest.mark.parametrize("name", [*NAMES, "pyproject.toml"])
def test_the_machines_stay_until_options_replace_them(gpuenv, write, name):
    write("pyproject.toml", PROJECT)
    nodes = "".join(f"n{number},GTX 1080 Ti,535.183\n" for number in range(12))
    write("lab.csv", f"host,gpu,driver\n{nodes}big,A100,580.95\n")
    assert gpuenv("lock", "torch", "--machine", "lab.csv", "--python-version", "3.11", "-o", name).code == 0
    before = Path(name).read_text()
    Path("lab.csv").unlink()
    assert (gpuenv("lock", "torch", "-o", name).code, Path(name).read_text()) == (0, before)
    assert (gpuenv("lock", "torch", "--glibc", "2.28", "-o", name).code, Path(name).read_text()) == (
        2,
        before,
    )
    assert gpuenv("lock", "torch", *T4, "-o", name).code == 0
    assert "1080" not in Path(name).read_text()


def test_a_lock_from_the_fleet_in_the_settings_follows_it(gpuenv, write):
    write("gpuenv.toml", 'machines = ["lab.csv"]\n')
    for card in ("T4", "A100"):
        write("lab.csv", f"host,gpu,driver\nn,{card},580.95\n")
        assert gpuenv("lock", "tqdm", "-o", "lock.txt").code == 0
        assert card in read_lock(Path("lock.txt")).machines[0].gpus[0].name
