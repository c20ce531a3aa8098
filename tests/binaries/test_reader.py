import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from gpuenv.base.errors import InputError
from gpuenv.binaries import abi, fatbin
from gpuenv.binaries.abi import is_library_name
from gpuenv.binaries.content import FormatError
from gpuenv.binaries.fatbin import lz4_start
from gpuenv.binaries.members import peek_links
from gpuenv.binaries.reader import (
    exported_among,
    exported_symbols,
    read_library,
    undefined_symbols,
)
from gpuenv.compat import Arch
from gpuenv.model.binaries import DamagedFileError
from tests.support.elf import make_cubin, make_dll, make_fatbin, make_library


def read(data):
    Path("lib.so").write_bytes(data)
    return read_library("lib.so")


def units(library):
    return [(str(unit.code), unit.copies, unit.has_kernels) for unit in library.units]


@pytest.mark.parametrize("packing", ["", "lz4", "zstd"])
@pytest.mark.parametrize("make", [make_library, make_dll])
def test_units_are_grouped_by_their_forms(make, packing):
    texts = ["7.5 9.0a ptx8.0", "10.0f", "7.5 9.0a ptx8.0", "5.2 empty", "ptx7.0 empty", "ptx9.0a"]
    assert units(read(make(*(f"{text} {packing}" for text in texts)))) == [
        ("7.5, 9.0a, 8.0 PTX", 2, True),
        ("10.0f", 1, True),
        ("5.2", 1, False),
        ("7.0 PTX", 1, False),
        ("9.0a PTX", 1, True),
    ]


@pytest.mark.parametrize("order", [("8.0 empty", "8.0"), ("8.0", "8.0 empty")])
def test_an_empty_unit_does_not_hide_its_like(order):
    assert units(read(make_library(*order))) == [("8.0", 2, True)]


@pytest.mark.parametrize(("cuda", "ptx_isa"), [("10.2", (6, 5)), ("12.6", (8, 5)), ("13.0", (9, 0))])
def test_the_toolkit_and_ptx_version(cuda, ptx_isa):
    code = read(make_library("7.5 ptx7.5 zstd", cuda=cuda)).units[0].code
    assert (str(code.cuda), code.ptx_isa, code.zstd) == (cuda, ptx_isa, True)


@pytest.mark.parametrize(
    ("linked", "inputs", "expected"),
    [
        (["8.0"], ["8.0 ptx8.0", "8.0 ptx7.5 empty", "7.5 8.0 9.0 ptx12.1"], "8.0, 8.0 PTX"),
        (["8.0"], ["8.0 ptx8.0", "8.0 empty"], "8.0"),
        ([""], ["ptx8.0", "ptx8.0 empty"], "8.0 PTX"),
        ([], ["8.6"], "8.6"),
        (["8.0"], ["8.0 9.0"], "8.0, 9.0"),
        (["5.2 empty"], ["8.6"], "8.6"),
    ],
)
def test_relocatable_code_lends_its_forms_to_the_device_link(linked, inputs, expected):
    assert units(read(make_library(*linked, relocatable=inputs))) == [(expected, 1, True)]


def test_gpu_code_among_the_constants_is_not_counted():
    assert units(read(make_library("8.0", rodata=make_fatbin("10.0a") + fatbin.MAGIC + b"\xff" * 80))) == [
        ("8.0", 1, True)
    ]


def test_a_library_without_section_headers():
    data = bytearray(make_library("8.0", undefined=["cudaMalloc"]))
    data[0x28:0x30] = bytes(8)
    assert units(read(data)) == [("8.0", 1, True)]
    assert undefined_symbols("lib.so") == {"cudaMalloc"}


def test_bare_fatbins_and_cubins():
    assert units(read(make_fatbin("8.0 ptx8.0"))) == [("8.0, 8.0 PTX", 1, True)]
    assert units(read(make_cubin(Arch.parse("9.0a")))) == [("9.0a", 1, True)]


