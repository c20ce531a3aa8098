import hashlib
import json
import platform

import pytest

from gpuenv.base.errors import InputError, NetworkError, NoSolutionError, ToolError
from gpuenv.base.files import parse_toml
from gpuenv.base.reporting import SILENT
from gpuenv.builder.spec import job_count
from gpuenv.builder.toolchain import planning, providers
from gpuenv.builder.toolchain.compilers import find_gcc
from gpuenv.builder.toolchain.feasibility import can_compile, choose_architectures, cuda_choices
from gpuenv.compat import Capability, CudaVersion
from gpuenv.data import toolchains
from gpuenv.data.recipes import Recipe, load_recipe, shipped_recipes
from gpuenv.data.tables import DATA_DIR, toolkits
from gpuenv.model.target import Platform
from gpuenv.operations.options import TargetOptions
from gpuenv.settings.model import IndexSettings
from tests.support.builds import fake_toolkit_files, tar_of, write_tree

V = CudaVersion.parse


def gpus(text):
    return [Capability.parse(word) for word in text.split()]


def choose(cuda, gpu, client, recipe=None, torch="2.7.1"):
    target = TargetOptions(gpu=[gpu], python_version="3.11").target(SILENT)
    return planning.choose("demo", V(cuda), torch, target, recipe or Recipe(), client.settings)


@pytest.mark.parametrize(
    ("cuda", "fleet", "expected", "jit"),
    [
        ("12.6", "8.0 6.1 8.0", "6.1;8.0+PTX", ""),
        ("11.7", "8.9", "8.6+PTX", ""),
        ("11.7", "8.0 9.0", "8.0;8.6+PTX", "9.0"),
        ("12.8", "12.1", "12.0+PTX", ""),
    ],
)
def test_architectures(cuda, fleet, expected, jit):
    chosen = choose_architectures(gpus(fleet), toolkits().get(V(cuda)).capabilities)
    assert (chosen.torch_list(), list(chosen.jit_only)) == (expected, gpus(jit))


def test_torch_is_told_only_architectures_that_it_has_heard_of():
    chosen = choose_architectures(gpus("8.9"), toolkits().get(V("11.8")).capabilities)
    assert (chosen.torch_list(gpus("8.0 8.6")), chosen.numbers) == ("8.6+PTX", ["89"])


@pytest.mark.parametrize(
    ("cuda", "gpu", "archives", "expected"),
    [
        ("13.0", "9.0", "none", True),
        ("13.9", "9.0", "none", True),
        ("13.0", "6.1", "none", False),
        ("12.6", "6.1", "none", True),
        ("11.3", "8.6", "none", False),
        ("11.3", "8.6", "http://127.0.0.1:1", True),
        ("10.2", "7.0", "http://127.0.0.1:1", False),
    ],
)
def test_what_can_be_compiled_on_a_bare_machine(bare_machine, monkeypatch, cuda, gpu, archives, expected):
    monkeypatch.delenv("GPUENV_CONDA_CHANNEL")
    monkeypatch.setenv("GPUENV_CUDA_ARCHIVES", archives)
    assert can_compile(V(cuda), gpus(gpu), Platform.LINUX_X86_64) is expected
    assert not can_compile(V(cuda), gpus(gpu), Platform.WINDOWS_X86_64)


def test_nvidias_host_is_not_asked_offline_or_without_companion_indexes(monkeypatch):
    monkeypatch.delenv("GPUENV_CUDA_ARCHIVES")
    assert toolchains.archives_url(IndexSettings()) == toolchains.CUDA_ARCHIVES
    for settings in (None, IndexSettings(companion_indexes=False), IndexSettings(offline=True)):
        assert toolchains.archives_url(settings) is None
    assert toolchains.archives_url(IndexSettings(mirrors={"cuda-archives": "http://m/"})) == "http://m"


def test_torchs_own_version_is_preferred_then_its_major_then_a_download(bare_machine, tmp_path, monkeypatch):
    homes = [
        write_tree(tmp_path / version, fake_toolkit_files(version)) for version in ("13.0", "12.4", "12.6")
    ]
    monkeypatch.setenv("PATH", ":".join(str(home / "bin") for home in homes))
    monkeypatch.delenv("GPUENV_CONDA_CHANNEL")

    def ranked(cuda, gpu, **options):
        choices = cuda_choices(V(cuda), gpus(gpu), IndexSettings(), **options)
        return [f"{choice.cuda.version} {getattr(choice.cuda, 'provider', 'here')}" for choice in choices]

    assert ranked("12.6", "8.0") == ["12.6 here", "12.4 here", "12.6 conda-forge"]
    assert ranked("12.8", "12.0")[0] == "12.8 conda-forge"
    assert ranked("12.1", "8.0", same_minor=True) == ["12.1 conda-forge"]


