"""Unreachable indexes, and packages that come as folders, sdists or files."""

from pathlib import Path

import pytest

from tests.resolver.conftest import target_options

PASCAL = (
    "--gpu",
    "GTX 1080 Ti",
    "--driver",
    "580.95",
    "--python-version",
    "3.12",
    "--platform",
    "linux-x86_64",
)
NEWER_GLIBC = "cp38-abi3-manylinux_2_31_x86_64"
A100 = {"gpus": ["A100"], "driver": "535"}
EXTENSION = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
setup(name="rasterizer", version="1.2", install_requires=["tqdm"], ext_modules=[CUDAExtension("r", ["r.cu"])])
"""
# A backend of its own, so that uv needs no setuptools from the loopback index.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import os
{first}
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(folder + "/research-1.dist-info")
    with open(folder + "/research-1.dist-info/METADATA", "w") as file:
        file.write("Metadata-Version: 2.1\\nName: research\\nVersion: 1\\nRequires-Dist: torch>=2,<2.4\\n")
    return "research-1.dist-info"
"""


def test_offline_answers_from_the_shipped_data(resolve, indexes):
    result = resolve("torch==2.7.1", "torchvision", "--offline", gpus=["K80"], driver="470.82")

    assert result.versions == {"torch": "2.7.1+cu118", "torchvision": "0.22.1+cu118"}
    assert "shipped data" in " ".join(result.json["warnings"])
    assert indexes.requests == []


def test_resolve_goes_on_without_pytorchs_index(gpuenv, indexes, unused_url):
    result = gpuenv("resolve", "torch", "torchvision", *PASCAL, "--torch-index", unused_url, "--json")

    assert [p["version"] for p in result.json["packages"][:2]] == ["2.14.1+cu126", "0.29.1+cu126"]
    assert "could not be reached" in " ".join(result.json["warnings"])


def test_lock_stops_and_names_what_pypi_has(gpuenv, indexes, unused_url):
    result = gpuenv("lock", "torch", *PASCAL, "--torch-index", unused_url)

    assert result.code == 3
    assert "`--torch-index none` gives torch 2.7.1" in result.err


def test_lock_goes_on_if_the_best_stack_is_on_pypi(gpuenv, indexes, unused_url):
    result = gpuenv("lock", "torch==2.7.1", *PASCAL, "--torch-index", unused_url)

    assert result.code == 0
    assert "torch==2.7.1" in result.out


def test_an_unreachable_nightly_channel_is_not_replaced_by_stable(gpuenv, indexes, unused_url):
    assert gpuenv("resolve", "torch", *PASCAL, "--torch-index", unused_url, "--channel", "nightly").code == 3


def test_a_nightly_is_read_and_brings_its_triton(resolve, publish):
    triton = "pytorch-triton==3.9.0+git1"
    publish(
        "torch", "2.17.0.dev20261220+cu132", variant="nightly/cu132", code="8.0", abi="", requires=[triton]
    )
    publish("pytorch-triton", "3.9.0+git1", variant="nightly/cu132")

    result = resolve("torch", "--channel", "nightly", gpus=["A100"], driver="595")

    assert result.versions == {"torch": "2.17.0.dev20261220+cu132", "pytorch-triton": "3.9.0+git1"}


def test_a_folder_that_compiles_is_built_and_not_run(resolve):
    Path("ext").mkdir()
    Path("ext/setup.py").write_text(EXTENSION + "open('ran', 'w')")

    result = resolve("./ext", "torch==2.5.1", **A100)

    assert {"name": "rasterizer", "version": "1.2", "source": "build"}.items() <= result.json["packages"][
        1
    ].items()
    assert "tqdm" in result.versions
    assert not Path("ext/ran").exists()


def test_a_limit_that_only_the_build_backend_knows(resolve):
    Path("project").mkdir()
    Path("project/pyproject.toml").write_text(PYPROJECT)
    Path("project/backend.py").write_text(BACKEND.format(first=""))

    assert resolve("./project", **A100).versions["torch"] == "2.3.1"


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": PYPROJECT, "backend.py": BACKEND.format(first="import torch")},
        {"pyproject.toml": PYPROJECT.replace("[]", '["torch"]'), "backend.py": BACKEND.format(first="")},
    ],
)
def test_an_unlisted_sdist_that_needs_torch_is_built(files, resolve, publish, indexes):
    publish("research", "1", sdist=files)

    result = resolve("research", **A100)

    assert next(p["source"] for p in result.json["packages"] if p["name"] == "research") == "build"


