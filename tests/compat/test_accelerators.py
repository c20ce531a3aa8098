import pytest

from gpuenv.compat import Capability, Cause, CudaVersion, Device, DriverVersion, support
from gpuenv.compat.cuda import judge_toolkit, oldest_driver
from gpuenv.compat.drivers import has_dropped
from gpuenv.compat.variants import Variant
from gpuenv.data.tables import toolkits


def device(gpu, driver):
    return Device.of(Capability.parse(gpu), toolkits().driver(DriverVersion.parse(driver)))


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("cu118", "full"), ("cu128", "minor"), ("cu130", "none"), ("rocm7.2", "none"), ("cpu", "none")],
)
def test_which_variants_a_device_can_use(variant, expected):
    assert support(Variant(variant), device("8.0", "535")).value == expected


def test_a_toolkit_is_refused_for_the_gpu_before_the_driver():
    cuda = CudaVersion(13, 0)
    assert judge_toolkit(toolkits(), cuda, device("6.1", "535")).cause is Cause.CODE
    assert judge_toolkit(toolkits(), cuda, device("8.0", "535")).cause is Cause.DRIVER
    assert judge_toolkit(toolkits(), cuda, device("8.0", "580")) is None


def test_the_oldest_driver_follows_the_toolkit_its_ptx_and_the_gpu():
    def branch(cuda, **options):
        return oldest_driver(toolkits(), cuda, windows=False, **options).partition(".")[0]

    assert branch(CudaVersion(12, 8)) == "525"
    assert branch(CudaVersion(12, 8), needs_ptx=True) == "570"
    assert branch(CudaVersion(12, 8), devices=[device("12.0", "580")]) == "570"
    assert oldest_driver(toolkits(), CudaVersion(40, 0), windows=False) == "one for CUDA 40.0"


def test_windows_numbers_of_a_last_branch_still_drive_the_gpu():
    assert [has_dropped(branch, Capability(3, 7)) for branch in (470, 475, 495)] == [False, False, True]
