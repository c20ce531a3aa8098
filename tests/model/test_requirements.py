from datetime import datetime, timezone
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuenv.base.errors import InputError
from gpuenv.formats.read.inputs import parse_cutoff, parse_variant
from gpuenv.model.locations import location_text, parse_location
from gpuenv.model.request import InstallRequirement, Location
from gpuenv.model.requirements import parse_requirement

REPOSITORY = "https://example.org/lab/tool.git"
SHA = "ab" * 32


@pytest.mark.parametrize(
    ("text", "req"),
    [
        ("Torch", InstallRequirement("torch")),
        ("torch == 2.1.0+CU118", InstallRequirement("torch", "==2.1.0+cu118")),
        ("torch\u22652", InstallRequirement("torch", ">=2")),
        ("Fair_ESM[b, A](>=2)", InstallRequirement("fair-esm", ">=2", ("a", "b"))),
        ("a;os_name==\u201cnt\u201d", InstallRequirement("a", marker='os_name == "nt"')),
        (f"git+{REPOSITORY}", InstallRequirement(None, location=Location("git", REPOSITORY))),
        (
            f"tool[x]@git+{REPOSITORY}@release/1#subdirectory=py ; os_name == 'nt'",
            InstallRequirement(
                "tool", "", ("x",), 'os_name == "nt"', Location("git", REPOSITORY, "release/1", "py")
            ),
        ),
        (
            f"git+{REPOSITORY}@v1#egg=My_Tool[x]&subdirectory=py",
            InstallRequirement("my-tool", "", ("x",), location=Location("git", REPOSITORY, "v1", "py")),
        ),
        (f"git+{REPOSITORY}#egg=tool-1.2", InstallRequirement("tool", location=Location("git", REPOSITORY))),
        (
            f"git+{REPOSITORY}#egg=tool-3d",
            InstallRequirement("tool-3d", location=Location("git", REPOSITORY)),
        ),
        (
            "git+git@example.org:lab/tool.git@abc#egg=tool",
            InstallRequirement("tool", location=Location("git", "ssh://git@example.org/lab/tool.git", "abc")),
        ),
        (
            "git+https://me:secret@example.org/tool",
            InstallRequirement(None, location=Location("git", "https://me:secret@example.org/tool")),
        ),
        (
            f"https://example.org/My_Tool-1%2Bx-py3-none-any.whl#sha256={SHA}",
            InstallRequirement(
                "my-tool",
                location=Location("wheel", "https://example.org/My_Tool-1%2Bx-py3-none-any.whl", sha256=SHA),
            ),
        ),
        (
            "https://example.org/main.zip",
            InstallRequirement(None, location=Location("sdist", "https://example.org/main.zip")),
        ),
    ],
)
def test_reads_each_form(text, req):
    assert parse_requirement(text) == req


@pytest.mark.parametrize("text", ["./my tool[x]", "my tool/[x]", ".\\my tool[x]", "file:./my%20tool[x]"])
def test_finds_a_folder(write, text):
    folder = write("my tool/setup.py").parent.absolute()
    assert parse_requirement(text) == InstallRequirement(
        None, "", ("x",), location=Location("directory", str(folder))
    )


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("torch=1.10", "torch==1.10"),
        ("torch 2.1.0", "torch==2.1.0"),
        ("torch@2.1", "torch==2.1"),
        ("pip install torch", "only the package names"),
        ("torch>=2.1+cu118", "--variant"),
        ("<<<<<<< HEAD", "merge"),
        ("requirements.txt", "-r requirements.txt"),
        ("./requirements.txt", "-r ./requirements.txt"),
        (REPOSITORY, f"git+{REPOSITORY}"),
        ("git@example.org:lab/tool.git", "git+ssh://git@example.org/lab/tool.git"),
        ("hg+https://example.org/tool", "download it"),
        (f"git+{REPOSITORY}@--upload-pack=x", "git+https://HOST"),
        ("./missing", "git submodule"),
        ("./empty", "git submodule"),
        ("other @ https://example.org/tool-1-py3-none-any.whl", "correct the name"),
        ("https://example.org/tool.whl", "published under"),
        ("a" * 5000, "each line"),
        ("a; " + "(" * 2000, "write it like"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_gets_its_fix(write, text, advice):
    write("requirements.txt")
    Path("empty").mkdir()
    with pytest.raises(InputError) as caught:
        parse_requirement(text)
    assert advice in caught.value.hints[0]


@given(
    st.lists(
        st.sampled_from([*"@#;[]/\\.= \0\n%:", "git+", "file:", "https://", "a", ".whl", "egg=", "\udc80"])
    )
)
def test_any_text_is_a_wish_or_bad_input(parts):
    try:
        req = parse_requirement("".join(parts))
    except InputError:
        return
    assert req.name or req.location


@given(st.text(st.characters(exclude_characters="/\\\0", exclude_categories=["Cs"]), max_size=8))
def test_any_folder_name_is_one_word_that_reads_back(name):
    location = Location("directory", str(Path.cwd() / f"a{name}b"))
    text = location_text(location, Path.cwd())
    assert text.isascii() and not set(text) & set(" \n#;'\"$[")  # noqa: PT018
    assert parse_location(text, [Path.cwd()], must_exist=False) == location


@pytest.mark.parametrize("text", ["cu126", "+CU126", "12.6", "cuda12.6", "126"])
def test_variant_spellings(text):
    assert parse_variant(text) == "cu126"


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2023-06-30", (2023, 6, 30, 23, 59, 59)),
        ("2024/2", (2024, 2, 29, 23, 59, 59)),
        ("2021", (2021, 12, 31, 23, 59, 59)),
        ("2023-06-30T12:00:00Z", (2023, 6, 30, 12)),
        ("2023-06-30 12:00+02:00", (2023, 6, 30, 10)),
    ],
)
def test_cutoff(text, moment):
    assert parse_cutoff(text) == datetime(*moment, tzinfo=timezone.utc)


@pytest.mark.parametrize("text", ["01/02/2024", "2023-13-01", "2023-02-30", "yesterday", ""])
def test_an_ambiguous_or_impossible_date_is_refused(text):
    with pytest.raises(InputError, match="not a date"):
        parse_cutoff(text)
