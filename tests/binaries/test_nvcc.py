"""Libraries from the real nvcc: our verdicts against the documented rules, and against this machine's GPU."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuenv.binaries.abi import is_library_name
from gpuenv.binaries.reader import read_library
from gpuenv.binaries.verdict import judge_package
from gpuenv.compat import Arch, Capability, CudaVersion, Device, Runs
from gpuenv.data.tables import toolkits
from gpuenv.hardware.local.machine import detect_local
from gpuenv.model.binaries import DamagedFileError

LAUNCH = """extern "C" int NAME() {
    KERNEL<<<1, 1>>>(0);
    int error = cudaGetLastError();
    return error ? error : cudaDeviceSynchronize();
}"""
HOST = 'extern "C" int NAME() { return 0; }'
SOURCES = {
    "kernel": "static __global__ void k(int *p) { if (p) *p = 1; }\n" + LAUNCH.replace("KERNEL", "k"),
    "template": "template <int N> __global__ void k_NAME(int *p) { if (p) *p = N; }\n"
    + LAUNCH.replace("KERNEL", "k_NAME<3>"),
    "table": "__device__ int t[99999] = {1, 2};\nstatic __global__ void k(int *p) { if (p) *p = t[*p]; }\n"
    + LAUNCH.replace("KERNEL", "k"),
    "caller": "__device__ int helper(int);\nstatic __global__ void k(int *p) { if (p) *p = helper(*p); }\n"
    + LAUNCH.replace("KERNEL", "k"),
    "helper": "__device__ int helper(int x) { return x + 1; }\n" + HOST,
    "constants": "__constant__ int c[4] = {1, 2, 3, 4};\n__device__ int t[99999] = {1};\n" + HOST,
    "host": HOST,
}

# Each unit is a source, then `sm_` and `compute_` targets, then other options; `link` is the device link.
EXPECTED_ON_9_0 = {
    "kernel sm_90": "native",
    "kernel sm_90a": "native",
    "kernel sm_80 sm_90a": "native",
    "kernel sm_75 sm_80 sm_86 sm_89": "no",
    "kernel sm_100 sm_120": "no",
    "kernel sm_100f": "no",
    "kernel sm_90 compute_100": "native",
    "kernel sm_90 -G": "native",
    "kernel sm_80 -G": "no",
    "kernel sm_90 -Xfatbin=-compress-all --compress-mode=size": "native",
    "kernel sm_90 -Xfatbin=-compress-all --compress-mode=speed": "native",
    "kernel sm_80 -Xfatbin=-compress-all --compress-mode=size": "no",
    "kernel sm_80 -Xfatbin=-compress-all --compress-mode=speed": "no",
    "kernel compute_75": "jit",
    "kernel compute_87": "jit",
    "kernel compute_90": "jit",
    "kernel compute_90a": "jit",
    "kernel compute_100": "no",
    "kernel compute_100f": "no",
    "kernel compute_80 compute_120": "jit",
    "kernel sm_89 sm_100 compute_89": "jit",
    "kernel sm_80 compute_100": "no",
    "template sm_80": "no",
    "table sm_80 -Xfatbin=-compress-all": "no",
    "table compute_100 --compress-mode=speed": "no",
    "kernel sm_90; kernel sm_80": "no",
    "kernel sm_80; kernel sm_90": "no",
    "kernel sm_80 sm_90; kernel sm_80 sm_90; kernel sm_80": "no",
    "kernel sm_90 sm_100; kernel sm_100": "no",
    "kernel sm_90; kernel sm_100a": "no",
    "kernel sm_90; kernel sm_90a": "native",
    "kernel sm_90; kernel sm_80 compute_80": "jit",
    "kernel sm_90; host sm_80; kernel sm_80": "no",
    "kernel sm_90; host sm_75": "native",
    "kernel sm_90; host compute_120": "native",
    "kernel sm_90; constants sm_80": "native",
    "kernel sm_90; helper sm_80": "native",
    "caller sm_90 -dc; helper sm_90 -dc; link sm_90": "native",
    "caller sm_80 -dc; helper sm_80 -dc; link sm_80": "no",
    "caller sm_80 compute_80 -dc; helper sm_80 compute_80 -dc; link sm_80 compute_80": "jit",
    "caller sm_80 compute_80 -dc; helper sm_80 compute_80 -dc; link sm_80": "jit",
    "caller compute_80 -dc; helper compute_80 -dc; link compute_80": "jit",
    "caller sm_80 compute_80 -dc; helper sm_80 -dc; link sm_80": "no",
    "caller sm_80 sm_90 -dc; helper sm_80 sm_90 -dc; link sm_80": "native",
    "caller sm_90 -dc; helper sm_90 -dc; kernel sm_80; link sm_90": "no",
}

RUN = """
import ctypes, json, sys
errors = {}
for path in sys.argv[1:]:
    library = ctypes.CDLL(path)
    errors[path] = max(getattr(library, f"run{n}")() for n in range(9) if hasattr(library, f"run{n}"))
