import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gpuenv.compat import Variant
from gpuenv.compat.pairing import BuildFacts, BuildTag, pairs_with

TORCH = BuildFacts("torch", Variant("cu124"), cxx11_abi=False, version=Version("2.6.0+cu124"))


@pytest.mark.parametrize(
    ("local", "accelerator", "version", "series"),
    [
        ("pt21cu121", "cuda", (12, 1), [(2, 1)]),
        ("pt210cu128", "cuda", (12, 8), [(2, 10)]),
        ("pt113cu117", "cuda", (11, 7), [(1, 13)]),
        ("pt20cpu", "cpu", (), [(2, 0)]),
        ("pt201cu118", "cuda", (11, 8), [(2, 0)]),
        ("pt2.4.0cu121", "cuda", (12, 1), [(2, 4)]),
        ("cu12torch2.6cxx11abiFALSE", "cuda", (12,), [(2, 6)]),
        ("cu.12.torch.2.10", "cuda", (12,), [(2, 10)]),
        ("torch260cu126", "cuda", (12, 6), [(2, 6)]),
        ("torch2100cu128", "cuda", (12, 8), [(2, 10)]),
        ("torch210cu121", "cuda", (12, 1), [(2, 1), (2, 10)]),
        ("cu128torch2.9.0andhigher", "cuda", (12, 8), []),
        ("cu92", "cuda", (9, 2), []),
        ("git1a2b3c", "", (), []),
    ],
)
def test_build_tag(local, accelerator, version, series):
    assert BuildTag.parse(f"1.0+{local}") == (accelerator, version, tuple(series))


@pytest.mark.parametrize(
    ("facts", "aspect"),
    [
        ({}, None),
        ({"cxx11_abi": False}, None),
        ({"cxx11_abi": True}, "cuda"),
        ({"needs": SpecifierSet("==2.6.0")}, None),
        ({"needs": SpecifierSet("==2.6.0+cu118")}, "cuda"),
        ({"needs": SpecifierSet("==2.5.0+cu124")}, "torch"),
        ({"built_for": Variant("cu126")}, None),
        ({"built_for": Variant("cu126"), "same_minor": True}, "cuda"),
        ({"built_for": BuildTag("cuda", (12,)), "same_minor": True}, None),
        ({"built_for": Variant("rocm6.2")}, "cuda"),
        ({"only_with": ["cpu", "cu124"]}, None),
        ({"only_with": ["cpu", "cu102"]}, "cuda"),
    ],
)
def test_pairs_with(facts, aspect):
    rejection = pairs_with(BuildFacts("package", **facts), TORCH)
    assert (rejection and rejection.aspect) == aspect
