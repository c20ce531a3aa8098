from itertools import pairwise

import pytest

from gpuenv.compat import Capability, CudaVersion, DriverVersion, drivers, runtime_support
from gpuenv.data.tables import toolkits


def driver(text, **options):
    return toolkits().driver(DriverVersion.parse(text), **options)


@pytest.mark.parametrize(
    ("version", "cuda", "support"),
    [
        ("440.33", "10.2", "full"),
        ("418.87", "10.2", "none"),
        ("440.100", "11.0", "none"),
        ("450.57", "11.0", "full"),
        ("450.57", "11.1", "none"),
        ("450.80.02", "11.8", "minor"),
        ("470.82", "11.4", "full"),
        ("470.82", "12.1", "none"),
        ("525.60.13", "12.9", "minor"),
        ("535.183", "12.2", "full"),
        ("535.183", "12.6", "minor"),
        ("575.57", "13.0", "none"),
        ("580.00", "13.0", "minor"),
        ("580.178.04", "13.5", "minor"),
        ("580.178.04", "10.2", "full"),
    ],
)
def test_what_a_linux_driver_runs(version, cuda, support):
    assert runtime_support(driver(version), CudaVersion.parse(cuda)).value == support


def test_windows_numbers_its_drivers_differently():
    assert driver("531.00").cuda == (12, 1)
    assert driver("531.00", windows=True).cuda == (12, 0)


def test_a_driver_known_only_by_its_cuda():
    found = toolkits().driver(cuda=CudaVersion(12, 2))
    assert (str(found), found.ptx_isa) == ("a CUDA 12.2 driver", (8, 2))
    assert runtime_support(found, CudaVersion(12, 9)).value == "minor"
    assert runtime_support(found, CudaVersion(13, 0)).value == "none"


def test_a_driver_newer_than_the_table_compiles_newer_ptx():
    assert toolkits().driver(cuda=CudaVersion(19, 1)).ptx_isa > max(toolkit.ptx_isa for toolkit in toolkits())


def test_a_driver_needs_some_version():
    with pytest.raises(ValueError, match="needs a version"):
        toolkits().driver()


@pytest.mark.parametrize("windows", [False, True])
def test_each_toolkits_own_driver_runs_it_and_all_before(windows):
    for toolkit in toolkits():
        own = toolkits().driver(toolkit.oldest_driver(windows=windows, in_full=True), windows=windows)
        earlier = [other.version for other in toolkits() if other.version <= toolkit.version]
        assert {runtime_support(own, version).value for version in earlier} == {"full"}


def test_ptx_versions_never_go_down():
    assert all(older.ptx_isa <= newer.ptx_isa for older, newer in pairwise(toolkits()))


@pytest.mark.parametrize(
    ("gpu", "first", "last_branch"),
    [
        ("3.7", "9.2", 470),
        ("7.0", "9.2", 580),
        ("7.5", "10.0", None),
        ("8.9", "11.8", None),
        ("12.1", "12.9", None),
    ],
)
def test_the_drivers_that_a_gpu_can_have(gpu, first, last_branch):
    assert str(toolkits().first_for(Capability.parse(gpu)).version) == first
    assert drivers.last_branch(Capability.parse(gpu)) == last_branch
