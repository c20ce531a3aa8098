import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from gpuenv.compat import Capability, Gpu
from gpuenv.doctor.examine import examine
from gpuenv.model.target import Machine, Platform, PythonVersion, Target
from tests.doctor.sites import ERROR, OLD_ABI_ERROR, write_files
from tests.support.elf import make_dll
from tests.support.environments import torch_files


def test_text_shows_code_package_evidence_and_fix(site, gpuenv):
    site.add_torch("2.2.2", "cu121")
    site.add("numpy", "2.0.2")
    result = gpuenv("doctor", "--python", site.env.prefix, "--gpu", "A100")
    assert result.code == 1
    assert result.out.splitlines() == [
        "numpy-abi: numpy",
        "  torch 2.2.2+cu121 needs numpy<2, not 2.0.2: it was built for numpy 1",
        f'  fix: gpuenv install "numpy<2" --python "{site.env.prefix}" --gpu A100',
        "",
        "1 problem found",
    ]


def test_the_active_environment_is_the_default(site, gpuenv, monkeypatch):
    site.add_torch()
    monkeypatch.setenv("VIRTUAL_ENV", str(site.env.prefix))
    result = gpuenv("doctor", "--gpu", "A100")
    assert result.out == "No problems found in torch 2.6.0+cu124 for A100 (8.0); nothing was run\n"


def test_nothing_is_imported_without_run(site, doctor, tmp_path):
    source = f"open({str(tmp_path / 'imported')!r}, 'w').close()\nraise ImportError('torn')"
    site.add("torch", "2.6.0", torch_files("2.6.0", "cpu") | {"torch/__init__.py": source})
    assert doctor(gpu="none").found == []
    assert not (tmp_path / "imported").exists()
    found = doctor("--run", gpu="none").only
    assert found.startswith("import-failed torch: ")
    assert "torn" in found
    assert "=> gpuenv doctor --run --fix " in found


def test_a_python_too_old_for_the_gpu_gets_a_new_environment(site):
    site.add_torch("1.10.2", "cu113", kernels="8.0 8.6")
    site.add_extension("torchvision", "0.11.3", kernels="8.0 8.6")
    env = replace(site.env, python=PythonVersion(3, 6), platform=Platform.LINUX_X86_64)
    machine = Machine(("node",), Platform.LINUX_X86_64, gpus=(Gpu("H100", "cuda", Capability(9, 0)),))
    report = examine(env, Target((machine,), env.python), options=["--python", "old", "--gpu", "H100"])
    assert {problem.fix for problem in report.problems} == {
        "gpuenv install torch torchvision --venv .venv-gpuenv --gpu H100"
    }
    assert "torch 2.0.0+cu118. No torch for Python 3.6 runs there" in report.problems[0].message


def test_run_says_what_it_imported(site, doctor):
    site.add_torch(variant="cpu")
    site.add_extension("fast-ops", needed=[])
    assert doctor("--run", gpu="none").json["verified"]["imported"] == ["torch", "fast-ops"]


def test_a_fault_is_not_told_twice_under_run(site, doctor):
    site.add_torch(variant="cpu")
    files = {"fast_ops/__init__.py": "raise ImportError('undefined symbol')"}
    site.add_extension("fast-ops", needed=[], undefined=[OLD_ABI_ERROR], files=files)
    assert doctor("--run", gpu="none").found == [("undefined-symbol", "fast-ops")]


def test_a_broken_driver_is_a_problem_and_the_rest_is_still_checked(site, tmp_path, monkeypatch):
    site.add_torch("2.2.2", "cu121")
    site.add("numpy", "2.0.2")
    script = "#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'\nexit 18\n"
    folder = write_files(tmp_path / "driver", {"nvidia-smi": script, "libnvidia-ml.so.1": "broken"})
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    command = [sys.executable, "-m", "gpuenv", "doctor", "--json", "--python", site.env.prefix]
    done = subprocess.run(command, capture_output=True, text=True)
    driver, numpy = json.loads(done.stdout)["problems"]
    assert (done.returncode, driver["code"], numpy["code"]) == (1, "driver-broken", "numpy-abi")
    assert "mismatch" in driver["message"]
    assert "restart" in driver["fix"]


@pytest.mark.parametrize(
    ("version", "installer", "vendor"),
    [("2.6.0a0+ecf3bae40a.nv25.1", "pip", "NVIDIA"), ("2.6.0", "conda", "conda")],
)
def test_a_vendors_torch_gets_advice_and_is_left_in_place(site, doctor, version, installer, vendor):
    site.add_torch(version, info={"INSTALLER": installer})
    found = doctor("--fix", "--yes", gpu="RTX 5090")
    assert f"comes from {vendor}" in found.only
    assert "=> gpuenv install torch --venv" in found.only
    assert found.json["changes"] == []


def test_a_windows_environment_is_judged_by_its_dlls(site):
    symbol = "?what@Error@c10@@UEBAPEBDXZ"
    dlls = {"torch/lib/c10.dll": make_dll(exported=[ERROR]), "torch/lib/torch_cuda.dll": make_dll("8.0")}
    site.add("torch", "2.4.0+cu124", torch_files("2.4.0", "cu124") | dlls)
    site.add("numpy", "2.1.0")
    site.add("fast-ops", "1.0", {"fast_ops/_C.pyd": make_dll(imports={"c10.dll": [symbol]})})
    env = replace(site.env, platform=Platform.WINDOWS_X86_64)
    report = examine(env, Target((Machine(("pc",), Platform.WINDOWS_X86_64),), env.python))
    assert [problem[:2] for problem in report.problems] == [
        ("undefined-symbol", "fast-ops"),
        ("numpy-abi", "numpy"),
    ]


def test_names_from_the_environment_stay_text(site, gpuenv):
    site.add_torch()
    site.add_extension("fast-ops", undefined=["_ZN3c107\x1b[2J\nboEv"])
    result = gpuenv("doctor", "--python", site.env.prefix, "--gpu", "A100")
    assert result.code == 1
    assert "\x1b" not in result.out


def test_packages_with_odd_records_and_versions_do_not_stop_it(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops", "not.a.version", requires=["torch ??", "torch>=1; python_version >= 'x'"])
    site.add("gone", "1.0", {"gone/_C.so": b"x", "gone/libscript.so": "INPUT(libc.so.6)"})
    (site.folder / "gone/_C.so").unlink()
    shutil.copytree(site.folder / "gone-1.0.dist-info", site.folder / "~one-1.0.dist-info")
    (site.folder / "nvidia_cusparse_cu12-12.3.1.170.dist-info/RECORD").write_bytes(b"\xff\x00,,\n")
    assert doctor().found == []


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--python", "nowhere"], "no Python at `nowhere`"),
        (["--yes"], "only for `--fix`"),
        (["--python-version", "3.6"], "not 3.6"),
    ],
)
def test_bad_input(gpuenv, arguments, says):
    result = gpuenv("doctor", *arguments)
    assert result.code == 2
    assert says in result.err
