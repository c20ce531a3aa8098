import io
import socket
import tarfile

import pytest

from tests.support.elf import make_library
from tests.support.wheels import make_wheel

LINUX = "manylinux2014_x86_64"
CXX_SYMBOL = "_ZN3c105ErrorC2Ev"


def target_options(gpus=(), driver=None, python="3.12", platform="linux-x86_64", glibc="2.28"):
    options = [word for gpu in gpus or ["none"] for word in ("--gpu", gpu)]
    options += ["--driver", driver] * bool(driver) + ["--glibc", glibc] * platform.startswith("linux")
    return [*options, "--python-version", python, "--platform", platform]


@pytest.fixture(autouse=True)
def no_toolkit_of_this_machine(monkeypatch):
    """A toolkit at hand changes which stack is best for a package that must be compiled."""
    monkeypatch.setattr("gpuenv.builder.toolchain.feasibility.find_cuda", lambda *prefixes: [])


@pytest.fixture
def resolve(gpuenv, indexes):
    """`resolve("torch", gpus=["A100"], driver="535")` gives the result of `gpuenv resolve --json`."""

    def run(*arguments, **target):
        result = gpuenv("resolve", *arguments, *target_options(**target), "--json")
        result.versions = {p["name"]: p["version"] for p in result.json.get("packages", [])}
        return result

    return run


def wheel(name, version, code=None, cudart=None, abi="cxx", tag=None, opens="", **options):
    """A pure wheel or, given `code` such as "7.0 8.0", one with a CUDA extension linked to torch."""
    if code is None:
        return make_wheel(name, version, tag=tag or "py3-none-any", **options)
    library = make_library(
        code,
        needed=["libtorch_cpu.so"] * bool(abi) + [f"libcudart.so.{cudart}"] * bool(cudart),
        rodata=f"\0{opens}\0".encode() if opens else b"",
        undefined={"cxx": [CXX_SYMBOL], "stable": ["aoti_torch_get_dim"], "": []}[abi],
    )
    files = {"torch/lib/libtorch_cuda.so" if name == "torch" else f"{name.replace('-', '_')}/_C.so": library}
    return make_wheel(name, version, tag=tag or f"cp37-abi3-{LINUX}", files=files, **options)


@pytest.fixture
def publish(indexes):
    """Puts a wheel, or with `sdist` a source archive, on the loopback PyPI."""

    def add(name, version, *, day="2020-01-01", variant=None, sdist=None, **options):
        if sdist is None:
            return indexes.add(*wheel(name, version, **options), variant, day=day)
        return indexes.add(*make_sdist(name, version, sdist), day=day)

    return add


def make_sdist(name, version, files):
    stem, buffer = f"{name.replace('-', '_')}-{version}", io.BytesIO()
    members = {"PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", **files}
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, text in members.items():
            info = tarfile.TarInfo(f"{stem}/{path}")
            info.size = len(text.encode())
            archive.addfile(info, io.BytesIO(text.encode()))
    return f"{stem}.tar.gz", buffer.getvalue()


@pytest.fixture
def make():
    return wheel


@pytest.fixture
def unused_url():
    """A loopback address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/whl"
