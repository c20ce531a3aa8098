import pytest

from gpuenv.hardware.local.driver import LocalGpu, visible_gpus
from gpuenv.hardware.names import parse_gpu

GPUS = [
    LocalGpu(parse_gpu("T4"), "GPU-aa11"),
    LocalGpu(parse_gpu("A100"), "GPU-aa22", ("MIG-c1", "MIG-c2")),
    LocalGpu(parse_gpu("L4"), "GPU-bb33"),
]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("3", []),
        ("2,1", [2, 1]),
        (" 2, 0,", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("0,7,1", [0]),
        ("1gpu", [1]),
        ("1,1", []),
        ("GPU-bb", [2]),
        ("GPU-aa", []),
        ("GPU-aa11,GPU-ff,GPU-bb33", [0]),
        ("MIG-c1,MIG-c2", [1]),
        ("MIG-GPU-aa22/1/0", [1]),
    ],
)
def test_entries_count_up_to_the_first_invalid_one(monkeypatch, value, expected):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert visible_gpus(GPUS) == ([GPUS[index] for index in expected], True)


def test_the_order_of_identical_cards_does_not_matter(monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert visible_gpus([GPUS[0], GPUS[0]]) == ([GPUS[0]], True)


def test_a_slice_that_could_not_be_listed_keeps_every_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-c1")
    assert visible_gpus(GPUS[::2]) == (GPUS[::2], False)
