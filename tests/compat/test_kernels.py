import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuenv.compat import Arch, Capability, Cause, CudaVersion, Device, GpuCode, Runs, judge
from gpuenv.data.tables import toolkits


def driver(cuda):
    return toolkits().driver(cuda=CudaVersion.parse(cuda))


@pytest.mark.parametrize(
    ("sass", "ptx", "runs_on", "not_on"),
    [
        ("7.0", "", "7.0 7.5", "6.1 7.2 8.0"),
        ("7.5", "", "7.5", "7.0 8.0"),
        ("8.0", "", "8.0 8.6 8.9", "7.5 8.7 9.0"),
        ("8.6", "", "8.6 8.9", "8.0"),
        ("8.7", "", "8.7", "8.6 8.9"),
        ("5.0 6.0", "", "5.2 6.1", "5.3 6.2"),
        ("9.0a", "", "9.0", "10.0"),
        ("10.0", "", "10.0 10.3", "10.1 11.0 12.0"),
        ("10.0a", "", "10.0", "10.3"),
        ("10.0f", "", "10.0 10.3", "11.0 12.0"),
        ("10.1", "", "11.0", "10.3"),
        ("12.0f", "", "12.0 12.1", "10.0"),
        ("", "8.0", "8.0 8.7 9.0 12.1", "7.5"),
        ("", "9.0a", "9.0", "10.0 12.0"),
        ("", "10.0f", "10.0 10.3", "12.0"),
    ],
)
def test_which_gpus_run_code(sass, ptx, runs_on, not_on):
    code = GpuCode.parse(sass, ptx)
    expected = dict.fromkeys(runs_on.split(), "native" if sass else "jit") | dict.fromkeys(
        not_on.split(), "no"
    )
    assert {gpu: judge(code, Device.of(Capability.parse(gpu))).runs.value for gpu in expected} == expected


@pytest.mark.parametrize(
    ("code", "gpu", "cuda", "runs", "obstacle"),
    [
        (GpuCode.parse("8.0", "8.0", CudaVersion(12, 8)), "8.6", "12.2", "native", None),
        (GpuCode.parse("8.0", "8.0", CudaVersion(12, 8)), "9.0", "12.8", "jit", None),
        (GpuCode.parse("8.0", "8.0", CudaVersion(12, 8)), "9.0", "12.2", "no", "only PTX for 9.0, too new"),
        (GpuCode.parse("", "8.0")._replace(ptx_isa=CudaVersion(9, 5)), "9.0", "13.0", "no", "PTX 9.5"),
        (GpuCode.parse("8.0", "", CudaVersion(13, 0)), "8.0", "12.9", "no", "built with CUDA 13,"),
        (GpuCode.parse("7.0", "", CudaVersion(10, 2)), "7.0", "10.1", "no", "built with CUDA 10.2,"),
        (GpuCode.parse("8.0", "", CudaVersion(13, 0)), "7.0", "12.9", "no", None),
        (
            GpuCode.parse("8.0")._replace(zstd=True),
            "8.0",
            "12.2",
            "no",
            "compressed for drivers of CUDA 12.4",
        ),
        (GpuCode.parse("8.0")._replace(zstd=True), "8.0", "12.4", "native", None),
        (GpuCode.parse("8.0", "", CudaVersion(13, 0)), "8.7", "13.2", "native", None),
        (GpuCode.parse("8.0", "", CudaVersion(13, 2)), "8.7", "13.0", "no", "only desktop code"),
    ],
)
def test_what_the_driver_adds(code, gpu, cuda, runs, obstacle):
    verdict = judge(code, Device.of(Capability.parse(gpu), driver(cuda)))
    assert verdict.runs.value == runs
    assert verdict.cause is (Cause.DRIVER if obstacle else Cause.CODE)
    if obstacle:
        assert obstacle in verdict.reason


def test_strict_refuses_all_but_native_code():
    assert [runs for runs in Runs if runs.is_refused(strict=False)] == [Runs.NO]
    assert [runs for runs in Runs if not runs.is_refused(strict=True)] == [Runs.NATIVE]


def test_cuda_12_6_kept_the_ptx_of_12_5():
    code = GpuCode.parse("", "8.0", CudaVersion(12, 6))._replace(ptx_isa=CudaVersion(8, 5))
    assert judge(code, Device.of(Capability(9, 0), driver("12.5"))).runs is Runs.JIT


def test_the_worst_verdict():
    assert Runs.worst([Runs.PARTIAL, Runs.JIT, Runs.NATIVE]) is Runs.JIT
    assert Runs.worst([Runs.NO, Runs.UNKNOWN]) is Runs.NO
    assert Runs.worst([]) is Runs.NATIVE


gpus = st.sampled_from(sorted({gpu for toolkit in toolkits() for gpu in toolkit.capabilities}))
archs = st.frozensets(st.builds(Arch, gpus, st.sampled_from(["", "a", "f"])), max_size=4)
cudas = st.sampled_from([toolkit.version for toolkit in toolkits()])
codes = st.builds(GpuCode, archs, archs, cudas, st.none(), st.booleans())


@given(codes, archs, archs, gpus, cudas, cudas)
def test_more_code_or_a_newer_driver_never_hurts(code, sass, ptx, gpu, one, other):
    older, newer = (toolkits().driver(cuda=cuda) for cuda in sorted([one, other]))
    before = judge(code, Device.of(gpu, older)).runs.severity
    assert judge(code, Device.of(gpu, newer)).runs.severity <= before
    assert (
        judge(code._replace(sass=code.sass | sass, ptx=code.ptx | ptx), Device.of(gpu, older)).runs.severity
        <= before
    )
