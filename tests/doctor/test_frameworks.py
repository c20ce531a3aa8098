"""GPU packages that do not use torch: their CUDA libraries, their files, and the way to load them."""

import pytest

from tests.doctor.sites import CUDART, cudnn_files, write_files
from tests.support.elf import make_library
from tests.support.wheels import make_wheel

CUBLAS = "libcublas.so.12.99"


def add_cublas(site):
    site.add("nvidia-cublas-cu12", "12.9.1", {f"nvidia/cublas/lib/{CUBLAS}": make_library(soname=CUBLAS)})
    return site.folder.resolve() / "nvidia/cublas/lib"


def add_translator(site, opens=CUBLAS, requires=(), **links):
    library = make_library("6.1 8.0", rodata=f"\0{opens}\0".encode(), **links)
    site.add("translator", "4.0", {"translator/_ext.so": library}, requires=requires)


def add_plugin(site, major=12, cudnn="7.5 8.0"):
    """Add a framework like `jax[cuda12]`."""
    plugin, wheel = f"arrays-cuda{major}-plugin", f"nvidia-cudnn-cu{major}"
    site.add("arrays", "1.0", requires=[f"{plugin}[with-cuda]; extra == 'cuda{major}'"])
    files = {"plugin/core.so": make_library("6.1 8.0")}
    site.add(plugin, "1.0", files, requires=[f"{wheel}; extra == 'with-cuda'"])
    site.add(wheel, "9.20.0", cudnn_files(units=[cudnn], mark=b"x" * major))


def test_an_opened_library_must_be_installed_and_on_the_path(site, doctor, monkeypatch):
    add_translator(site)
    assert doctor().found == [("missing-library", "translator")]
    assert doctor(gpu="none").found == []
    folder = add_cublas(site)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/mpi")
    assert doctor().only.startswith("library-path translator: ")
    assert doctor().problems[0]["fix"] == f'export LD_LIBRARY_PATH="{folder}:/opt/mpi"'
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    assert doctor().found == []


@pytest.mark.parametrize(
    "way", [{"rpath": "$ORIGIN/../nvidia/cublas/lib"}, {"requires": ["cuda-pathfinder"]}]
)
def test_a_package_that_finds_the_wheels_needs_no_variable(site, doctor, way):
    add_translator(site, **way)
    add_cublas(site)
    result = doctor()
    assert (result.problems, result.warnings) == ([], [])


def test_a_library_that_torch_loads_takes_the_variable_or_torch(site, doctor):
    site.add_torch()
    add_translator(site, opens=CUDART)
    result = doctor()
    assert result.found == []
    assert "unless torch is imported first: export LD_LIBRARY_PATH=" in result.warnings[0]
    site.add("transcriber", "1.0", requires=["torch", "translator"])
    assert doctor().warnings == []


def test_a_toolkit_supplies_a_library(site, doctor, tmp_path, monkeypatch):
    home = write_files(tmp_path / "cuda", {f"lib64/{CUBLAS}": make_library()})
    monkeypatch.setenv("CUDA_HOME", str(home))
    add_translator(site)
    assert doctor().problems[0]["fix"] == f"export LD_LIBRARY_PATH={home}/lib64"
    add_translator(site, requires=["cuda-pathfinder"])
    assert doctor().found == []


def test_nvidias_libraries_are_judged_only_if_something_uses_them(site, doctor):
    site.add("nvidia-cudnn-cu12", "9.20.0", cudnn_files(units=["7.5 8.0"]))
    assert doctor(gpu="GTX 1080 Ti").found == []
    add_plugin(site)
    assert doctor(gpu="GTX 1080 Ti").found == [("no-kernel", "nvidia-cudnn-cu12")]
    assert doctor().found == []


def test_a_cuda_that_the_driver_cannot_run_is_told_once(site, doctor):
    add_plugin(site, 13)
    assert doctor(driver="550").found == [("driver-too-old", "arrays-cuda13-plugin")]


def test_torchs_cudnn_overwrote_another_frameworks(site, doctor):
    add_plugin(site, 13)
    site.add_torch()
    assert doctor().found == [("overwritten", "nvidia-cudnn-cu13")]


def test_the_cpu_edition_must_not_overwrite_the_gpu_edition(site, doctor):
    gpu = {"runtime/__init__.py": "# GPU\n" * 50, "runtime/cuda.so": make_library("8.0")}
    site.add("runtime-gpu", "1.0", gpu)
    site.add("runtime", "1.0", {"runtime/__init__.py": "# CPU\n" * 40})
    assert doctor().found == [("overwritten", "runtime-gpu")]
    site.add("runtime-gpu", "1.0", gpu)
    assert doctor().found == []


def test_a_package_with_only_triton_kernels(site, doctor):
    site.add("kernels", "1.0", requires=["triton>=2.3"])
    assert doctor().found == [("missing-triton", "kernels")]
    site.add("triton", "3.3.1")
    assert doctor().found == []
    assert doctor(gpu="GTX 1080 Ti").found == [("no-kernel", "kernels")]


def test_the_real_glibc_of_gpu_code_overrules_its_tag(site, doctor):
    site.add(
        "ops", "1.0", {"ops/_C.so": make_library("8.0", glibc="2.32")}, tag="py3-none-manylinux_2_28_x86_64"
    )
    assert doctor(glibc="2.28").found == [("glibc", "ops")]


def test_a_package_without_its_extra_for_cuda(site, doctor):
    requires = ["nvidia-cublas-cu11; extra == 'with-cuda'"]
    site.add("arrays-cuda11-plugin", "1.0", {"plugin/core.so": make_library("8.0")}, requires=requires)
    assert '=> gpuenv install "arrays-cuda11-plugin[with-cuda]==1.0"' in doctor().only
    site.add("server", "1.0", requires=["arrays-cuda11-plugin"])
    assert doctor().found == []
    site.add("server", "1.0")
    site.add("nvidia-cublas-cu11", "11.11", {"nvidia/cublas/lib/libcublas.so.11": make_library()})
    assert doctor().found == []


def test_a_fix_moves_a_framework_to_the_extra_that_runs(site, doctor, indexes):
    requires = [f"arrays-cuda{major}-plugin; extra == 'cuda{major}'" for major in (12, 13)]
    indexes.add(*make_wheel("arrays", "1.0", requires=requires))
    for major in (12, 13):
        indexes.add(*make_wheel(f"arrays-cuda{major}-plugin", "1.0"))
    site.add("arrays", "1.0", requires=requires)
    site.add("arrays-cuda13-plugin", "1.0")
    result = doctor("--fix", "--yes", driver="550")
    changes = {change["name"]: change["after"] for change in result.json["changes"]}
    assert (result.found, changes) == ([], {"arrays-cuda12-plugin": "1.0", "arrays-cuda13-plugin": None})
