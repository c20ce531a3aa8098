import pytest

from tests.doctor.sites import ERROR, cudnn_files, write_files
from tests.support.elf import make_library


def add_follower(site, name, version, variant, **options):
    label = f"__version__ = '{version}+{variant}'\n"
    site.add_extension(name, version, files={f"{name}/version.py": label}, **options)


def test_a_compiled_package_made_for_another_torch(site, doctor):
    site.add_torch()
    add_follower(site, "torchvision", "0.20.1", "cu124", requires=["torch==2.5.1"])
    found = doctor().only
    assert found.startswith("torch-mismatch torchvision: torchvision 0.20.1 needs torch==2.5.1")
    assert "=> gpuenv install torch torchvision --python" in found


def test_torchtexts_real_limit_overrules_its_metadata(site, doctor):
    site.add_torch()
    site.add("torchtext", "0.18.0", requires=["torch>=2.3.0"])
    assert doctor().found == [("torch-mismatch", "torchtext")]


def test_a_pure_package_made_for_another_torch_only_warns(site, doctor):
    site.add_torch()
    site.add("trainer", "1.0", requires=["torch<2", "torch<1; extra == 'old'"])
    result = doctor()
    assert (result.found, result.warnings) == (
        [],
        ["trainer 1.0 needs torch<2, and does not go with torch 2.6.0+cu124"],
    )


def test_a_pin_with_a_label_fits_pypis_unlabelled_torch(site, doctor):
    site.add_torch()
    add_follower(site, "torchvision", "0.21.0", "cu124", requires=["torch==2.6.0+cu124"])
    assert doctor().found == []


@pytest.mark.parametrize(
    ("name", "version", "variant", "fits"),
    [
        ("torchvision", "0.21.0", "cu118", False),
        ("torchvision", "0.21.0", "cpu", False),
        ("torchvision", "0.21.0", "cu126", True),
        ("torchaudio", "2.6.0", "cu126", False),
        ("torchaudio", "2.6.0", "cu124", True),
    ],
)
def test_mixed_variants(site, doctor, name, version, variant, fits):
    site.add_torch()
    add_follower(site, name, version, variant)
    assert doctor().found == ([] if fits else [("variant-mismatch", name)])


@pytest.mark.parametrize(
    ("name", "version", "fits"),
    [
        ("torchvision", "0.15.2", False),
        ("torchvision", "0.16.0", True),
        ("torchaudio", "0.12.1", True),
        ("torchaudio", "0.13.0", False),
    ],
)
def test_which_followers_refuse_another_minor_cuda(site, doctor, name, version, fits):
    site.add_torch()
    add_follower(site, name, version, "cu121")
    assert (("variant-mismatch", name) not in doctor().found) == fits


def test_a_companions_label_shows_its_cuda(site, doctor):
    site.add_torch()
    site.add_extension("torch-scatter", "2.1.2+pt26cu118")
    assert "built for CUDA 11.8" in doctor().only


def test_cudnn_for_another_cuda_overwrote_torchs(site, doctor):
    site.add_torch()
    site.add("nvidia-cudnn-cu13", "9.13.0.50", cudnn_files(mark=b"for CUDA 13"))
    found = doctor().only
    assert found.startswith(
        "variant-mismatch nvidia-cudnn-cu12: nvidia-cudnn-cu13 9.13.0.50 overwrote libcudnn"
    )
    assert "=> gpuenv doctor --fix" in found


def test_a_leftover_that_torchs_own_overwrote_only_warns(site, doctor):
    site.add("nvidia-cudnn-cu11", "9.1.0.70", cudnn_files(mark=b"for CUDA 11"))
    site.add_torch()
    result = doctor()
    assert result.found == []
    assert "of nvidia-cudnn-cu11" in result.warnings[0]


def test_a_cudnn_older_than_torchs(site, doctor):
    site.add_torch()
    (site.folder / "nvidia_cudnn_cu12-9.1.0.70.dist-info" / "METADATA").unlink()
    site.add("nvidia-cudnn-cu12", "9.0.0.312", cudnn_files())
    assert doctor().found == [("torch-mismatch", "nvidia-cudnn-cu12")]


@pytest.mark.parametrize(
    ("torch", "numpy", "fits"),
    [("2.2.2", "2.0.2", False), ("2.2.2", "1.26.4", True), ("2.3.0", "2.0.2", True)],
)
def test_numpy_2_needs_torch_2_3(site, doctor, torch, numpy, fits):
    site.add_torch(torch, "cu121")
    site.add("numpy", numpy)
    assert doctor().found == [] if fits else '=> gpuenv install "numpy<2"' in doctor().only


def test_an_old_torch_rebuilt_for_numpy_2_is_fine(site, doctor):
    bindings = make_library(
        needed=["libtorch_cpu.so"], rpath="$ORIGIN", rodata=b"numpy._core._multiarray_umath"
    )
    site.add_torch("2.1.2", "cu121", files={"torch/lib/libtorch_python.so": bindings})
    site.add("numpy", "2.0.2")
    assert doctor().found == []


def test_setuptools_that_breaks_only_builds_warns(site, doctor):
    site.add_torch("2.1.2", "cu121")
    site.add("setuptools", "70.0.0")
    result = doctor()
    assert result.found == []
    assert "setuptools<70" in result.warnings[0]


def test_glibc_is_checked_for_every_package(site, doctor):
    site.add_torch(glibc="2.17")
    site.add_extension("xformers", "0.0.28.post3", glibc="2.27")
    site.add("pillow", "11.3.0", {"PIL/_imaging.so": make_library(glibc="2.27")})
    assert doctor(glibc="2.17").found == [("glibc", "pillow"), ("glibc", "xformers")]
    assert doctor(glibc="2.27").found == []


def test_an_assumed_glibc_only_warns(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops", glibc="2.34", undefined=[ERROR])
    result = doctor(glibc=None)
    assert result.found == []
    assert "needs glibc 2.34" in result.warnings[-1]


@pytest.mark.parametrize(
    ("release", "gpu", "says"),
    [
        ("11.8", "A100", "for torch 2.7.0+cu128;"),
        ("12.1", "RTX 5090", "RTX 5090 (12.0);"),
        ("12.6", "A100", None),
    ],
)
def test_an_nvcc_that_cannot_build_warns(site, doctor, tmp_path, monkeypatch, release, gpu, says):
    site.add_torch("2.7.0", "cu128", kernels="8.0 12.0")
    home = write_files(
        tmp_path / "cuda", {"bin/nvcc": f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V1'"}
    )
    (home / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert doctor(gpu=gpu).warnings == []  # nothing compiles
    site.add("deepspeed", "0.16.0")
    result = doctor(gpu=gpu)
    assert result.found == []
    assert [says in warning for warning in result.warnings] == [True] * bool(says)