@pytest.mark.parametrize("patched", [False, True])
def test_links_and_symbols(patched):
    library = read(
        make_library(
            needed=["libcudart.so.12", "libc10.so"],
            undefined=["_ZN3c104warnEv"],
            weak=["__gmon_start__"],
            exported=["PyInit__C"],
            soname="_C.so",
            rpath="$ORIGIN:/opt/lib",
            runpath="/usr/lib",
            glibc="2.28",
            cpu="aarch64",
            patched=patched,
        )
    )
    assert (library.needed, library.soname) == (("libcudart.so.12", "libc10.so"), "_C.so")
    assert (library.rpath, library.runpath) == (("$ORIGIN", "/opt/lib"), ("/usr/lib",))
    assert (library.glibc, library.cpu, library.torch_abi) == ((2, 28), "aarch64", "cxx")
    assert (undefined_symbols("lib.so"), exported_symbols("lib.so")) == ({"_ZN3c104warnEv"}, {"PyInit__C"})


def test_links_and_symbols_on_windows():
    imports = {"cudart64_12.dll": ["cudaMalloc"], "c10.dll": ["?warn@c10@@YAXXZ"]}
    library = read(make_dll(imports=imports, exported=["PyInit__C"]))
    assert (library.needed, library.torch_abi, library.cpu) == (tuple(imports), "cxx", "x86_64")
    assert undefined_symbols("lib.so") == {"cudaMalloc", "?warn@c10@@YAXXZ"}
    assert exported_symbols("lib.so") == {"PyInit__C"}


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("hashes", ["gnu", "sysv"])
def test_a_library_from_the_real_linker(hashes):
    Path("a.c").write_text(
        "int puts(const char *), aoti_torch_dim(void); __attribute__((weak)) int maybe(void);\n"
        'int shown(void) { return puts("") + aoti_torch_dim() + maybe(); }\n'
    )
    links = f"-Wl,--hash-style={hashes},--enable-new-dtags,-rpath,$ORIGIN/x,-soname,a.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "a.c", "-o", "a.so", links], check=True)
    library = read_library("a.so")
    assert (library.needed, library.soname, library.runpath) == (("libc.so.6",), "a.so", ("$ORIGIN/x",))
    assert (library.glibc[0], library.torch_abi, library.units) == (2, "stable", ())
    assert undefined_symbols("a.so") == {"puts", "aoti_torch_dim"}
    assert not library.executable_stack
    subprocess.run(["gcc", "-shared", "-fPIC", "a.c", "-o", "b.so", "-zexecstack"], check=True)
    assert read_library("b.so").executable_stack
    assert "shown" in exported_symbols("a.so")
    assert exported_among("a.so", ["shown", "show", "puts", "maybe"]) == {"shown"}
    glimpsed = peek_links("a.so", Path("a.so").read_bytes()[:4096])
    assert (glimpsed.needed, glimpsed.torch_abi) == (("libc.so.6",), "stable")


@pytest.mark.parametrize("header", [b"\x7fELF\x01\x01", b"\x7fELF\x02\x02", b"\xcf\xfa\xed\xfe"])
def test_binaries_for_platforms_without_cuda_hold_nothing(header):
    assert read(header + bytes(100)).units == ()


def damaged_entry():
    data = bytearray(make_library("8.0"))
    struct.pack_into("<Q", data, data.index(fatbin.MAGIC) + 24, 2**40)
    return data


def zeroed_from(mark):
    data = make_library("8.0")
    return data[: data.index(mark)].ljust(len(data), b"\0")


