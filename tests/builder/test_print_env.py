import json
import platform
import re
import shutil
import subprocess
import sys

import pytest

from gpuenv.base.errors import InputError
from gpuenv.builder.print_env import login_shell, script
from tests.support.builds import write_tree

PROGRAMS = ["bash", "dash", "zsh", "tcsh", "bsd-csh", "fish", "pwsh"]
OPTIONS = {"tcsh": ["-f"], "bsd-csh": ["-f"], "fish": ["--no-config"], "pwsh": ["-NoProfile", "-File"]}
INSTALLED = {name: shutil.which(name) for name in PROGRAMS}
AWKWARD = {
    "LIST": "6.1;8.0+PTX",
    "QUOTES": 'it\'s "both" \u2018and\u2019',
    "ACTIVE": "$(echo a) `echo b` $HOME !! \\ \\' * ~ {a,b} # & |",
    "DASH": "-n  two",
}


def variables_after(program, settings, folder):
    if not INSTALLED[program]:
        pytest.skip(f"needs {program}")
    show = f"{'& ' * (program == 'pwsh')}'{sys.executable}' -S show.py\n"
    write_tree(folder, {"show.py": "import json, os; print(json.dumps(dict(os.environ)))"})
    (folder / "script.ps1").write_text(settings + show, encoding="utf-8")
    command = [INSTALLED[program], *OPTIONS.get(program, ()), "script.ps1"]
    return json.loads(subprocess.check_output(command, cwd=folder))


@pytest.mark.parametrize("program", PROGRAMS)
def test_real_shells_read_back_exactly_what_was_set(program, tmp_path, monkeypatch):
    monkeypatch.setenv("POWERSHELL_TELEMETRY_OPTOUT", "1")
    monkeypatch.setenv("POWERSHELL_UPDATECHECK", "Off")
    text = script(AWKWARD, "/it's a!/bin", login_shell(f"/bin/{program}", windows=False))
    variables = variables_after(program, text, tmp_path)
    assert {name: variables[name] for name in AWKWARD} == AWKWARD
    assert variables["PATH"].startswith("/it's a!/bin:/")


@pytest.mark.parametrize(
    ("program", "line"),
    [
        ("bash", 'eval "$({})"\n'),
        ("tcsh", 'eval "`{}`"\n'),
        ("bsd-csh", 'eval "`{}`"\n'),
        ("fish", "{} | source\n"),
    ],
)
def test_the_documented_way_to_load_the_settings(build, tmp_path, program, line):
    result = build(
        "--print-env", "--shell", login_shell(program, windows=False), "--gpu", "P40", "--gpu", "A30"
    )
    write_tree(tmp_path, {"settings": result.out})
    variables = variables_after(program, line.format("sed -n p settings"), tmp_path)
    assert (variables["TORCH_CUDA_ARCH_LIST"], variables["FORCE_CUDA"]) == ("6.1;8.0+PTX", "1")
    nvcc = shutil.which("nvcc", path=variables["PATH"])
    assert nvcc == f"{variables['CUDA_HOME']}/bin/nvcc"
    assert b"release 12.9" in subprocess.check_output([nvcc, "--version"])


def test_a_packages_own_variable_is_printed(build):
    variables = build("tiny-cuda-nn", "--print-env", "--json", "--gpu", "6.1", "--gpu", "8.6").json[
        "variables"
    ]
    assert variables["TCNN_CUDA_ARCHITECTURES"] == "61,86"


def test_printed_settings_do_not_become_the_next_builds_compilers(build, monkeypatch, bare_machine):
    first = build("--print-env", "--json").json
    for name, value in first["variables"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{first['path_prefix']}:{bare_machine}")
    assert build("--print-env", "--json").json == first


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86's instructions")
def test_code_for_this_processor_compiles_by_hand_and_a_wheel_names_the_flag(build, demo):
    crc = "#include <nmmintrin.h>\nunsigned crc(unsigned n) { return _mm_crc32_u32(0, n); }\n"
    words = ["-march=native", "-c", "crc.cpp"]
    step = f"import os, subprocess; subprocess.check_call([os.environ['CXX'], *{words}])"
    compiler = build("--print-env", "--json").json["variables"]["CXX"]
    write_tree(demo, {"crc.cpp": crc, "before.py": step})
    assert subprocess.run([compiler, *words], cwd=demo).returncode == 0

    refused = build("demo", "--json")
    recipe = re.search(r"`(cxx_flags.*?)`", refused.json["error"]["hints"][0])[1]
    write_tree(demo.parent, {"gpuenv.toml": f"[companions.demo.build]\n{recipe}\n"})
    assert (refused.code, build("demo").code) == (3, 0)


def test_a_control_character_is_refused():
    with pytest.raises(InputError, match="control character"):
        script({"A": "one\ntwo"}, None, "csh")
