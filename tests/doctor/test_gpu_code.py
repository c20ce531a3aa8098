import pytest

from tests.doctor.sites import CUDART, cudnn_files, extension
from tests.support.elf import make_library


def test_a_healthy_environment_has_neither_problems_nor_warnings(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops")
    site.add("numpy", "2.2.6")
    result = doctor()
    assert (result.problems, result.warnings) == ([], [])


def test_an_environment_without_torch_is_healthy(site, gpuenv):
    site.add("lxml", "5.0", {"lxml/etree.so": make_library(needed=["libxml-that-is-optional.so.2"])})
    result = gpuenv("doctor", "--python", site.env.prefix, "--gpu", "A100")
    assert result.code == 0
    assert "has no torch" in result.out


@pytest.mark.parametrize(
    ("version", "variant", "kernels", "gpu", "advice"),
    [
        (
            "2.6.0",
            "cu124",
            "7.0 8.0 9.0",
            "RTX 5090",
            "smallest upgrade that runs there is torch 2.7.0+cu128",
        ),
        ("2.11.0", "cu128", "7.5 8.0 9.0", "V100", "same release runs there as torch 2.11.0+cu126"),
        ("2.15.0", "cu132", "7.5 8.0 9.0", "V100", "last release known to run there is torch 2.14.1+cu126"),
    ],
)
def test_torch_without_kernels_names_the_nearest_build(site, doctor, version, variant, kernels, gpu, advice):
    site.add_torch(version, variant, kernels=kernels)
    found = doctor(gpu=gpu).only
    assert found.startswith("no-kernel torch: ")
    assert advice in found
    assert "=> gpuenv install torch --python" in found


def test_only_the_gpu_that_fails_is_named(site, doctor):
    site.add_torch(kernels="8.0 9.0")
    message = doctor("--gpu", "V100").problems[0]["message"]
    assert "V100" in message
    assert "A100" not in message


@pytest.mark.parametrize(("driver", "found"), [("470", [("driver-too-old", "torch")]), ("525", [])])
def test_the_driver_must_be_of_torchs_cuda_major(site, doctor, driver, found):
    site.add_torch()
    assert doctor(driver=driver).found == found


def test_an_assumed_driver_is_called_that(site, doctor):
    site.add_torch("2.11.0", "cu130")
    assert "only assumed" in doctor(driver=None).only


@pytest.mark.parametrize(
    ("variant", "gpu", "found"),
    [("cpu", "A100", [("cpu-build", "torch")]), ("cpu", "none", [])],
)
def test_a_cpu_build_is_wrong_only_beside_a_gpu(site, doctor, variant, gpu, found):
    site.add_torch(variant=variant)
    assert doctor(gpu=gpu).found == found


def test_a_rocm_build_cannot_use_an_nvidia_gpu(site, doctor):
    site.add_torch("2.6.0+rocm6.2.4", "cpu")
    assert doctor().found == [("variant-mismatch", "torch")]


def test_one_unit_for_the_wrong_gpu_breaks_an_extension(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops", kernels=["8.0", "9.0"])
    assert doctor().only.startswith("no-kernel fast-ops: fast-ops 1.0 cannot run on A100 (8.0): _C.so")


def test_ptx_warns_and_fails_under_strict_or_an_older_driver(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops", kernels="7.5 ptx7.5 cuda12.8")
    assert doctor().found == []
    assert "PTX" in doctor().warnings[0]
    assert doctor("--strict").found == [("no-kernel", "fast-ops")]
    assert doctor(driver="550").found == [("driver-too-old", "fast-ops")]


def test_a_side_library_without_code_only_warns(site, doctor):
    site.add_torch(files={"torch/lib/libtorch_cuda_linalg.so": make_library("8.0 9.0")})
    result = doctor(gpu="T4")
    assert result.found == []
    assert "libtorch_cuda_linalg.so" in result.warnings[0]
    assert doctor("--strict", gpu="T4").found == [("no-kernel", "torch")]


def test_only_the_bitsandbytes_library_that_loads_is_judged(site, doctor):
    site.add_torch()
    builds = {
        "124": make_library("7.0 8.0", needed=[CUDART]),
        "130": make_library("8.0", needed=["libcudart.so.13.99"]),
    }
    site.add(
        "bitsandbytes", "0.48.0", {f"bitsandbytes/libbitsandbytes_cuda{n}.so": b for n, b in builds.items()}
    )
    result = doctor(gpu="V100", driver="535")
    assert (result.problems, result.warnings) == ([], [])


def test_optional_hopper_libraries_are_no_fault(site, doctor):
    site.add_torch()
    site.add_extension("xformers", "0.0.29", files={"xformers/flash_attn_3/_C.so": extension("9.0a")})
    assert doctor().found == []


def test_a_cudnn_upgraded_by_hand_can_drop_the_gpu(site, doctor):
    site.add_torch()
    (site.folder / "nvidia_cudnn_cu12-9.1.0.70.dist-info" / "METADATA").unlink()
    site.add("nvidia-cudnn-cu12", "9.12.0.46", cudnn_files(units=["7.5 8.0 9.0"]))
    assert doctor(gpu="V100").found == [("no-kernel", "nvidia-cudnn-cu12")]
    assert doctor().found == []


def test_a_torch_with_no_readable_code_is_judged_by_the_tables_or_not_at_all(site, doctor):
    site.add("torch", "2.6.0", {"torch/version.py": "__version__ = '2.6.0+cu124'\ncuda = '12.4'\n"})
    assert doctor(gpu="RTX 5090").found == [("no-kernel", "torch")]
    assert "not judged" in doctor().warnings[0]


def test_a_known_bad_pair_warns(site, doctor):
    site.add_torch("2.0.1", "cu117")
    assert "cuFFT" in doctor(gpu="RTX 4090").warnings[0]
    assert doctor("--strict", gpu="RTX 4090").found == [("no-kernel", "torch")]
