import io
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from gpuenv.binaries.archive import Member
from gpuenv.binaries.reader import parse_library
from gpuenv.binaries.wheel import read_wheel_file
from gpuenv.model.binaries import DamagedFileError
from tests.support.elf import make_dll, make_fatbin, make_library

MIB = 2**20


def archive(files, method=zipfile.ZIP_DEFLATED, extra=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            info = zipfile.ZipInfo(name)
            info.extra = extra
            wheel.writestr(info, data, method, compresslevel=1)
    return buffer.getvalue()


def read(data):
    Path("demo.whl").write_bytes(data)
    return read_wheel_file("demo.whl")


def patched(data, offset, layout, *values):
    """With a field of the first entry in the archive's directory changed."""
    changed = bytearray(data)
    struct.pack_into(layout, changed, data.index(b"PK\x01\x02") + offset, *values)
    return changed


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
@pytest.mark.parametrize(
    "extra", [b"", struct.pack("<HH", 0xCAFE, 900) + bytes(900)], ids=["", "long header"]
)
def test_a_member_reads_like_the_file_itself(method, extra):
    files = {
        "p/a.so": make_library(
            "8.0", "9.0a zstd", rodata=make_fatbin("10.0"), needed=["libc10.so"], patched=True
        ),
        "p/b.pyd": make_dll("7.5 lz4", imports={"c10.dll": ["?x@c10@@"]}),
        "../../c.so.1": make_library("8.0", relocatable=["8.0 ptx8.0"]),
    }
    expected = [parse_library(path, data) for path, data in files.items()]
    assert read(archive({**files, "p/__init__.py": "", "p/empty.so": ""}, method, extra)) == expected
    assert [path.name for path in Path().iterdir()] == ["demo.whl"]


def test_zip64(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = archive({"a.so": make_library("8.0"), "b.so": make_library("9.0a")})
    assert b"PK\x06\x06" in data
    assert [str(library.code) for library in read(data)] == ["8.0", "9.0a"]


def test_a_link_that_became_text_is_no_error():
    assert read(archive({"libfoo.so": "libfoo.so.1"}))[0].units == ()


@pytest.mark.parametrize("short", range(0, 24, 8))
def test_a_fatbin_on_the_edge_of_a_block(short):
    before = make_library("8.0", rodata=bytes(8)).index(make_fatbin("8.0")) - 8
    assert (
        str(read(archive({"a.so": make_library("8.0", rodata=bytes(2**18 - before - short))}))[0].code)
        == "8.0"
    )


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_going_back_in_a_large_member_takes_little_memory_and_few_bytes(method):
    generator = random.Random(1)
    plain = b"".join(generator.randbytes(2**12) * 2 + bytes(2**16 - 2**13) for _ in range(96 * 16))
    data = archive({"a.so": plain}, method)
    fetched = []

    def stream(start, end):
        for position in range(start, end, 2**16):
            fetched.append(min(2**16, end - position))
            yield data[position : position + fetched[-1]]

    member = Member(stream, zipfile.ZipFile(io.BytesIO(data)).infolist()[0], len(data))
    tracemalloc.start()
    try:
        for start in (96 * MIB - 50, 5, 30 * MIB - 7, 95 * MIB):
            assert member[start : start + 100] == plain[start : start + 100]
        assert member.find(plain[31 * MIB - 3 : 31 * MIB + 9], 30 * MIB, 32 * MIB) == 31 * MIB - 3
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 48 * MIB
    assert sum(fetched) < 1.25 * len(data)


GOOD = archive({"p/a.so": make_library("8.0")})
STORED = archive({"p/a.so": make_library("8.0")}, zipfile.ZIP_STORED)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD[:-30], "not a wheel, or only part of one"),
        (b"<html>Please sign in</html>", "not a wheel"),
        (STORED.replace(b"kernel", b"kernal"), "p/a.so in demo.whl: its checksum is wrong"),
        (GOOD[:40] + b"\xff" * 40 + GOOD[80:], "corrupt|cut short"),
        (b"XX" + GOOD[2:], "points at something else"),
        (patched(GOOD, 24, "<I", 2**31), "expand past the limit of 100 times"),
        (patched(GOOD, 24, "<I", 2**20), "cut short"),
        (patched(GOOD, 20, "<I", 2**20), "overlap or lie outside"),
        (patched(GOOD, 8, "<H", 1), "encrypted"),
        (archive({"a.so": make_library()}, zipfile.ZIP_BZIP2), "packed in a way"),
        (archive({"a.so": make_library("8.0")[:400]}), "a.so in demo.whl: it ends before"),
        (
            archive({f"{number}.so": "x" for number in range(5001)}, zipfile.ZIP_STORED),
            "limit of 5,000 libraries",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_and_bombs_are_named(data, message):
    with pytest.raises(DamagedFileError, match=message):
        read(data)


def test_a_member_that_holds_more_than_it_admits_is_not_expanded():
    bomb = patched(archive({"a.so": make_library() + bytes(64 * MIB)}), 24, "<I", 1000)
    tracemalloc.start()
    try:
        with pytest.raises(DamagedFileError, match="checksum"):
            read(bomb)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()