def test_a_compiler_that_nvcc_refuses_is_passed_over(bare_machine, tmp_path, monkeypatch, client):
    monkeypatch.setenv("CUDA_HOME", str(write_tree(tmp_path / "cuda", fake_toolkit_files("11.8"))))
    scripts = {
        f"{name}-{n}": f"#!/bin/sh\necho gcc version {n}.1.0" for name in ("g++", "gcc") for n in (8, 13)
    }
    monkeypatch.setenv("PATH", str(write_tree(tmp_path / "bin", scripts)))
    assert [choice.gcc.major for choice in choose("11.7", "A100", client, torch="1.13.1")] == [8]
    with pytest.raises(NoSolutionError, match=r"g\+\+ 9 to 11"):
        choose("11.8", "A100", client)
    monkeypatch.delenv("GPUENV_CONDA_CHANNEL")
    assert [choice.gcc for choice in choose("11.8", "A100", client)] == [11]


def test_a_toolkit_that_cannot_compile_is_found_out_before_the_build(
    bare_machine, tmp_path, monkeypatch, client
):
    broken = "#!/bin/sh\necho 'nvcc fatal : no cicc; release 12.9, V12.9.1'; exit 1"
    home = write_tree(tmp_path / "cuda", fake_toolkit_files("12.9") | {"bin/nvcc": broken})
    monkeypatch.setenv("CUDA_HOME", str(home))
    with pytest.raises(ToolError, match="no cicc"):
        planning.prepare(choose("12.6", "A100", client), client)


def test_flash_attention_gets_only_the_architectures_that_it_knows(
    bare_machine, fake_toolkit, monkeypatch, client
):
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit))
    recipe = load_recipe("flash_attn", V("12.6"), "2.7.1")
    assert choose("12.6", "RTX 4090", client, recipe)[0].architectures.numbers == ["80"]
    with pytest.raises(NoSolutionError, match=r"cannot be compiled for 7\.0"):
        choose("12.6", "V100", client, recipe)


@pytest.fixture
def archives(bare_machine, server, monkeypatch):
    """A copy of the layout of NVIDIA's redistributable archives."""
    files = fake_toolkit_files("11.4")
    parts = {"cuda_nvcc": {"bin/nvcc": files.pop("bin/nvcc")}, "cuda_cudart": files}
    parts["cuda_cccl"] = {"include/thrust/version.h": ""}
    system = "linux-sbsa" if platform.machine() == "aarch64" else "linux-x86_64"
    manifest = {"release_date": "2022-02-01"}
    for name, content in parts.items():
        stem = f"{name}-{system}-11.4.152-archive"
        path, data = f"{name}/{system}/{stem}.tar.xz", tar_of(content, stem)
        server.add(f"/redist/{path}", data)
        manifest[name] = {
            "version": "11.4.152",
            system: {"relative_path": path, "sha256": hashlib.sha256(data).hexdigest()},
        }
    server.add("/redist/redistrib_11.4.4.json", json.dumps(manifest))
    monkeypatch.setenv("GPUENV_CUDA_ARCHIVES", f"{server.url}/redist/")
    return manifest["cuda_cudart"][system]["relative_path"]


def test_cuda_11_comes_from_nvidias_archives_once(archives, server, client):
    (choice,) = cuda_choices(V("11.3"), gpus("8.6"), client.settings)
    cuda = providers.provide_cuda(choice.cuda, client)
    assert (cuda.version, (cuda.include_dir / "cuda_runtime.h").is_file()) == (V("11.4"), True)
    asked = len(server.paths())
    assert providers.provide_cuda(choice.cuda, client) == cuda
    assert len(server.paths()) == asked


@pytest.mark.parametrize(
    ("spoiled", "message"), [("archive", "hash|sha256"), ("manifest", "is not a manifest")]
)
def test_a_wrong_archive_or_manifest_leaves_no_toolchain(
    archives, server, client, monkeypatch, spoiled, message
):
    server.add(f"/redist/{archives if spoiled == 'archive' else 'redistrib_11.4.4.json'}", "[1]")
    (choice,) = cuda_choices(V("11.3"), gpus("8.6"), client.settings)
    with pytest.raises(NetworkError, match=message):
        providers.provide_cuda(choice.cuda, client)
    monkeypatch.setenv("GPUENV_CUDA_ARCHIVES", "none")
    assert cuda_choices(V("11.3"), gpus("8.6"), client.settings) == []


def test_a_conda_mirror_without_packages_gives_one_error(bare_machine, server, client, monkeypatch):
    monkeypatch.setenv("GPUENV_CONDA_CHANNEL", server.url.replace("//", "//user:secret@") + "/conda-forge")
    monkeypatch.setattr(providers, "_provide_rattler", lambda client: bare_machine)  # it is installed here
    with pytest.raises(NetworkError, match="cannot fetch gxx") as failure:
        providers.provide_gcc(11, client)
    assert "secret" not in str(failure.value)
    assert "ModuleNotFoundError" not in str(failure.value.details)