def with_overlapping_names():
    data = make_library(needed=["a" * 60_000, "b"])
    return data.replace(struct.pack("<qQ", 1, 60_002), struct.pack("<qQ", 1, 2))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"INPUT(libfoo.so.1)", "not a library"),
        (b"MZ" + bytes(200), "no PE header"),
        (make_library("8.0")[:-200], "it ends before its section headers"),
        (make_library("8.0")[:300], "it ends before its last segment"),
        (zeroed_from(fatbin.MAGIC), "section headers are blank"),
        (with_overlapping_names(), "names overlap"),
        (make_dll(imports={f"{number:04000}": [] for number in range(17)}), "longer than any linker writes"),
        (make_dll("8.0")[:-8], "it ends before its last section"),
        (make_fatbin("8.0")[:-8], "cut short or corrupt"),
        (damaged_entry(), "cut short or corrupt"),
        (make_library("8.0 zstd").replace(b"\x28\xb5\x2f\xfd", b"oops"), "cut short or corrupt"),
        (make_library(*(f"{a / 10} {b / 10}" for a in range(10, 50) for b in range(50, 80))), "1,000 kinds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, message):
    with pytest.raises(DamagedFileError, match=f"cannot read lib.so: .*{message}"):
        read(data)


def test_a_file_that_ends_in_zeros_is_refused_for_its_links_too():
    Path("lib.so").write_bytes(zeroed_from(fatbin.MAGIC))
    with pytest.raises(DamagedFileError, match="dynamic section is blank"):
        read_library("lib.so", gpu_code=False)


def test_a_section_of_gpu_code_in_an_unknown_format_is_not_taken_for_none():
    (unit,) = read(make_library("8.0").replace(fatbin.MAGIC, b"\x50\xed\x55\xba\x02\x00\x10\x00")).kernels
    assert unit.is_opaque


def test_fatbins_inside_each_other_count_against_the_limit(monkeypatch):
    """Each header claims all the entries after it, so reading on after an error takes quadratic time."""
    monkeypatch.setattr(fatbin, "MAX_ENTRIES", 1000)
    data = b"".join(
        fatbin.MAGIC + struct.pack("<QH2xIQ32x", left * 64 + 48, 9, 64, 0) for left in range(99, 0, -1)
    )
    with pytest.raises(FormatError, match="limit of 1,000 entries"):
        list(fatbin.walk(data + bytes(64), 0, len(data) + 64))


@pytest.mark.skipif(os.name == "nt", reason="needs named pipes")
@pytest.mark.parametrize("path", ["missing.so", ".", "pipe", "a\0b"])
def test_things_that_are_not_files(path):
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=r"cannot read|not a file"):
        read_library(path)


def test_lz4_matches_may_overlap_and_run_long():
    block = b"\x3fabc\x03\x00\xff\x01" + b"\x20yz"
    whole = (b"abc" * 100)[: 3 + 4 + 15 + 256] + b"yz"
    assert [lz4_start(block, size) for size in (2, 50, 1000)] == [whole[:2], whole[:50], whole]


@pytest.mark.parametrize(
    ("symbols", "expected"),
    [
        (["_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"], ("cxx", False)),
        (["_ZN3c106detail14torchCheckFailEPKcS2_jRKNSt7__cxx1112basic_stringIcEE"], ("cxx", True)),
        (["_ZNK2at10TensorBase8data_ptrIfEEPT_v", "aoti_torch_get_dim"], ("cxx", None)),
        (["_ZTVN5torch8autograd4NodeE"], ("cxx", None)),
        (["aoti_torch_get_dim", "_ZNSt7__cxx1112basic_stringIcE4swapEv"], ("stable", None)),
        (["_ZN6thrust4sortEv", "_ZNSs4_Rep10_M_destroyEv"], (None, None)),
    ],
)
def test_the_tie_to_torch(symbols, expected):
    assert abi.torch_abi(symbols) == expected


@pytest.mark.parametrize(
    ("soname", "is_cuda", "major"),
    [
        ("libcudart.so.11.0", True, 11),
        ("libcublasLt.so.13", True, 13),
        ("libcufft.so.11", True, None),
        ("libcudnn_ops.so.9", True, None),
        ("cudart64_110.dll", True, 11),
        ("cudart64_92.dll", True, 9),
        ("nvrtc64_120_0.dll", True, 12),
        ("libcudart-53d54daa.so.12.6.68", False, 12),
        ("libcudart.41118559.so.12", False, 12),
        ("libcuda.so.1", False, None),
        ("libcurl.so.4", False, None),
    ],
)
def test_cuda_libraries_by_name(soname, is_cuda, major):
    assert (abi.is_cuda_library(soname), abi.cuda_major_of(soname)) == (is_cuda, major)


def test_library_names():
    assert all(map(is_library_name, ["a/_C.abi3.so", "libcudart.so.12.6.77", "_C.pyd", "C10.DLL"]))
    assert not any(map(is_library_name, ["a.so.py", "a.sox", "so", "libfoo.a"]))
