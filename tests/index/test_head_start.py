"""Asking for pages early must not add a request."""

import pytest

TARGET = ["--gpu", "A100", "--driver", "580", "--platform", "linux-x86_64", "--python-version", "3.11"]


def family_pages(server):
    return sorted(r.path for r in server.requests if r.path.endswith("/") and "/torch" in r.path)


@pytest.mark.parametrize("command", ["resolve", "lock"])
def test_each_page_is_asked_for_once(gpuenv, indexes, command):
    assert gpuenv(command, "torchvision", "torchaudio; os_name == 'nt'", *TARGET).code == 0
    assert family_pages(indexes) == [
        "/simple/torch/",
        "/simple/torchvision/",
        "/whl/torch/",
        "/whl/torchvision/",
    ]


def test_no_page_of_torch_is_asked_for_without_a_need(gpuenv, indexes):
    assert gpuenv("resolve", "numpy", *TARGET).code == 0
    assert family_pages(indexes) == []
