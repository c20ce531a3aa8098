"""The whole output of each command."""

from pathlib import Path

import pytest

from tests.doctor.logs import LOGS
from tests.doctor.sites import Site, extension
from tests.support.environments import make_venv
from tests.support.snapshots import transcript

SYSTEM = "--platform linux-x86_64 --glibc 2.28"
TARGET = f"{SYSTEM} --python-version 3.11"
LAB = "host,gpu,driver\nnode07,Tesla P40,470.256.02\ndesk,RTX 5090,580.95.05\n"
COMMANDS = {
    "detect": f"detect --machine lab.csv {SYSTEM}",
    "detect-json": f"detect --gpu A100 --driver 535.183 {SYSTEM} --json",
    "detect-unknown-card": "detect --gpu Voodoo",
    "resolve": f"resolve torch torchvision --gpu P40 --driver 535.183 {TARGET}",
    "resolve-json": f"resolve torch --gpu none {TARGET} --json",
    "resolve-refused": f"resolve torch --machine lab.csv {TARGET}",
    "resolve-split": f"resolve torch --machine lab.csv --split {TARGET}",
    "lock": f"lock torch --gpu A100 --driver 535.183 {TARGET} -o gpu.lock",
    "lock-over-a-persons-file": f"lock torch --gpu A100 --driver 535.183 {TARGET} -o old.txt",
    "check": f"check old.txt --gpu A100 --driver 535.183 {SYSTEM} --python-version 3.10",
    "check-clean": f"check old.txt --gpu V100 --driver 535.183 {SYSTEM} --python-version 3.10",
    "inspect": "inspect kernels.so --gpu P40 --gpu A100 --driver 580.95",
    "cache": "cache clear toolchains",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_command(name, gpuenv, indexes, snapshot, monkeypatch):
    monkeypatch.setenv("GPUENV_CACHE_DIR", str(Path("cache").absolute()))
    Path("lab.csv").write_text(LAB)
    Path("old.txt").write_text("# for the paper\ntorch==1.12.1\n")
    Path("kernels.so").write_bytes(extension("8.0 9.0"))

    assert transcript(gpuenv(*COMMANDS[name].split())) == snapshot


@pytest.mark.parametrize("gpu", ["A100", "P40"])
def test_doctor(gpu, gpuenv, snapshot, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "no-cuda")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    site = Site(make_venv(Path("env").absolute()))
    site.add_torch()
    site.add_extension("fused", kernels="9.0")

    result = gpuenv("doctor", "--python", "env", "--gpu", gpu, "--driver", "550.90", *SYSTEM.split())

    assert transcript(result) == snapshot


@pytest.mark.parametrize("name", LOGS)
def test_explain(name, gpuenv, snapshot):
    assert transcript(gpuenv("explain", stdin=LOGS[name].text)) == snapshot
