"""The same policy on real PyPI. Only metadata and parts of wheels are fetched."""

import pytest

pytestmark = pytest.mark.big

CASES = [
    ("xformers<0.0.36", "V100", "535.183", "3.11", {"xformers": "0.0.30", "torch": "2.7.0"}),
    ("fastai==2.7.15", "A100", "535.183", "3.11", {"torch": "2.3.1", "torchvision": "0.18.1"}),
    ("vllm", "A100", "535.183", "3.12", {"vllm": "0.19.1", "torch": "2.10.0"}),
    ("vllm==0.35.0", "H100", "580.95", "3.12", {"torch": "2.14.0", "torchvision": "0.29.2"}),
    ("lietorch", "GTX TITAN X", "535.183", "3.10", {"lietorch": "0.3", "torch": "2.7.1"}),
    ("cupy", "K80", "470", "3.12", {"cupy-cuda11x": "13.6.0"}),
]


@pytest.mark.parametrize(("req", "gpu", "driver", "python", "expected"), CASES)
def test_real_releases(req, gpu, driver, python, expected, gpuenv):
    target = ["--gpu", gpu, "--driver", driver, "--python-version", python, "--platform", "linux-x86_64"]

    result = gpuenv("resolve", req, *target, "--glibc", "2.35", "--json")

    assert result.code == 0, result.err
    assert expected.items() <= {p["name"]: p["version"] for p in result.json["packages"]}.items()