def test_an_index_without_the_conda_installer_is_named(bare_machine, server, client, monkeypatch):
    monkeypatch.setenv("GPUENV_CONDA_CHANNEL", f"{server.url}/conda-forge")
    with pytest.raises(NetworkError, match="cannot fetch py-rattler"):
        providers.provide_gcc(11, client)


GIB = 2**30


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"proc/meminfo": f"MemAvailable: {9 * 2**20} kB"}, 4),
        ({"proc/meminfo": "MemAvailable: 1 kB"}, 1),
        (
            {"sys/fs/cgroup/slurm/cpu.max": "250000 100000", "sys/fs/cgroup/slurm/job/cpu.max": "max 100000"},
            3,
        ),
        (
            {
                "sys/fs/cgroup/slurm/memory.max": str(12 * GIB),
                "sys/fs/cgroup/slurm/memory.stat": f"anon {2 * GIB}",
            },
            5,
        ),
        ({"sys/fs/cgroup/memory/docker/memory.limit_in_bytes": str(4 * GIB)}, 2),
        (
            {
                f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{n}_us": v
                for n, v in (("quota", "600"), ("period", "100"))
            },
            6,
        ),
    ],
)
def test_jobs_follow_cores_memory_and_cgroups(tmp_path, monkeypatch, files, expected):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    write_tree(
        tmp_path, {"proc/self/cgroup": "0::/slurm/job\n4:memory:/docker\n3:cpu,cpuacct:/docker\n", **files}
    )
    assert job_count(2, tmp_path) == expected


def test_max_jobs_overrules(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "77")
    assert job_count(2) == 77
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(InputError, match="MAX_JOBS"):
        job_count(2)


@pytest.mark.parametrize("name", sorted(shipped_recipes()))
def test_each_shipped_recipe_is_valid_and_has_a_source(name):
    assert shipped_recipes()[name]["source"]
    for cuda in (None, V("13.0")):
        assert load_recipe(name, cuda, "2.7.1") != Recipe()


def test_every_companion_with_a_repository_has_a_recipe():
    rows = parse_toml((DATA_DIR / "companions.toml").read_text(), "companions.toml")
    compiled = {name for name, row in rows.items() if "git" in row or row.get("sdist")}
    assert compiled - shipped_recipes().keys() == set()


def test_a_recipe_follows_torchs_cuda():
    assert load_recipe("MinkowskiEngine", V("11.7"), "1.13.1").arguments == [
        "--blas=openblas",
        "--force_cuda",
    ]
    assert load_recipe("MinkowskiEngine", None, "1.13.1").arguments == ["--blas=openblas", "--cpu_only"]
    assert load_recipe("pytorch3d", V("12.6"), "2.7.1").nvcc_flags == []
    assert len(load_recipe("pytorch3d", V("13.0"), "2.14.1+cu130").nvcc_flags) == 2


def test_a_labs_table_overrides_the_shipped_one(tmp_path):
    write_tree(
        tmp_path,
        {"gpuenv.toml": '[companions.Flash_Attn.build]\nvariables = { NVCC_THREADS = "4" }\nrequires = []'},
    )
    recipe = load_recipe("flash-attn", V("12.6"), "2.7.1")
    assert (recipe.variables["NVCC_THREADS"], recipe.requires) == ("4", [])
    assert "FLASH_ATTN_CUDA_ARCHS" in recipe.variables


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("argumnts = []", "no setting `argumnts`"),
        ('arguments = "--fast"', "must be a list of strings"),
        ('variables = { "A;B" = "1" }', "table of variable names"),
        ("memory_per_job = 0", "positive number"),
        ('libraries = ["boost"]', "not `boost`"),
        ('architectures = ["ampere"]', "not a compute capability"),
        ('when = [{ cuda = "twelve" }]', "no version range"),
        ("when = 1", "list of tables"),
    ],
)
def test_a_mistake_in_a_labs_recipe_is_named(tmp_path, line, message):
    write_tree(tmp_path, {"gpuenv.toml": f"[companions.mine.build]\n{line}"})
    with pytest.raises(InputError, match=message):
        load_recipe("mine", V("12.6"), "2.7.1")


def test_a_compiler_that_cannot_link_is_found_out_before_the_build(bare_machine, client):
    (bare_machine / "ld").unlink()
    write_tree(bare_machine, {"ld": "#!/bin/sh\necho 'ld: cannot find crti.o' >&2; exit 1"})
    with pytest.raises(ToolError, match=r"cannot find crti\.o"):
        planning.prepare([planning.Choice(None, None, next(find_gcc()))], client)
