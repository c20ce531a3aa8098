"""Real stacks, really installed from PyPI and imported. Each takes up to 12 GB, and is deleted afterwards."""

import shutil

import pytest

from gpuenv.environment.discovery import find_environment, installed_variant
from tests.support.environments import other_python, output_of, versions

pytestmark = pytest.mark.big

P40 = ("--gpu", "Tesla P40", "--driver", "535.183")
V100 = ("--gpu", "V100", "--driver", "535.183")
A100 = ("--gpu", "A100", "--driver", "535.183")
H100 = ("--gpu", "H100", "--driver", "580.95")
COMPUTES = "import torch; print(int(torch.ones(2, 2).matmul(torch.ones(2, 2)).sum()))"


@pytest.fixture
def install(gpuenv, tmp_path):
    def run(python, *arguments):
        result = gpuenv("install", *arguments, "--venv", "venv", "--python", other_python(python), "--json")
        assert result.code == 0, result.out + result.err
        env = find_environment("venv")
        assert output_of(env, COMPUTES) == "8"
        return env, result.json["verified"]["imported"]

    yield run
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def test_the_family_for_a_tesla_p40(install):
    env, imported = install("3.11", "torch", "torchvision", "torchaudio", *P40)
    assert {"torch": "2.7.1", "torchvision": "0.22.1", "torchaudio": "2.7.1"}.items() <= versions(env).items()
    assert {"torch", "torchvision", "torchaudio"} <= set(imported)


def test_xformers_for_a_v100(install):
    env, imported = install("3.11", "xformers", *V100)
    assert {"xformers": "0.0.30", "torch": "2.7.0"}.items() <= versions(env).items()
    assert "xformers" in imported
    assert (
        output_of(env, "from xformers import _cpp_lib; print(_cpp_lib._cpp_library_load_exception)") == "None"
    )


def test_vllm_on_driver_535(install):
    env, imported = install("3.12", "vllm", *A100)
    assert "vllm" in imported
    assert installed_variant(env).startswith("cu12")
    assert tuple(map(int, versions(env)["vllm"].split(".")[:2])) >= (0, 10)


def test_fastai_caps_torch(install):
    env, _ = install("3.11", "fastai==2.7.15", *A100)
    assert (versions(env)["torch"], installed_variant(env)) == ("2.3.1", "cu121")
    output_of(env, "import fastai.torch_core, torchvision.ops")


@pytest.mark.parametrize(("python", "torch"), [("3.6", "1.10.1"), ("3.7", "1.13.1")])
def test_an_old_python_through_pip(install, python, torch):
    env, imported = install(python, "torch", "torchvision", *P40)
    assert (versions(env)["torch"], env.distributions()["torch"].installer) == (torch, "pip")
    assert "torchvision" in imported
    assert output_of(env, "import torch; print(torch.ones(1).numpy())") == "[1.]"


def test_a_cuda_13_stack_is_replaced_by_a_cuda_12_one(install, gpuenv):
    env, _ = install("3.11", "torch==2.14.1", "torchvision", *H100)
    assert installed_variant(env) == "cu130"
    env, imported = install("3.11", "torch", *P40)
    assert (versions(env)["torch"], versions(env)["torchvision"]) == ("2.7.1", "0.22.1")
    assert "torchvision" in imported
    assert not (env.site_dirs[0] / "nvidia/cu13").exists()
    assert output_of(env, "import torch; print(torch.backends.cudnn.version())") == "90501"
    assert gpuenv("doctor", "--python", "venv", *P40, "--json").json["problems"] == []
