"""A check for each listing that has no file name, and so is not read by a later command of its page."""

import contextlib
import io
import shutil
from pathlib import Path

import requests

from gpuenv.compat import CudaVersion
from gpuenv.data.recipes import load_recipe


@contextlib.contextmanager
def _as_settings(text):
    """Only for a moment, and only for offline commands: the hosts in it are made up."""
    Path("gpuenv.toml").write_text(text)
    yield
    Path("gpuenv.toml").unlink()


def _gpus_by_machine(gpuenv, text):
    machines = gpuenv("detect", "--machine", "-", "--json", stdin=text).json["machines"]
    return {machine["name"]: [gpu["capability"] for gpu in machine["gpus"]] for machine in machines}


def api_example(gpuenv, text):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(text, {})
    here, plan = printed.getvalue().splitlines()
    assert here.endswith("580.95.05 ['8.0']")
    assert plan == "cu126 2.14.1+cu126 525.60.13"


def recipe(gpuenv, text):
    with _as_settings(text):
        old, new = (load_recipe("my-kernels", CudaVersion(major, 0), "2.9.0") for major in (12, 13))
    assert "openblas" in old.libraries
    assert set(new.nvcc_flags) > set(old.nvcc_flags)


def companion(gpuenv, text):
    with _as_settings(text):
        result = gpuenv("resolve", "labops", "--gpu", "Tesla P40", "--offline")
    assert result.code == 1
    assert "7.0" in result.err


def companion_or_recipe(gpuenv, text):
    check = recipe if ".build]" in text else companion
    check(gpuenv, text)


def config(gpuenv, text):
    Path("fleet.toml").write_text('version = 1\n[[machine]]\nname = "node"\ngpus = ["Tesla P40"]\n')
    shutil.copy(requests.certs.where(), "campus-ca.pem")
    with _as_settings(text):
        plan = gpuenv("resolve", "torch", "--offline", "--json").json
    assert [gpu["capability"] for gpu in plan["gpus"]] == ["6.1"]


def machine_file(gpuenv, text):
    nodes = {f"node0{number}": ["6.1"] * 4 for number in range(1, 9)}
    assert _gpus_by_machine(gpuenv, text) == nodes | {"desk": ["12.0"]}


def spreadsheet(gpuenv, text):
    assert _gpus_by_machine(gpuenv, text) == {"node01": ["6.1", "6.1"], "node02": ["8.0", "7.5"]}


CHECKS = {
    ("reference/api.md", "python"): api_example,
    ("reference/companions.md", "toml"): companion_or_recipe,
    ("reference/configuration.md", "toml"): config,
    ("reference/machine-files.md", "toml"): machine_file,
    ("reference/machine-files.md", "csv"): spreadsheet,
}
