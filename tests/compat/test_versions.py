import pytest

from gpuenv.compat import Arch, Capability, CudaVersion, DriverVersion
from gpuenv.compat.variants import ANY, Variant


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.6", (8, 6)),
        ("86", (8, 6)),
        (" SM_86 ", (8, 6)),
        ("compute_100", (10, 0)),
        ("12.1", (12, 1)),
        ("sm120", (12, 0)),
    ],
)
def test_capabilities_in_each_spelling(text, expected):
    assert Capability.parse(text) == expected


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *((Capability, text) for text in ["", "8", "0.5", "8.66", "8.6.1", "9.0a", "\uff18.\uff16", "1234"]),
        *((Arch, text) for text in ["", "a", "9.0b", "9.0af"]),
        *((CudaVersion, text) for text in ["", "12", "cu126", "12.x", "123.1"]),
        *((DriverVersion, text) for text in ["", "12.2", "535.", "535.1.2.3", "r535"]),
    ],
)
def test_other_text_is_refused(kind, text):
    with pytest.raises(ValueError, match="not a"):
        kind.parse(text)


def test_versions_are_ordered_as_numbers():
    archs = sorted(map(Arch.parse, ["sm_100f", "90a", "12.0", "9.0", "7.5"]))
    assert list(map(str, archs)) == ["7.5", "9.0", "9.0a", "10.0f", "12.0"]
    assert CudaVersion.parse("12.10") > CudaVersion.parse("12.9.86") > CudaVersion.parse("9.2")


@pytest.mark.parametrize(("variant", "cuda"), [("cu92", (9, 2)), ("cu126", (12, 6)), ("cu130", (13, 0))])
def test_variants_name_their_cuda(variant, cuda):
    assert Variant(variant).cuda == cuda
    assert Variant.of_cuda(CudaVersion(*cuda)) == variant


@pytest.mark.parametrize("variant", ["cpu", "rocm7.2", "xpu", "", "cu"])
def test_other_variants_have_none(variant):
    assert (Variant.named(variant) or ANY).cuda is None


@pytest.mark.parametrize(
    ("driver", "needed", "enough"),
    [
        ("535", "535.54.03", True),
        ("535.183", "535.54.03", True),
        ("535.9", "535.54.03", False),
        ("530", "535", False),
    ],
)
def test_a_bare_branch_stands_for_a_current_release(driver, needed, enough):
    assert DriverVersion.parse(driver).at_least(DriverVersion.parse(needed)) is enough
