import pytest

from gpuenv.compat import Variant
from gpuenv.model.variants import variant_in_requirements, variant_in_version_file


@pytest.mark.parametrize(
    ("label", "variant"),
    [
        ("2.0.1+cu118", "cu118"),
        ("1.13.0+cu117.with.pypi.cudnn", "cu117"),
        ("2.6.0+rocm6.2.4", "rocm6.2.4"),
        ("2.8.0+rocm7.0.2.lw.git245bf6ed", "rocm7.0.2"),
        ("2.5.0a0+872d972e41.nv24.08", None),
        ("2.8.3+cu12torch2.6", None),
        ("2.0.1+custom", None),
        ("2.0.1", None),
    ],
)
def test_label(label, variant):
    assert Variant.in_label(label) == variant


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        ("__version__ = '1.7.1'\ndebug = False\ncuda = '10.2'\nhip = None\n", "cu102"),
        ("__version__ = '1.8.0+cpu'\r\ncuda = None\r\n", "cpu"),
        (
            "__all__ = ['cuda']\ncuda: Optional[str] = None\nhip: Optional[str] = None",
            "cpu",
        ),
        (
            "__version__ = '2.9.0a0+git1'\ncuda: Optional[str] = None\nhip: Optional[str] = '6.4.43482'",
            "rocm6.4",
        ),
        ("__version__ = '2.9.0'\ncuda = None\nxpu: Optional[str] = '20250201'", "xpu"),
        ("__version__ = '0.8.2'\nif _check_cuda_version() > 0:\n    cuda = _check_cuda_version()\n", None),
    ],
)
def test_version_file(text, variant):
    assert variant_in_version_file(text) == variant


@pytest.mark.parametrize(
    ("requirement", "variant"),
    [
        ('nvidia-cuda-runtime-cu11 (==11.7.99) ; platform_system == "Linux"', "cu117"),
        ("nvidia-cuda-runtime==13.0.48", "cu130"),
        ("cuda-toolkit[cublas,cudart]==13.2.2", "cu132"),
        ("nvidia-cudnn-cu12==9.5.1.17", None),
    ],
)
def test_requirements(requirement, variant):
    assert variant_in_requirements(["filelock", requirement]) == variant
