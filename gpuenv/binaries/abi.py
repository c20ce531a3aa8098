"""What the names that a library imports say about its ties to torch and CUDA."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpuenv.model.binaries import TorchAbi

# Itanium and MSVC spellings of torch's namespaces.
_TORCH_CXX = re.compile(
    r"_Z(?:T[VIST]|TH|TW|GV)?Z?NK?(?:3c10|2at|5torch|6caffe2|4c10d)|\?.*@(?:c10|at|torch)@@"
)
_TORCH_C = ("aoti_torch_", "torch_")
_OLD_STRING = re.compile(r"(?:RK?|[EPOS_bilm])Ss(?:[A-Z]|[bilm]*$)")

_CUDA_LIBRARY = re.compile(
    r"(?:lib)?(cudart|cublas(?:Lt)?|cufftw?|curand|cusolver(?:Mg)?|cusparse(?:Lt)?|cudnn\w*?|cupti|cufile|cutensor"
    r"|nvrtc|nvJitLink|nvjpeg|nvToolsExt|nvshmem_host|nvinfer\w*?|nvonnxparser|nccl|npp[a-z]+)"
    r"(?:\.so(?:\.(\d+)[\d.]*)?|(?:64)?_(\d+)(?:_\d+)?\.dll)",
    re.IGNORECASE,
)
# The others have version numbers of their own: CUDA 12 has cuFFT 11 and cuRAND 10.
_NUMBERED_LIKE_CUDA = ("cudart", "cublas", "nvrtc", "nvjitlink", "nvjpeg", "npp")
_BUNDLED_CUDART = re.compile(r"(?:libcudart[-.][0-9a-f]{8}\.so\.|cudart64_)(\d+)")


def is_torch_cxx_symbol(symbol: str) -> bool:
    return bool(_TORCH_CXX.match(symbol))


def torch_abi(undefined: Iterable[str]) -> tuple[TorchAbi | None, bool | None]:
    """Which of torch's interfaces a library uses, and whether with C++11 strings."""
    names = list(undefined)
    cxx = [name for name in names if _TORCH_CXX.match(name)]
    if not cxx:
        return ("stable" if any(name.startswith(_TORCH_C) for name in names) else None), None
    if any("cxx11" in name for name in cxx):
        return "cxx", True
    old_strings = any(_OLD_STRING.search(name) for name in cxx if name.startswith("_Z"))
    return "cxx", False if old_strings else None


def is_cuda_library(soname: str) -> bool:
    """Whether it is one of the toolkit's libraries, or of NVIDIA's on top of it; the driver's are not."""
    return bool(_CUDA_LIBRARY.fullmatch(soname))


def cuda_major_of(soname: str) -> int | None:
    """12 for `libcudart.so.12`, `cublas64_12.dll` or a renamed copy like `libcudart-09529672.so.12.6.77`."""
    if match := _BUNDLED_CUDART.match(soname):
        digits = match[1]
    elif (match := _CUDA_LIBRARY.fullmatch(soname)) and match[1].lower().startswith(_NUMBERED_LIKE_CUDA):
        digits = match[2] or match[3] or ""
    else:
        return None
    # Some DLLs run the major and minor together: cudart64_110.dll, cudart64_92.dll.
    return (int(digits[:2]) if digits[0] == "1" else int(digits[0])) if digits else None
