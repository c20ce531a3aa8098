import itertools
from pathlib import Path

import pytest
from packaging.markers import Marker

from gpuenv.base.errors import InputError
from gpuenv.formats.read.poetry import poetry_specifier
from gpuenv.model.request import Location
from gpuenv.model.target import PythonVersion
from tests.support.locks import names
from tests.support.wheels import make_wheel

PROJECT = """\
[project]
name = "My_Paper"
requires-python = "==3.10.*"
dependencies = ["torch>=2"]
[project.optional-dependencies]
Plots = ["matplotlib", "my-paper[all]"]
all = ["my_paper[plots]; os_name == 'posix'", "pandas"]
[dependency-groups]
test = ["pytest"]
dev = [{ include-group = "Test" }, "ruff"]
[tool.uv]
constraint-dependencies = ["numpy<2"]
override-dependencies = ["six<2"]
"""


def test_extras_and_groups_are_added_only_when_asked(read):
    inputs = read(PROJECT, "pyproject.toml")
    assert (names(inputs.request.requirements), names(inputs.request.constraints)) == (
        ["torch>=2"],
        ["numpy<2", "six<2"],
    )
    assert inputs.python == PythonVersion(3, 10)
    reqs = read(PROJECT, "pyproject.toml", extras=["all"], groups=["dev"]).request.requirements
    assert names(reqs) == ["torch>=2", "matplotlib", "pandas", "pytest", "ruff"]
    assert reqs[1].marker == 'os_name == "posix"'


def test_dependencies_that_setuptools_reads_from_a_file(write, read):
    write("base.in", "torch  # GPU\n")
    project = 'project.dynamic = ["dependencies"]\ntool.setuptools.dynamic.dependencies.file = "base.in"'
    assert names(read(project, "pyproject.toml").request.requirements) == ["torch"]


def test_uv_sources(write, read):
    write("ops/setup.py")
    write("libs/core/pyproject.toml", '[project]\nname = "core"')
    inputs = read(
        """
        [project]
        name = "a"
        dependencies = ["torch", "tool>1", "ops", "core"]
        optional-dependencies = { cpu = [], gpu = [] }
        [tool.uv]
        workspace.members = ["libs/*"]
        index = [
          { name = "cpu", url = "https://download.pytorch.org/whl/cpu", explicit = true },
          { name = "gpu", url = "https://download.pytorch.org/whl/cu124", explicit = true },
          { url = "https://example.org/simple" },
        ]
        [tool.uv.sources]
        torch = [{ index = "cpu", extra = "cpu" }, { index = "gpu", extra = "gpu" }]
        tool = { git = "https://example.org/tool", tag = "v1", subdirectory = "py" }
        ops = { path = "ops", editable = true }
        core = { workspace = true }
        """,
        "pyproject.toml",
        extras=["gpu"],
    )
    assert [req.location for req in inputs.request.requirements] == [
        None,
        Location("git", "https://example.org/tool", "v1", "py"),
        Location("directory", str(Path("ops").absolute()), editable=True),
        Location("directory", str(Path("libs/core").absolute()), editable=True),
    ]
    assert (inputs.request.file_variant, inputs.settings.extra_index_urls) == (
        "cu124",
        ("https://example.org/simple",),
    )


@pytest.mark.parametrize(
    "marker",
    [
        "os_name == 'nt'",
        "os_name == 'nt' or python_version < '3.11' and 'and' in platform_machine",
        "(os_name != 'nt' or python_version > '3.10') and 'and' not in platform_machine or os_name == 'nt'",
    ],
)
def test_exactly_one_source_applies_anywhere(read, marker):
    source = f'a = {{ url = "https://example.org/a.zip", marker = "{marker}" }}'
    reqs = read(
        f'[project]\ndependencies = ["a"]\n[tool.uv.sources]\n{source}', "pyproject.toml"
    ).request.requirements
    for values in itertools.product(["nt", "posix", "java"], ["3.10", "3.11"], ["and", "x"]):
        environment = dict(zip(["os_name", "python_version", "platform_machine"], values, strict=True))
        assert sum(Marker(req.marker).evaluate(environment) for req in reqs) == 1


