import json
import os
import shutil

import pytest

from gpuenv.doctor.symbols import readable
from tests.doctor.sites import (
    CUDART,
    EMPTY,
    ERROR,
    JIT_LINK,
    NVJITLINK,
    OLD_ABI_ERROR,
    cudnn_files,
    extension,
    write_files,
)
from tests.support.elf import make_library

OTHER_CUDART = "libcudart.so.13.99"
PRELOADING = """
with open("/proc/self/maps") as f:
    _maps = f.read()
if "nvidia/cuda_runtime/lib/libcudart.so" not in _maps:
    return
_preload_cuda_deps("nvjitlink", "libnvJitLink.so.*[0-9]")
except Exception:
"""


@pytest.fixture
def old_toolkit(tmp_path, monkeypatch):
    folder = write_files(
        tmp_path / "cuda 12.2", {NVJITLINK: make_library(exported=["__nvJitLinkComplete_12_2"])}
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/opt/mpi/lib:{folder}:")
    return folder


def test_an_undefined_symbol_is_named_with_its_library_and_abi(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops", undefined=[OLD_ABI_ERROR, EMPTY, "PyLong_FromLong"])
    found = doctor().only
    assert found.startswith("undefined-symbol fast-ops: ")
    assert f"fast_ops/_C.so needs c10::Error ({OLD_ABI_ERROR}), which torch 2.6.0+cu124" in found
    assert "old C++ ABI" in found


def test_symbols_that_are_weak_or_in_the_package_itself_are_not_missing(site, doctor):
    site.add_torch()
    own = "_ZN5torch5audio4loadEv"
    files = {"fast_ops/libcore.so": make_library(exported=[own])}
    site.add_extension("fast-ops", undefined=[ERROR, own], weak=[OLD_ABI_ERROR], files=files)
    assert doctor().found == []


@pytest.mark.parametrize(
    ("symbol", "found"), [(ERROR, []), (OLD_ABI_ERROR, [("undefined-symbol", "graphs")])]
)
def test_one_of_the_libraries_for_each_torch_is_enough(site, doctor, symbol, found):
    site.add_torch()
    builds = {"2.5.1": extension(undefined=[OLD_ABI_ERROR]), "2.6.0": extension(undefined=[symbol])}
    site.add("graphs", "1.0", {f"graphs/libbolt_pytorch_{torch}.so": data for torch, data in builds.items()})
    assert doctor().found == found


def test_a_runtime_of_another_cuda_is_missing_even_if_a_leftover_holds_it(site, doctor):
    site.add_torch()
    site.add("nvidia-cuda-runtime", "13.0.96", {f"nvidia/cu13/lib/{OTHER_CUDART}": make_library()})
    site.add_extension("fast-ops", needed=[OTHER_CUDART])
    found = doctor().only
    assert found.startswith("missing-library fast-ops: ")
    assert "built for CUDA 13, and torch 2.6.0+cu124 brings CUDA 12.4" in found


def test_a_runtime_on_the_library_path_or_runpath_is_not_missing(site, doctor, tmp_path, monkeypatch):
    site.add_torch()
    site.add_extension("fast-ops", needed=[OTHER_CUDART])
    site.add_extension("slow-ops", needed=["libcublas.so.12.99"], runpath=str(tmp_path / "toolkit"))
    write_files(
        tmp_path, {f"lib/{OTHER_CUDART}": make_library(), "toolkit/libcublas.so.12.99": make_library()}
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib"))
    assert doctor().found == []


def test_the_drivers_library_and_optional_plugins_are_not_missing(site, doctor):
    site.add_torch()
    plugin = {"fast_ops/libvideo.so": extension(needed=["libavcodec.so.599"])}
    site.add_extension("fast-ops", needed=["libcuda.so.1"], files=plugin)
    result = doctor()
    assert (result.problems, result.warnings) == ([], [])


def test_a_system_library_that_the_whole_package_needs_is_missing(site, doctor):
    site.add_torch()
    site.add_extension("sparse-ops", needed=["libopenblas.so.99"])
    assert "needs libopenblas.so.99" in doctor().only


def test_a_plugin_for_torch_in_a_package_that_works_without_only_warns(site, doctor):
    site.add_torch()
    operators = extension(undefined=[OLD_ABI_ERROR])
    site.add(
        "meshes", "0.19.0", {"meshes/pybind.so": make_library(), "meshes/meshes_torch_ops.so": operators}
    )
    result = doctor()
    assert result.found == []
    assert "meshes_torch_ops.so needs c10::Error" in result.warnings[0]


def test_a_gpu_package_finds_cuda_in_any_wheel_but_must_find_it(site, doctor):
    site.add_torch()
    modules = {"cupy/core.so": make_library(), "cupy/runtime.so": make_library(needed=[CUDART])}
    site.add("cupy-cuda12x", "13.6.0", modules | {"cupyx/cudnn.so": make_library(needed=["libcudnn.so.8"])})
    assert doctor().found == []
    site.add(
        "cupy-cuda12x", "13.6.0", modules | {"cupy/blas.so": make_library(needed=["libcublas.so.12.99"])}
    )
    assert doctor().found == [("missing-library", "cupy-cuda12x")]


def test_a_cuda_extension_beside_a_cpu_torch(site, doctor):
    site.add_torch(variant="cpu")
    site.add_extension("fast-ops", needed=[CUDART, "libtorch_cuda.so"])
    assert doctor(gpu="none").found == [("variant-mismatch", "fast-ops")]


def test_an_extension_without_torch(site, doctor):
    site.add_extension("fast-ops", needed=[])
    assert "torch is not installed" in doctor().only


def test_an_extension_compiled_with_a_newer_cuda_than_torchs(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops", undefined=[ERROR, "cudaLibraryLoadData"])
    assert "needs cudaLibraryLoadData" in doctor().only


def test_a_shadowing_nvjitlink_gives_the_corrected_path(site, doctor, old_toolkit):
    site.add_torch()
    found = doctor().only
    assert found.startswith(
        f"shadowed-library torch: {NVJITLINK} is taken from the LD_LIBRARY_PATH entry {old_toolkit}"
    )
    assert JIT_LINK in found
    assert found.endswith("=> export LD_LIBRARY_PATH=/opt/mpi/lib")


def test_an_entry_that_also_holds_the_driver_is_kept(site, doctor, old_toolkit):
    site.add_torch()
    write_files(old_toolkit, {"libcuda.so.1": make_library()})
    own = site.folder.resolve() / "nvidia/nvjitlink/lib"
    assert doctor().problems[0]["fix"] == f'export LD_LIBRARY_PATH="{own}:/opt/mpi/lib:{old_toolkit}"'


def test_a_second_harmful_entry_goes_too(site, doctor, old_toolkit, tmp_path, monkeypatch):
    site.add_torch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{old_toolkit}:{shutil.copytree(old_toolkit, tmp_path / 'older')}")
    assert doctor().problems[0]["fix"] == "unset LD_LIBRARY_PATH"


def test_a_torch_that_preloads_its_own_copy_is_not_shadowed(site, doctor, old_toolkit):
    site.add_torch(files={"torch/__init__.py": PRELOADING})
    result = doctor()
    assert (result.problems, result.warnings) == ([], [])


def test_a_copy_that_works_only_warns(site, doctor, old_toolkit):
    site.add_torch()
    write_files(old_toolkit, {NVJITLINK: make_library(exported=[JIT_LINK, "__nvJitLinkComplete_12_9"])})
    result = doctor()
    assert result.found == []
    assert str(old_toolkit) in result.warnings[0]


@pytest.mark.parametrize(
    ("version", "harm"), [("9.0.0", "It is cuDNN 9.0.0"), ("9.1.0", None), ("9.5.1", None)]
)
def test_cudnns_parts_can_be_shadowed_though_cudnn_is_not(site, doctor, tmp_path, monkeypatch, version, harm):
    site.add_torch()
    folder = write_files(tmp_path, cudnn_files("module", version[1:], mark=b"other")) / "module"
    for path in list(folder.iterdir()):
        (folder / path.name.removesuffix(version[1:])).symlink_to(path.name)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    assert harm in doctor().only if harm else doctor().found == []


@pytest.mark.parametrize(("minor", "is_harmful"), [(0, True), (24, False), (None, False)])
def test_a_wheels_cudnn_is_judged_by_its_header(site, doctor, tmp_path, monkeypatch, minor, is_harmful):
    site.add_torch()
    files = cudnn_files("other/lib", mark=b"other")
    if minor is not None:
        numbers = {"MAJOR": 9, "MINOR": minor, "PATCHLEVEL": 0}
        files["other/include/cudnn_version.h"] = "".join(
            f"#define CUDNN_{k} {n}\n" for k, n in numbers.items()
        )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(write_files(tmp_path, files) / "other/lib"))
    result = doctor()
    assert result.found == [("shadowed-library", "torch")] * is_harmful
    assert is_harmful or "in place of its own copies" in result.warnings[0]


def test_a_library_deleted_by_uninstalling_its_twin(site, doctor):
    site.add_torch()
    site.add_extension("fast-ops")
    (site.folder / "nvidia/cuda_runtime/lib" / CUDART).unlink()
    found = doctor().only
    assert found.startswith("missing-library torch: ")
    assert "gone from nvidia-cuda-runtime-cu12" in found


@pytest.mark.parametrize("path", ["torch/lib/libtorch_cuda.so", "fast_ops/_C.so"])
def test_a_truncated_library_is_a_problem_and_no_crash(site, doctor, path):
    site.add_torch()
    site.add_extension("fast-ops", requires=["torch"])
    os.truncate(site.folder / path, 200)
    assert ("damaged-file", path.split("/")[0].replace("_", "-")) in doctor().found


def test_editable_installs_and_eggs_are_read(site, doctor, tmp_path):
    site.add_torch()
    broken = extension(undefined=[OLD_ABI_ERROR])
    tree = write_files(tmp_path / "tree", {"setup.py": "", "edited/_C.so": broken})
    origin = json.dumps({"url": tree.as_uri(), "dir_info": {"editable": True}})
    site.add("edited", "0.1", {"edited.pth": str(tree)}, info={"direct_url.json": origin})
    egg = {
        "EGG-INFO/PKG-INFO": "Name: laid\nVersion: 0.2\n",
        "EGG-INFO/top_level.txt": "laid_cuda",
        "laid_cuda.so": broken,
    }
    write_files(site.folder / "laid-0.2-py3.egg", egg)
    write_files(site.folder, {"easy-install.pth": "./laid-0.2-py3.egg\n"})
    assert doctor().found == [("undefined-symbol", "edited"), ("undefined-symbol", "laid")]


def test_a_build_for_another_python_counts_only_if_it_is_the_only_one(site, doctor):
    site.add_torch()
    stale = {"fast_ops/_C.cpython-37m-x86_64-linux-gnu.so": extension("6.0", undefined=[OLD_ABI_ERROR])}
    site.add_extension("fast-ops", files=stale)
    assert doctor().found == []
    site.add("fast-ops", "1.0", stale)
    assert doctor().found == [("python-version", "fast-ops")]


def test_an_old_libstdcxx_on_the_library_path(site, doctor, tmp_path, monkeypatch):
    site.add_torch(files={"torch/lib/libc10.so": make_library(needed=["libstdc++.so.6"], exported=[ERROR])})
    needs_newer = extension(glibc="2.3.4.30").replace(b"GLIBC_2.3.4.30", b"GLIBCXX_3.4.30")
    site.add("fast-ops", "1.0", {"fast_ops/_C.so": needs_newer})
    write_files(tmp_path, {"old/libstdc++.so.6": make_library(exported=["GLIBCXX_3.4", "GLIBCXX_3.4.19"])})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "old"))
    assert "needs GLIBCXX_3.4.30" in doctor().only


@pytest.mark.parametrize(
    ("symbol", "name"),
    [(EMPTY, "at::_ops::empty::call"), ("_ZTVN5torch8autograd4NodeE", "torch::autograd::Node")],
)
def test_symbols_are_shown_by_name(symbol, name):
    assert readable(symbol) == f"{name} ({symbol})"


@pytest.mark.parametrize("kept", [0, 300])
def test_a_library_of_the_right_size_that_ends_in_zeros(site, doctor, kept):
    site.add_torch()
    site.add_extension("fast-ops", requires=["torch"])
    path = site.folder / "fast_ops/_C.so"
    path.write_bytes(path.read_bytes()[:kept].ljust(path.stat().st_size, b"\0"))
    assert doctor().found == [("damaged-file", "fast-ops")]


def test_a_linker_script_is_not_taken_for_a_damaged_library(site, doctor):
    site.add_torch()
    site.add("fast-ops", "1.0", {"fast_ops/libops.so": "INPUT(libops.so.1)\n"}, requires=["torch"])
    result = doctor()
    assert (result.found, result.warnings) == ([], [])


def test_a_library_that_came_unreadable_is_not_passed_in_silence(site, doctor):
    site.add_torch()
    site.add("fast-ops", "1.0", {"fast_ops/_C.so": make_library("8.0")[:-70]}, requires=["torch"])
    result = doctor()
    assert (result.found, "fast-ops 1.0 was not fully checked" in result.err) == ([], True)


@pytest.mark.parametrize(
    ("glibc", "tunables", "is_refused"),
    [("2.40", "", False), ("2.41", "", True), ("2.41", "glibc.rtld.execstack=2", False)],
)
def test_a_library_that_asks_for_an_executable_stack(site, doctor, monkeypatch, glibc, tunables, is_refused):
    monkeypatch.setenv("GLIBC_TUNABLES", tunables)
    site.add_torch(variant="cpu", files={"torch/lib/libtorch_cpu.so": make_library(executable_stack=True)})
    fixes = [problem["fix"].split()[:3] for problem in doctor(gpu="none", glibc=glibc).problems]
    assert fixes == [["gpuenv", "doctor", "--fix"]] * is_refused
