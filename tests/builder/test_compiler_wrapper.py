import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuenv.builder.scripts.compiler import with_architectures, with_standard
from gpuenv.builder.toolchain.compilers import Gcc, find_gcc, inspect_cuda
from gpuenv.builder.toolchain.cuda_home import Corrections, Toolchain, write_stand_in
from gpuenv.builder.toolchain.feasibility import Architectures
from gpuenv.compat import Capability
from tests.support.builds import fake_toolkit_files, write_tree

SM_80 = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80"]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-gencode", "arch=compute_75,code=sm_75"],
        ["-gencode=arch=compute_60,code=sm_60", "-gencode=arch=compute_75,code=compute_75"],
        ["-gencode arch=compute_75,code=sm_75"],
        ["--generate-code=arch=compute_75,code=[compute_75,sm_75]"],
        ["-arch", "sm_35"],
        ["-arch=native"],
        ["--gpu-architecture=compute_61", "--gpu-code", "sm_61"],
    ],
)
def test_every_spelling_of_an_architecture_is_replaced(flags):
    others = ["-I/home/research/arch", "-Xcompiler", "-march=x86-64", "-Xptxas", "-arch", "-c", "a.cu"]
    assert with_architectures([*flags, *others], ["80"]) == [*others, *SM_80]


def test_code_for_one_chip_keeps_its_suffix():
    hopper_only = ["-gencode", "arch=compute_90a,code=sm_90a"]
    assert with_architectures(hopper_only, ["80", "90"]) == hopper_only
    assert with_architectures([*hopper_only, "-arch=sm_80"], ["86", "90"]) == [
        "-gencode=arch=compute_86,code=sm_86",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def test_ptx_output_gets_one_architecture_that_all_can_run():
    assert with_architectures(["-ptx", "-arch=sm_35"], ["61", "80"]) == ["-ptx", "-arch=sm_61"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-std=c++14", "-std=c++17"),
        ("-std=gnu++11", "-std=gnu++17"),
        ("--std c++1y", "--std c++17"),
        ("-std=c++98", "-std=c++17"),
        ("-std=c++20", "-std=c++20"),
        ("-std=c++2a", "-std=c++2a"),
        ("-std=c99", "-std=c99"),
        ("-I c++14", "-I c++14"),
    ],
)
def test_only_a_standard_that_torch_refuses_is_raised(given, expected):
    assert with_standard(given.split(), 17) == expected.split()


def old_pythons():
    return [str(path) for path in Path.home().glob(".pyenv/versions/3.6*/bin/python")]


@pytest.mark.skipif(os.name == "nt", reason="the wrappers are shell scripts")
@pytest.mark.parametrize("python", [sys.executable, *old_pythons()])
def test_the_stand_in_passes_corrected_commands_to_the_real_compilers(tmp_path, python):
    toolkit = write_tree(tmp_path / "real", fake_toolkit_files("12.6"))
    cuda = inspect_cuda(toolkit / "bin/nvcc")
    echo = f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n"
    write_tree(toolkit, {"bin/nvcc": echo, "bin/g++": echo})
    wheels = write_tree(
        tmp_path / "wheel", {"include/cusparse.h": "", "include/curand.h": "", "lib/libcudart.so.12": ""}
    )
    (wheels / "lib/libcudart.so.11.0").touch()
    gcc = Gcc(toolkit / "bin/g++", toolkit / "bin/g++", "12.2.0")
    home = tmp_path / "it's a $home"
    corrections = Corrections(17, nvcc_flags=["-a=1", "-b=1"], run_path=["/a,b"])
    write_stand_in(
        home, Toolchain(gcc, cuda, Architectures((Capability(8, 0),)), [wheels]), corrections, python
    )

    def command(*words):
        return json.loads(subprocess.check_output([home / "bin" / words[0], *words[1:]]))

    assert command("nvcc", "--version") == ["--version"]
    corrected = ["-ccbin", str(home / "bin/g++"), "-std=c++17", "-b=2", "a b.cu", *SM_80, "-a=1"]
    corrected.append("--pre-include=cfloat,cstdint")
    assert command("nvcc", "-ccbin=gcc-4", "-std=c++14", "-b=2", "a b.cu") == corrected
    linked = command("c++", "-shared", "-march=native", "a.o")
    assert linked[1:3] + linked[-2:] == ["-shared", "a.o", "-Xlinker", "/a,b"]
    assert (home / "include/cusparse.h").resolve() == toolkit / "include/cusparse.h"
    assert (home / "include/curand.h").resolve() == wheels / "include/curand.h"
    assert (home / "lib64/libcudart.so").resolve() == wheels / "lib/libcudart.so.12"


@pytest.mark.parametrize("overload", ["", "inline int scalar_type(const Properties&) { return 7; }"])
def test_dispatch_macros_take_a_tensors_type_in_every_torch(bare_machine, tmp_path, overload):
    dispatch = f"""
        #pragma once
        struct Properties {{ int scalarType() const {{ return 7; }} }};
        namespace detail {{ inline int scalar_type(int type) {{ return type; }} {overload} }}
    """
    code = "#include <ATen/Dispatch.h>\nint main() { return detail::scalar_type(Properties()); }"
    write_tree(tmp_path, {"torch/ATen/Dispatch.h": dispatch, "old.cpp": code})
    write_stand_in(tmp_path / "home", Toolchain(next(find_gcc())), Corrections(), sys.executable)
    subprocess.run(
        [tmp_path / "home/bin/g++", "-Itorch", "-Wall", "-Wpedantic", "-Werror", "old.cpp"], check=True
    )
    assert subprocess.run(["./a.out"]).returncode == 7
