import copy
import json
import pickle

import pytest

from gpuenv.compat import CudaVersion, Variant


@pytest.mark.parametrize(
    ("name", "accelerator", "version"),
    [
        ("cu126", "cuda", (12, 6)),
        ("cu92", "cuda", (9, 2)),
        ("rocm7.2", "rocm", (7, 2)),
        ("rocm5.4.2", "rocm", (5, 4, 2)),
        ("xpu", "xpu", ()),
        ("cpu", "cpu", ()),
    ],
)
def test_a_variant_prints_as_it_was_parsed(name, accelerator, version):
    variant = Variant(name)
    for each in (variant, copy.deepcopy(variant), pickle.loads(pickle.dumps(variant))):
        assert (str(each), each.accelerator, each.version) == (name, accelerator, version)
        assert each.cuda == (CudaVersion(*version) if accelerator == "cuda" else None)
    assert json.dumps(variant) == f'"{name}"'


@pytest.mark.parametrize("text", ["", "cu", "cu1", "cu1266", "cuda12", "cu128_full", "rocm", "CPU"])
def test_other_text_is_no_variant(text):
    assert Variant.named(text) is None
    with pytest.raises(ValueError, match="not a variant"):
        Variant(text)


@pytest.mark.parametrize("state", ["any", "unread"])
def test_a_wheels_state_cannot_be_asked_for_by_name(state):
    assert Variant.named(state) is None