print(json.dumps(errors))
"""


def options(words):
    targets = (word for word in words if not word.startswith("-"))
    generate = [f"-gencode=arch=compute_{target.partition('_')[2]},code={target}" for target in targets]
    return ["-Xcompiler=-fPIC", *generate, *(word for word in words if word.startswith("-"))]


def build(case, folder):
    def nvcc(*arguments):
        done = subprocess.run(["nvcc", *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, f"{case}: {done.stderr}"

    objects, link = [], []
    for number, (source, *words) in enumerate(unit.split() for unit in case.split(";")):
        if source == "link":
            link = words
            continue
        (folder / f"u{number}.cu").write_text(SOURCES[source].replace("NAME", f"run{number}"))
        nvcc("-c", f"u{number}.cu", *options(words))
        objects.append(f"u{number}.o")
    nvcc("-shared", "-o", "case.so", *objects, *options(link))
    return folder / "case.so"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    version = shutil.which("nvcc") and subprocess.check_output(["nvcc", "--version"], text=True)
    if not version or "release 13" not in version:
        pytest.skip("needs nvcc 13")
    folders = [tmp_path_factory.mktemp("case") for _ in EXPECTED_ON_9_0]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(EXPECTED_ON_9_0, pool.map(build, EXPECTED_ON_9_0, folders), strict=True))


@pytest.fixture(scope="module")
def device():
    machine = detect_local()
    if not machine.gpus:
        pytest.skip("needs an NVIDIA GPU")
    return machine.gpus[0].capability, machine.driver


@pytest.mark.compile
def test_verdicts_follow_the_documented_rules(built):
    driver = toolkits().driver(cuda=CudaVersion(13, 9))
    verdicts = {
        case: judge_package("case", [read_library(path)], Device.of(Capability(9, 0), driver)).runs.value
        for case, path in built.items()
    }
    assert verdicts == EXPECTED_ON_9_0


@pytest.mark.compile
@pytest.mark.parametrize(
    ("kind", "arch"), [("cubin", "89"), ("cubin", "90a"), ("cubin", "100f"), ("fatbin", "86"), ("dc", "120a")]
)
def test_files_of_gpu_code_alone(tmp_path, kind, arch):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc 13")
    (tmp_path / "k.cu").write_text("__global__ void k() {}")
    subprocess.run(["nvcc", f"-{kind}", *options([f"sm_{arch}"]), "k.cu", "-o", "code"], check=True)
    assert [unit.code.sass for unit in read_library("code").kernels] == [{Arch.parse(arch)}]


@pytest.mark.compile
@pytest.mark.parametrize(
    ("target", "cuda", "runs"), [("sm_120", "12.9", "no"), ("lto_120", "13.0", "unknown")]
)
def test_objects_for_blackwell_alone(target, cuda, runs):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc 13")
    Path("k.cu").write_text("__global__ void k() {}")
    subprocess.run(["nvcc", "-dc", *options([target]), "k.cu"], check=True)
    driver = toolkits().driver(cuda=CudaVersion.parse(cuda))
    assert judge_package("k", [read_library("k.o")], Device.of(Capability(12, 0), driver)).runs == runs


@pytest.mark.gpu
def test_verdicts_equal_this_gpu(built, device):
    def errors(**variables):
        environment = {
            **os.environ,
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_CACHE_DISABLE": "1",
            **variables,
        }
        return json.loads(
            subprocess.check_output([sys.executable, "-c", RUN, *built.values()], env=environment)
        )

    plain, without_jit = errors(), errors(CUDA_DISABLE_PTX_JIT="1")
    fates, verdicts = {}, {}
    for case, path in built.items():
        fates[case] = "no" if plain[str(path)] else "jit" if without_jit[str(path)] else "native"
        verdicts[case] = judge_package("case", [read_library(path)], Device.of(*device)).runs.value
        print(f"{plain[str(path)]:4}{without_jit[str(path)]:4} {fates[case]:7}{verdicts[case]:7}{case}")
    assert verdicts == fates


@pytest.mark.gpu
def test_a_working_environment_comes_out_clean(device):
    torch = pytest.importorskip("torch")
    assert torch.ones(8, 8, device="cuda").mm(torch.ones(8, 8, device="cuda")).sum().item() == 512
    alarms = {}
    for distribution in importlib.metadata.distributions():
        libraries = []
        for file in filter(lambda file: is_library_name(file.name), distribution.files or ()):
            try:
                libraries.append(read_library(file.locate()))
            except DamagedFileError as error:
                alarms[file.name] = error.message
        verdict = judge_package(
            distribution.name, libraries, Device.of(*device), CudaVersion.parse(torch.version.cuda)
        )
        if any(library.kernels for library in libraries):
            print(distribution.name, distribution.version, verdict.runs, verdict.reason)
        if verdict.runs is not Runs.NATIVE and (distribution.name, verdict.runs) != ("torch", Runs.PARTIAL):
            alarms[distribution.name] = verdict.reason
    assert alarms == {}