def test_poetry(read):
    inputs = read(
        """
        [tool.poetry.dependencies]
        python = "^3.9"
        torch = { version = "2.0.1+cu118", source = "gpu" }
        numpy = [
          { version = "~1.24", python = "<3.12" },
          { version = "^2", python = ">=3.12", platform = "linux" },
        ]
        tool = { git = "https://example.org/tool", rev = "abc", extras = ["x"] }
        plots = { version = "*", optional = true }
        unused = { version = "*", optional = true }
        [tool.poetry.extras]
        plot = ["plots"]
        [tool.poetry.group.test.dependencies]
        pytest = "^6 || ^7"
        [[tool.poetry.source]]
        name = "gpu"
        url = "https://download.pytorch.org/whl/cu118"
        priority = "explicit"
        """,
        "pyproject.toml",
        extras=["plot"],
        groups=["test"],
    )
    reqs = inputs.request.requirements
    assert names(reqs) == [
        "torch==2.0.1+cu118",
        "numpy<1.25,>=1.24",
        "numpy<3,>=2",
        "tool[x]",
        "plots",
        "pytest<8,>=7",
    ]
    assert reqs[2].marker == 'python_version >= "3.12" and sys_platform == "linux"'
    assert (inputs.request.file_variant, inputs.requires_python) == ("cu118", "<4,>=3.9")
    assert "pytest" in inputs.request.notes[-1].message


@pytest.mark.parametrize(
    ("constraint", "specifier"),
    [
        ("^0.2.3", "<0.3,>=0.2.3"),
        ("^0.0.3", "<0.0.4,>=0.0.3"),
        ("^0.0", "<0.1,>=0.0"),
        ("~1", "<2,>=1"),
        ("~=1.2", "~=1.2"),
        ("1.2.*", "==1.2.*"),
        (">= 1.2 <2, != 1.5", "!=1.5,<2,>=1.2"),
        ("^2.0.1+cu118", "<3,>=2.0.1"),
        (">=2.0.1+cu118", ">=2.0.1"),
        (">=3.5.*", ">=3.5"),
        ("~=2", "<3,>=2"),
        ("1.*.*", "==1.*"),
        ("x", ""),
    ],
)
def test_poetry_ranges(constraint, specifier):
    assert poetry_specifier(constraint) == specifier


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (PROJECT, {"extras": ["nope"]}, "no extra `nope`"),
        (PROJECT, {"groups": ["nope"]}, "no group `nope`"),
        ('[dependency-groups]\na = [{include-group = "a"}]', {"groups": ["a"]}, "includes itself"),
        ("[dependency-groups]\na = [1]", {"groups": ["a"]}, "must be a list of strings"),
        ('[project]\ndynamic = ["dependencies"]', {}, "does not list its dependencies"),
        ("[tool.black]", {}, "does not list its dependencies"),
        ("[project]\ndependencies = {torch = 2}", {}, "`dependencies` must be a list of strings"),
        ("project = 1", {}, "`project` must be a table"),
        ("[project", {}, "not valid TOML"),
        ('tool.poetry.dependencies.a.source = "own"', {}, "which is not defined"),
        (
            'project.dependencies = ["a"]\n[tool.uv]\nworkspace.members = "x**"\nsources.a.workspace = true',
            {},
            "not a member",
        ),
        ('lock-version = "2.0"\ncreated-by = "x"\npackages = []', {}, "not supported"),
        ('lock-version = "1.0"', {}, "not a valid pylock.toml"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, "pyproject.toml", **options)


