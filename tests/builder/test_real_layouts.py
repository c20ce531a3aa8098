"""Habits of real projects, each in a small project of our own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuenv.builder.runner import first_error, likely_cause
from gpuenv.builder.toolchain.providers import SCRIPTS
from gpuenv.sources.project import Project
from tests.support.builds import DEMO, TORCH_SYMBOL, gpu_code, write_tree

FORGOTTEN = "_Z9forgottenPf"
FROM_THE_RUNTIME = """
    _ZNSt8ios_base4InitC1Ev _ZSt4cout _ZNKSs4sizeEv _ZNSolsEi _Znwm _ZdlPvm
    _ZTVN10__cxxabiv117__class_type_infoE
    _ZTISt9exception _ZTIf _ZTTNSt7__cxx1119basic_ostringstreamIcSt11char_traitsIcESaIcEEE _ZGVbN2v_sin
    _ZN9__gnu_cxx27__verbose_terminate_handlerEv _ZThn16_NSdD1Ev _ZTv0_n24_NSoD1Ev _ZGVNSt7collateIcE2idE
"""


def test_a_function_that_nothing_defines_fails_the_build(build, demo):
    write_tree(demo, {"kernel.cu": f"{TORCH_SYMBOL} {FORGOTTEN} {FROM_THE_RUNTIME} libc10.so libstdc++.so.6"})
    result = build("demo", "--json")
    assert result.code == 1
    assert "cannot be imported" in result.json["error"]["message"]
    assert [word for word in result.out.replace('"', " ").split() if word.startswith("_Z")] == [FORGOTTEN]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("files", "warned"),
    [
        ({"kernel.cu": f"{FORGOTTEN} libopencv_core.so.4"}, False),
        ({"kernel.cu": FORGOTTEN, "src/demo/__init__.py": "CDLL(other, RTLD_GLOBAL)"}, True),
    ],
)
def test_a_function_may_come_from_a_library_that_is_not_ours(build, demo, files, warned):
    write_tree(demo, files)
    result = build("demo")
    assert (result.code, FORGOTTEN in result.err) == (0, warned), result.err


@pytest.mark.parametrize("other", ["a_dependency", "lietorch"])
def test_of_two_wheels_from_one_source_the_named_one_is_taken(build, demo, other):
    second = f"""
    first = build_wheel
    def build_wheel(folder, settings=None):
        zipfile.ZipFile(os.path.join(folder, "{other}-0.2-py3-none-any.whl"), "w").close()
        first(folder)
    """
    write_tree(demo, {"backend.py": DEMO["backend.py"] + second})
    result = build("demo")
    assert result.code == 0, result.err
    assert gpu_code("out/demo-1.0-py3-none-any.whl") == {"8.0, 8.0 PTX"}
    assert f"also builds {other.replace('_', '-')}, which is left out" in result.err


@pytest.mark.parametrize(
    ("setup", "name", "others"),
    [
        ("setup(name='droid_backends')\nsetup(name='lietorch')", "droid-backends", ["lietorch"]),
        ("setup(name='droid_backends')\nsetup(name='lietorch')", "lietorch", ["droid_backends"]),
        ("setup(name='tinycudann')", "tiny-cuda-nn", []),
        ("if ops:\n setup(name='mmcv-full')\nelse:\n setup(name='mmcv')", "mmcv", []),
    ],
)
def test_only_a_setup_call_beside_the_named_one_is_left_out(tmp_path, setup, name, others):
    assert Project(write_tree(tmp_path, {"setup.py": setup}), name).other_packages(name) == others


def test_an_empty_submodule_is_found_inside_another(tmp_path):
    files = {
        "setup.py": "",
        ".gitmodules": "path = thirdparty/lietorch\npath = .\npath = ..\n",
        "thirdparty/lietorch/setup.py": "",
        "thirdparty/lietorch/.gitmodules": '[submodule "eigen"]\n\tpath = eigen\n',
    }
    assert Project(write_tree(tmp_path / "slam", files), "slam").empty_submodules == [
        "thirdparty/lietorch/eigen"
    ]


def test_pytorch3d_gets_the_toolkits_cub_whatever_the_user_has_set(build, monkeypatch):
    monkeypatch.setenv("CUB_HOME", "/opt/cub-1.10.0")
    variables = build(
        write_tree(Path("p"), {"setup.py": "setup(name='pytorch3d')"}), "--print-env", "--json"
    ).json["variables"]
    assert variables["CUB_HOME"] == os.path.join(variables["CUDA_HOME"], "include")


def test_cuda_13s_link_error_for_a_kernel_template_names_the_flag():
    log = [
        "/usr/bin/ld: k.o: in function `d(float*)':",
        "k.cudafe1.cpp:(.text+0xa4): undefined reference to `void r<true>(float*)'",
        "/usr/bin/ld: _C.so: hidden symbol `_Z1rILb1EEvPf' isn't defined",
    ]
    assert "-static-global-template-stub=false" in likely_cause(first_error(log))


def test_a_version_that_is_read_by_exec_and_locals_is_found_on_every_python(tmp_path):
    """As in mmcv's setup.py."""
    setup = """
        def version(name):
            exec(compile("__version__ = name + '2.2'", "version.py", "exec"))
            return locals()["__version__"]
        exec("top = 1")
        own = {}
        exec("inner = 2", own)
        print(version("v"), locals()["top"], own["inner"])
    """
    write_tree(tmp_path, {"setup.py": setup})
    code = f"""if True:
        import runpy
        older_locals = runpy.run_path({str(SCRIPTS / "make_wheel.py")!r})["older_locals"]
        runpy.run_path("setup.py", older_locals("setup.py"))
    """
    for python in (sys.executable, *Path.home().glob(".pyenv/versions/3.1[3-9]*/bin/python")):
        assert subprocess.check_output([python, "-Bc", code], cwd=tmp_path, text=True) == "v2.2 1 2\n"
