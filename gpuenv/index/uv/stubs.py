"""Metadata-only wheels that stand for the GPU stack while uv resolves.

With them uv never reads PyTorch's index, downloads a large wheel, or runs a companion's setup.py.
"""

import hashlib
import io
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from gpuenv.base.cache import cache_dir
from gpuenv.base.errors import ToolError
from gpuenv.base.files import write_atomic

_WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def stub_wheel(name: str, version: str, requires: Iterable[str], spare: Path, *, cached: bool = True) -> Path:
    """In the cache, where uv recognises it from run to run; if that is full, in the folder `spare`."""
    constraints = "".join(f"Requires-Dist: {line}\n" for line in requires)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{constraints}"
    stem = f"{name.replace('-', '_')}-{version}"
    folder = (
        cache_dir() / "stubs" / hashlib.sha256(constraints.encode()).hexdigest()[:16] if cached else spare
    )
    path = folder / f"{stem}-py3-none-any.whl"
    content = _archive(f"{stem}.dist-info", metadata)
    try:
        intact = path.read_bytes() == content
    except OSError:
        intact = False
    try:
        if not intact:
            write_atomic(path, content)
    except ToolError:
        path = spare / path.name
        write_atomic(path, content)
    return path


@lru_cache(maxsize=256)
def _archive(info: str, metadata: str) -> bytes:
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in {"METADATA": metadata, "WHEEL": _WHEEL, "RECORD": ""}.items():
            archive.writestr(zipfile.ZipInfo(f"{info}/{name}"), text)
    return buffer.getvalue()