def test_another_tools_pylock(read):
    wheel = "https://download.pytorch.org/whl/cu124/torch-2.5.1-cp311-cp311-linux_aarch64.whl"
    text = f"""
        lock-version = "1.0"
        created-by = "other"
        extras = ["plot"]
        [[packages]]
        name = "torch"
        wheels = [{{ url = "{wheel}", hashes = {{ sha256 = "00" }} }}]
        [[packages]]
        name = "tool"
        marker = "'plot' in extras"
        vcs = {{ type = "git", url = "https://example.org/tool", commit-id = "abc" }}
        """
    for extras in ([], ["plot"]):
        request = read(text, "pylock.toml", extras=extras).request
        torch, tool = request.requirements
        assert (str(torch), request.file_variant) == ("torch==2.5.1", "cu124")
        assert (tool.location.ref, Marker(tool.marker).evaluate()) == ("abc", bool(extras))


def applying(inputs, platform="linux", python="3.11.5", **more):
    environment = {"sys_platform": platform, "python_full_version": python, **more}
    environment["python_version"] = python.rpartition(".")[0]
    return [w for w in inputs.request.requirements if not w.marker or Marker(w.marker).evaluate(environment)]


@pytest.mark.parametrize(
    ("entry", "where", "wanted"),
    [
        ('"^2 || ^1"', {}, ["a<3,>=2"]),
        ('">=3 || <2"', {}, ["a>=3"]),
        ('{ platform = "!=win32" }', {}, ["a"]),
        ('{ platform = "!=win32" }', {"platform": "win32"}, []),
        ('{ platform = "darwin || linux" }', {}, ["a"]),
        ('{ python = ">3.11" }', {}, ["a"]),
        ('{ python = "<=3.11" }', {}, []),
        ('{ python = "3.11" }', {}, ["a"]),
    ],
)
def test_poetry_entries(read, entry, where, wanted):
    assert (
        names(applying(read(f"[tool.poetry.dependencies]\na = {entry}", "pyproject.toml"), **where)) == wanted
    )


def test_poetrys_extras_choose_among_entries_and_groups_include_each_other(read):
    text = """
        [tool.poetry]
        extras = { gpu = ["undeclared"] }
        group.lint.dependencies.ruff = "*"
        group.dev.include-groups = ["lint"]
        source = [
          { name = "old", url = "https://download.pytorch.org/whl/cu118", priority = "explicit" },
          { name = "new", url = "https://download.pytorch.org/whl/cu126", priority = "explicit" },
        ]
        [tool.poetry.dependencies]
        torch = [
          { version = "2.6.0", markers = "extra != 'gpu'", source = "old" },
          { version = "2.7.1", markers = "extra == 'GPU'", source = "new" },
        ]
        """
    plain, chosen = read(text, "pyproject.toml"), read(text, "pyproject.toml", extras=["gpu"], groups=["dev"])
    assert (names(applying(plain)), plain.request.file_variant) == (["torch==2.6.0"], "cu118")
    assert (names(applying(chosen)), chosen.request.file_variant) == (["torch==2.7.1", "ruff"], "cu126")


def test_poetry_2_gives_each_platform_its_own_place(read):
    text = """
        [project]
        optional-dependencies.x = ["a>1"]
        [tool.poetry.dependencies]
        a = [
          { url = "https://example.org/mac.zip", platform = "darwin" },
          { url = "https://example.org/linux.zip", platform = "linux" },
        ]
        """
    inputs = read(text, "pyproject.toml", extras=["x"])
    assert [req.location.url for req in applying(inputs)] == ["https://example.org/linux.zip"]
    assert [(str(req), req.location) for req in applying(inputs, "win32")] == [("a>1", None)]


UV_INDEX = '[project]\ndependencies = ["private"]\n[[tool.uv.index]]\nname = "own"\nurl = "URL"\n'
POETRY_SOURCE = '[[tool.poetry.source]]\nname = "own"\nurl = "URL"\n'


