import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpuenv as api
from tests.support.indexes import indexes

__all__ = ["indexes"]

K80 = {"gpus": "K80", "driver": "470.82", "python_version": "3.12", "platform": "linux-x86_64"}


def test_resolve_gives_what_the_command_prints(indexes, gpuenv):
    plan = api.resolve(["torch", "torchvision"], **K80)

    assert plan.package("Torch") == api.Package("torch", "2.7.1+cu118", "wheel", "table")
    assert plan.gpus == (api.Gpu("Tesla K80", "3.7", "native"),)
    options = [
        word for name, value in K80.items() for word in (f"--{name.replace('_', '-').rstrip('s')}", value)
    ]
    assert plan.to_json() == gpuenv("resolve", "torch", "torchvision", *options, "--json").json


def test_errors_carry_hints(indexes):
    with pytest.raises(api.NoSolutionError) as caught:
        api.resolve("torch>=2.8", **K80)

    assert "torch==2.7.1" in caught.value.hints[0]
    with pytest.raises(ValueError, match="rtx 39"):
        api.resolve("torch", gpus=["rtx 39"])


@pytest.mark.parametrize("number", [{"driver": 535}, {"python_version": 3.10}, {"gpus": [8.6]}])
def test_a_number_is_not_taken_for_a_version(number):
    with pytest.raises(api.InputError, match="is not a string"):
        api.resolve("torch", **K80 | number)


def test_the_documented_example_is_well_typed_and_a_mistake_is_not():
    root = Path(__file__).parents[1]
    [example] = re.findall(
        r"```python\n(.*?)```", (root / "docs/reference/api.md").read_text("utf-8"), re.DOTALL
    )
    script = Path("example.py").absolute()
    script.write_text(f"{example}\ngpuenv.resolve(driver=535)")
    command = [sys.executable, "-m", "mypy", script]

    checked = subprocess.run(command, cwd=root, capture_output=True, text=True)

    assert re.findall(r"example.py.*error: .*\[(.*)\]$", checked.stdout, re.MULTILINE) == ["arg-type"]
    assert (root / "gpuenv/py.typed").is_file()


def test_detect_reads_machine_files(tmp_path):
    (tmp_path / "lab.csv").write_text("host,gpu,driver\nnode1,A30,535.183\n")

    [machine] = api.detect(machine_files=tmp_path / "lab.csv")

    assert (machine.name, machine.driver, machine.gpus[0].capability) == ("node1", "535.183", "8.0")


def test_every_exported_name_exists_and_none_is_imported_early():
    assert all(hasattr(api, name) for name in api.__all__)
    code = "import gpuenv, sys; sys.exit('gpuenv.resolver' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_detect_says_what_was_assumed(tmp_path):
    (tmp_path / "lab.csv").write_text("host,gpu,glibc,platform\nnode1,A30,2.31,linux-x86_64\n")

    assert api.detect(machine_files=tmp_path / "lab.csv")[0].assumed == ("driver",)


def test_a_failure_of_the_system_is_one_of_our_errors(indexes, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))

    with pytest.raises(api.ToolError, match="gone"):
        api.resolve("torch", **K80)
