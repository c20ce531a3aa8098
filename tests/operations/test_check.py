import pytest

from tests.support.elf import make_library
from tests.support.wheels import make_wheel

LINUX = ("--platform", "linux-x86_64", "--python-version", "3.10", "--driver", "580.95")
PYTORCH = "https://download.pytorch.org/whl"

pytestmark = pytest.mark.usefixtures("warm_indexes")


def codes(result):
    return {(problem["code"], problem["package"]) for problem in result.json["problems"]}


def test_a_lock_is_checked_against_other_machines(gpuenv, write):
    assert gpuenv("lock", "torch", "--gpu", "GTX 1080 Ti", *LINUX, "-o", "lock.txt").code == 0
    good = gpuenv("check", "lock.txt", "--gpu", "A100", "--driver", "535.183", "--platform", "linux-x86_64")
    assert (good.code, good.out) == (0, "No problems found in torch 2.14.1+cu126: native on A100 (8.0)\n")

    write("lab.csv", "host,gpu,driver\nold,GTX 1080 Ti,580.95\nshiny,RTX 5090,580.95\n")
    write("gpuenv.toml", 'machines = ["lab.csv"]')
    bad = gpuenv("check", "lock.txt", "--json")
    assert (bad.code, codes(bad)) == (1, {("no-kernel", "torch")})
    assert "shiny" in bad.json["problems"][0]["message"]

    other = gpuenv("check", "lock.txt", "--python-version", "3.12", "--json")
    assert codes(other) == {("python-version", None)}
    other = gpuenv("check", "lock.txt", "--gpu", "A100", "--platform", "windows-x86_64", "--json")
    assert codes(other) == {("not-locked", None)}


@pytest.mark.parametrize("torch_index", [[], ["--torch-index", "none"]])
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("torch==1.12.1", "no-kernel"),
        ("torch==1.12.1+cu116", None),
        (f"--extra-index-url {PYTORCH}/cu116\ntorch==1.12.1", None),
        (f"--extra-index-url {PYTORCH}/cu118\ntorch==1.12.1", "no-kernel"),  # not there, so pip takes PyPI's
        (f"--index-url {PYTORCH}/cpu\ntorch==2.5.1", "cpu-build"),
        (f"{PYTORCH}/cu102/torch-1.12.1%2Bcu102-cp310-cp310-linux_x86_64.whl", "no-kernel"),
        ("torchvision==0.13.1", "no-kernel"),
        ("torch<1.13", "no-kernel"),
        ("torch==1.12.1; os_name == 'nt'\ntorch==2.5.1; os_name != 'nt'", None),
        ("torch==2.5.1+cu121\ntorchvision==0.20.1+cu118", "variant-mismatch"),
        ("torch==2.5.1\ntorchvision==0.19.0", "torch-mismatch"),
        ("torch==2.5.1\ntorchvision", None),
        ("torch==2.5.1\ntorchaudio", "torch-mismatch"),  # pip takes 2.11.0, which declares no torch
        ("torch==2.6.0+cu121", "no-wheel"),
        ("torch==2.5.1\ntorch==2.4.0", "conflict"),
        ("torch==2.0.1+cu118\ntorch-scatter==2.1.2+pt20cu118", None),
        ("torch==2.0.1+cu118\ntorch-scatter==2.1.0+pt113cu117", "torch-mismatch"),
        ("torch==2.1.0+cu118\ntorch-scatter==2.1.2+pt21cu121", "variant-mismatch"),
        ("torch==2.1.2\nnumpy", "numpy-abi"),  # pip takes numpy 2
        ("torch==2.1.2\ntorchvision==0.16.2", "numpy-abi"),
        ("torch==2.1.2\ntorchvision==0.16.2\nnumpy<2", None),
        ("torch==2.5.1\nnvidia-cudnn-cu12==8.9.2.26", "conflict"),
        ("torch==2.5.1\ntqdm==99.0", "no-wheel"),
        ("torch==2.5.1\nour-private-tool==1.0", None),
        ("torch==2.5.1\nflash-attn", "unpinned"),
        ("dependencies: [pytorch=1.12, cudatoolkit=10.2]", "no-kernel"),
        ("dependencies: [pytorch=1.12, cudatoolkit=11.6]", None),
    ],
)
def test_a_foreign_file_is_judged_by_what_pip_would_install(gpuenv, content, problem, torch_index):
    result = gpuenv("check", "-", "--gpu", "RTX 3090", *LINUX, *torch_index, "--json", stdin=content)
    assert result.code == (1 if problem else 0)
    assert problem is None or problem in {code for code, _ in codes(result)}


def test_an_unpinned_torch_never_passes_silently(gpuenv, warm_indexes, write):
    warm_indexes.add(*make_wheel("trainer", "1.0", requires=["torch<2.4"]))
    arguments = ("check", write("r.txt", "trainer==1.0\ntqdm"), "--gpu", "A100", *LINUX, "--json")
    result = gpuenv(*arguments)
    assert result.code == 0
    assert "torch is not pinned: checked 2.3.1" in " ".join(result.json["warnings"])
    assert "not checked: tqdm" in " ".join(result.json["warnings"])
    assert codes(gpuenv(*arguments, "--strict")) == {("unpinned", "torch")}


def test_a_package_that_the_data_does_not_list_is_read(gpuenv, warm_indexes):
    library = make_library("7.5", needed=["libcudart.so.12", "libtorch.so"])
    files = {"kern/__init__.py": "", "kern/_C.so": library}
    warm_indexes.add(
        *make_wheel("kern", "1.0", tag="cp310-cp310-linux_x86_64", requires=["torch<2.6"], files=files)
    )

    def check(content, gpu):
        return codes(gpuenv("check", "-", "--gpu", gpu, *LINUX, "--json", stdin=content))

    assert check("torch==2.5.1\nkern==1.0", "T4") == set()
    assert check("torch==2.5.1\nkern==1.0", "A100") == {("no-kernel", "kern")}
    assert check("torch==2.6.0\nkern==1.0", "T4") == {("torch-mismatch", "kern")}


def test_a_companions_page_in_the_file_is_read(gpuenv, write, server):
    files = {"torch_scatter/_C.so": make_library("7.5", needed=["libcudart.so.12"])}
    name, data = make_wheel("torch-scatter", "2.1.2+pt25cu124", tag="cp310-cp310-linux_x86_64", files=files)
    server.add(f"/pyg/{name}", data)
    server.add("/pyg/torch.html", f'<a href="{name}">{name}</a>', Content_Type="text/html")
    write("gpuenv.toml", f'[mirrors]\npyg = "{server.url}/pyg"')
    write("r.txt", f"-f {server.url}/pyg/torch.html\ntorch==2.5.1\ntorch-scatter==2.1.2+pt25cu124")
    arguments = ("check", "r.txt", "--gpu", "A100", *LINUX, "--json")
    assert "torch.html was not read" in gpuenv(*arguments).err
    assert codes(gpuenv(*arguments, "--companion-indexes", "default")) == {("no-kernel", "torch-scatter")}


def test_a_file_without_gpu_packages_says_so(gpuenv, write):
    result = gpuenv("check", write("r.txt", "tqdm==4.67.1"), "--gpu", "A100", *LINUX)
    assert (result.code, "pins no package with GPU code" in result.err) == (0, True)
    assert gpuenv("check", write("r.txt", ""), "--gpu", "A100").code == 2
    assert gpuenv("check", "missing.txt", "--gpu", "A100").code == 2