@pytest.mark.parametrize(
    ("text", "version"),
    [
        (UV_INDEX, "1.0"),
        (UV_INDEX + 'explicit = true\n[tool.uv.sources]\nprivate.index = "own"', "1.0"),
        (UV_INDEX + '[tool.uv]\nindex-strategy = "unsafe-best-match"', "99.0"),
        (POETRY_SOURCE + '[tool.poetry.dependencies]\nprivate = "*"', "1.0"),
        (POETRY_SOURCE + 'priority = "explicit"\n[tool.poetry.dependencies]\nprivate.source = "own"', "1.0"),
    ],
    ids=["uv", "uv-explicit", "uv-best-match", "poetry", "poetry-explicit"],
)
def test_a_namesake_on_pypi_does_not_beat_the_projects_index(gpuenv, write, server, indexes, text, version):
    server.publish(*make_wheel("private", "1.0"))
    indexes.add(*make_wheel("private", "99.0"))
    path = write("project/pyproject.toml", text.replace("URL", server.index_url))
    assert gpuenv("resolve", "-r", path, "--gpu", "none", "--json").json["packages"][0]["version"] == version


def test_a_cpu_index_for_other_platforms_does_not_hide_the_gpu_variant(read):
    text = """
        project.dependencies = ["torch"]
        [tool.uv]
        sources.torch = [{ index = "a", marker = "os_name == 'nt'" }, { index = "b" }]
        index = [
          { name = "a", url = "https://download.pytorch.org/whl/cpu", explicit = true },
          { name = "b", url = "https://download.pytorch.org/whl/cu124", explicit = true },
        ]
        """
    assert read(text, "pyproject.toml").request.file_variant == "cu124"


@pytest.mark.parametrize(
    ("text", "python", "allowed"),
    [
        (">=3.10,<3.11", (3, 10), True),
        ("==3.10.12", (3, 10), True),
        (">=3.10", None, True),
        ("^3.9", None, False),
    ],
)
def test_a_range_that_leaves_one_python_chooses_it(read, text, python, allowed):
    inputs = read(f'[project]\nrequires-python = "{text}"', "pyproject.toml")
    assert (inputs.python and inputs.python[:2], inputs.requires_python) == (
        python,
        text if allowed else None,
    )
    assert bool(inputs.request.notes) != allowed


def test_extras_that_double_at_each_level_are_refused(read):
    levels = (
        f"e{n} = ['a[e{n + 1}]; os_name != \"{n}\"', 'a[e{n + 1}]; os_name > \"{n}\"']" for n in range(20)
    )
    text = "\n".join(["[project]", "name = 'a'", "[project.optional-dependencies]", *levels, "e20 = []"])
    with pytest.raises(InputError, match="limit of 1000 times"):
        read(text, "pyproject.toml", extras=["e0"])


@pytest.mark.parametrize(("host", "code"), [("example.org", 3), ("download.pytorch.org/whl/cu126", 0)])
def test_the_hashes_of_another_tools_pylock_are_kept_to(gpuenv, write, indexes, host, code):
    wheel = f'{{ url = "https://{host}/tqdm-4.67.1-py3-none-any.whl", hashes.sha256 = "{"0" * 64}" }}'
    text = f'lock-version = "1.0"\ncreated-by = "x"\n[[packages]]\nname = "tqdm"\nwheels = [{wheel}]'
    options = ("-r", write("pylock.toml", text), "--gpu", "none")
    assert gpuenv("install", *options, "--venv", "venv").code == code
    assert ("no file of tqdm==4.67.1 has the hash" in gpuenv("lock", *options).err) == bool(code)


def test_a_source_may_name_a_flat_index(read, write):
    folder = write("wheels/.keep").parent.absolute()
    text = UV_INDEX.replace("URL", "wheels") + 'format = "flat"\nexplicit = true\n'
    settings = read(text + '[tool.uv.sources]\nprivate.index = "own"', "pyproject.toml").settings
    assert (settings.find_links, settings.extra_index_urls) == ((), ())
    assert settings.package_indexes == (("private", folder.as_uri(), None),)