def test_a_wheel_file_is_held_to_its_code(resolve, make):
    filename, data = make("fastops", "1", code="9.0", cudart=12, requires=["torch"])
    Path(filename).write_bytes(data)

    result = resolve(f"./{filename}", **A100)

    assert result.code == 1
    assert "does not run on A100" in result.err


@pytest.mark.parametrize("newer_code", ["9.0", "7.0 ptx7.0 cuda12.1"])
def test_as_many_releases_are_read_as_it_takes(resolve, publish, newer_code):
    for minor in range(10, 16):
        code = "8.0" if minor == 10 else newer_code
        publish("vllm", f"0.{minor}", code=code, cudart=12, requires=["torch==2.4.1"])

    result = resolve("vllm", **A100)

    assert (result.versions["vllm"], result.json["gpus"][0]["runs"]) == ("0.10", "native")


def test_releases_that_clash_alike_are_passed_over(resolve, publish):
    publish("vllm", "0.7", code="8.0", cudart=12, requires=["torch==2.4.1", "numpy<2", "cupy-cuda12x"])
    for major in range(13, 19):
        numpy = "numpy" if major == 13 else "numpy>=2"
        publish("cupy-cuda12x", str(major), code="8.0", abi="", requires=[numpy])

    assert resolve("vllm==0.7", **A100).versions["cupy-cuda12x"] == "13"


def test_a_hint_about_an_assumed_fact_comes_first(gpuenv, publish):
    publish("vllm", "0.11", code="8.0", cudart=12, requires=["torch==2.4.1"])
    publish("vllm", "0.12", code="8.0", cudart=12, requires=["torch==2.4.1"], tag=NEWER_GLIBC)
    target = ["--gpu", "A100", "--driver", "570", "--python-version", "3.12", "--platform", "linux-x86_64"]

    hints = gpuenv("resolve", "vllm>=0.12", *target, "--json").json["error"]["hints"]

    assert hints[0].endswith("with vllm 0.12; if the machine has it, add `--glibc 2.31`")
    assert "vllm==0.11" in hints[1]


def test_check_knows_what_packages_do_when_first_used(gpuenv, publish):
    publish("transformers", "5", requires=["torch>=2.6; extra == 'torch'"])
    publish("gsplat", "1.4.0", requires=["torch"])
    Path("pins.txt").write_text("torch==2.4.1\ntransformers==5\ngsplat==1.4.0\n")

    result = gpuenv("check", "pins.txt", *target_options(**A100), "--json")

    assert result.code == 1
    assert "transformers 5 needs torch>=2.6, not 2.4.1" in result.json["problems"][0]["message"]
    assert "whether gsplat 1.4.0 runs is unknown" in " ".join(result.json["warnings"])


def test_offline_with_nothing_cached_still_gives_the_newest(resolve, monkeypatch, tmp_path):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "empty"))

    result = resolve(
        "torch", "torchvision", "--offline", "--torch-index", "none", gpus=["H100"], driver="580.95"
    )

    assert result.versions == {"torch": "2.16.0", "torchvision": "0.29.2"}


def test_a_warning_of_uvs_outlives_the_cache(resolve, publish):
    publish("small", "1")

    first, second = (resolve("small[missing]").json["warnings"] for _ in range(2))

    assert first == second
    assert "does not have an extra named `missing`" in first[0]


def test_a_release_that_clashes_with_a_pin_is_not_read(resolve, publish, indexes):
    publish("small", "1")
    for version, wanted in (("0.0.30", "small"), ("0.0.31", "small>1")):
        publish("xformers", version, code="8.0", cudart=12, requires=["torch==2.7.1", wanted])

    result = resolve("xformers", "small==1", gpus=["A100"], driver="580.95")

    assert result.versions["xformers"] == "0.0.30"
    fitting, clashing = (sum(v in request.path for request in indexes.requests) for v in ("0.0.30", "0.0.31"))
    assert clashing < fitting


def test_a_search_that_gives_up_does_not_claim_that_nothing_fits(resolve, monkeypatch):
    monkeypatch.setattr("gpuenv.resolver.provider._MAX_ROUNDS", 1)

    assert "no answer settled" in resolve("torch", gpus=["A100"]).json["error"]["message"]
