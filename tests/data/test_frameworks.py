import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuenv.data.frameworks import TORCH, is_gpu_runtime
from gpuenv.data.torch_tables import shipped_tables
from gpuenv.doctor.torch_builds import variants_of
from gpuenv.model.target import Platform


def test_every_gpu_library_that_a_torch_requires_is_a_runtime_package():
    lines = {
        line
        for (project, *_), metadata in shipped_tables().requires.items()
        for line in metadata.requires_dist
        if project == "torch"
    }
    names = {canonicalize_name(Requirement(line).name) for line in lines}
    libraries = {name for name in names if name.startswith(("nvidia", "cuda", "triton"))}
    assert len(libraries) > 20
    assert set(filter(is_gpu_runtime, names)) == libraries


@pytest.mark.parametrize("name", ["pytorch-triton-rocm", "triton-xpu", "rocm-sdk-core", "cuda-pathfinder"])
def test_other_makes_have_runtime_packages_too(name):
    assert is_gpu_runtime(name)


@pytest.mark.parametrize(
    "name", ["nvidia-ml-py", "nvidia-dali-cuda120", "cuda-python", "tritonclient", "triton-windows"]
)
def test_a_package_that_users_choose_for_themselves_is_not_a_runtime_package(name):
    assert not is_gpu_runtime(name)


@pytest.mark.parametrize(
    ("name", "version", "fits"),
    [
        ("torch", "0.4.1", False),
        ("torchaudio", "0.9.1", True),
        ("torchaudio", "0.10.0", False),
        ("torchtext", "0.18.0", True),
        ("xformers", "0.0.1", False),
    ],
)
def test_releases_without_gpu_code_fit_any_variant(name, version, fits):
    assert TORCH.fits_any_variant(name, Version(version)) is fits


def test_the_wheels_in_the_root_of_torchs_index_are_cpu_builds():
    in_root = [
        w for w in shipped_tables().index_wheels("torch", Platform.LINUX_AARCH64) if w.folder == "root"
    ]
    assert {wheel.variant for wheel in in_root} == {"cpu"}
    assert "cpu" in variants_of(Version(in_root[0].label), Platform.LINUX_AARCH64)
