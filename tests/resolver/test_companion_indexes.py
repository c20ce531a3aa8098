"""Companions' own wheel hosts, as folders of pages in their documented layouts on a loopback server."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import pytest

A100 = {"gpus": ["A100"], "driver": "580.95"}
CP312 = "cp312-cp312-linux_x86_64"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch, make):
    """`host("pyg", page, name, version, code=...)` publishes a wheel; every index points at loopback."""
    root = tmp_path / "host"
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=root))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    names = (
        "pyg",
        "pytorch3d",
        "mmcv",
        "flash-attn",
        "natten",
        "astral",
        "miropsota",
        "kaolin",
        "dgl",
        "vllm",
        "mamba-ssm",
        "causal-conv1d",
    )
    Path("gpuenv.toml").write_text("[mirrors]\n" + "".join(f'{name} = "{url}/{name}"\n' for name in names))
    monkeypatch.delenv("GPUENV_COMPANION_INDEXES")

    def add(index, page, name, version, tag=CP312, **options):
        filename, data = make(name, version, tag=tag, **options)
        page = root / index / page
        page.parent.mkdir(parents=True, exist_ok=True)
        folder = page.parent / ("" if page.name == "-" else page.stem)
        folder.mkdir(exist_ok=True)
        (folder / filename).write_bytes(data)
        if page.name != "-":
            with page.open("a") as file:
                file.write(f'<a href="{quote(page.stem)}/{quote(filename)}">{filename}</a>\n')

    add.url = url
    yield add
    server.shutdown()
    server.server_close()


def package(result, name):
    return next(package for package in result.json["packages"] if package["name"] == name)


def test_a_wheel_is_worth_a_torch_up_to_a_year_older(host, publish, resolve):
    publish("torch-scatter", "2.1.2", sdist={})
    host("pyg", "torch-2.13.0+cu130.html", "torch-scatter", "2.1.2+pt213cu130", code="8.0", cudart=13)

    result = resolve("torch-scatter", **A100)

    assert result.versions["torch"] == "2.13.0"
    assert result.versions["torch-scatter"] == "2.1.2+pt213cu130"
    assert package(result, "torch-scatter")["evidence"] == "measured"


def test_but_not_an_older_one(host, publish, resolve):
    publish("torch-scatter", "2.1.2", sdist={})
    host("pyg", "torch-2.8.0+cu128.html", "torch-scatter", "2.1.2+pt28cu128", code="8.0", cudart=12)

    result = resolve("torch-scatter", **A100)

    assert result.versions["torch"] == "2.16.0"
    assert package(result, "torch-scatter")["source"] == "build"


@pytest.mark.parametrize(("gpu", "source"), [("V100", "wheel"), ("Tesla P40", "build")])
def test_a_prebuilt_wheel_is_read_before_it_is_trusted(gpu, source, host, publish, resolve):
    publish("iopath", "1")
    host("pytorch3d", "py312_cu121_pyt241/download.html", "pytorch3d", "0.7.8", code="7.0 8.0", cudart=12)

    result = resolve("pytorch3d==0.7.8", "torch==2.4.1", gpus=[gpu], driver="535")

    assert package(result, "pytorch3d")["source"] == source


def test_the_lock_names_the_one_wheel_that_was_read(host, publish, gpuenv):
    publish("mmcv", "2.2.0", sdist={})
    for variant, cudart in (("cu118", "11.0"), ("cu121", 12)):
        host("mmcv", f"{variant}/torch2.4.0/index.html", "mmcv", "2.2.0", code="8.0", cudart=cudart)
    for name in ("addict", "mmengine", "packaging", "pyyaml", "yapf", "opencv-python"):
        publish(name, "4")

    result = gpuenv(
        "lock", "mmcv", "torch==2.4.1", "--gpu", "A100", "--driver", "535", "--python-version", "3.12"
    )

    assert f"mmcv @ {host.url}/mmcv/cu121/torch2.4.0/index/mmcv-2.2.0-{CP312}.whl" in result.out


def test_a_release_asset_is_found_by_its_name(host, publish, resolve):
    publish("flash-attn", "2.8.3", sdist={})
    publish("einops", "1")
    for abi in ("FALSE", "TRUE"):
        host(
            "flash-attn", "v2.8.3/-", "flash-attn", f"2.8.3+cu12torch2.8cxx11abi{abi}", code="8.0", cudart=12
        )

    assert (
        resolve("flash-attn", "torch==2.8.0", **A100).versions["flash-attn"]
        == "2.8.3+cu12torch2.8cxx11abiTRUE"
    )


def test_a_page_that_mixes_builds_is_sorted_by_local_tag(host, publish, resolve):
    publish("natten", "0.21.0", sdist={})
    publish("packaging", "25")
    for local in ("torch270cu126", "torch270cu128", "torch280cu126"):
        host("natten", "index.html", "natten", f"0.21.0+{local}", code="8.0", cudart=12)

    assert resolve("natten", "torch==2.7.0", **A100).versions["natten"] == "0.21.0+torch270cu126"


def test_releases_that_only_the_index_lists(host, resolve):
    host("pyg", "torch-2.13.0+cu130.html", "pyg-lib", "0.9.0+pt213cu130", code="8.0", cudart=13)

    assert resolve("pyg-lib", **A100).versions["pyg-lib"] == "0.9.0+pt213cu130"


def test_a_patch_release_of_torch_gets_the_wheels_of_its_series(host, resolve):
    host("pyg", "torch-2.14.0+cu130.html", "pyg-lib", "0.9.0+pt214cu130", code="8.0", cudart=13)

    assert resolve("pyg-lib", "torch==2.14.1", **A100).versions["pyg-lib"] == "0.9.0+pt214cu130"


@pytest.mark.parametrize(
    ("name", "tag", "version", "torch"),
    [
        ("flash-attn", "v2.6.3", "2.6.3+cu123torch2.4cxx11abiFALSE", "2.4.1"),
        ("mamba-ssm", "v2.2.2", "2.2.2+cu122torch2.4cxx11abiFALSE", "2.4.1"),
        ("causal-conv1d", "v1.6.1.post4", "1.6.1+cu12torch2.8cxx11abiTRUE", "2.8.0"),
    ],
)
def test_an_asset_with_its_builders_cuda_or_another_tag(name, tag, version, torch, host, publish, resolve):
    release = version.partition("+")[0]
    publish(name, release, sdist={})
    for needed in ("einops", "packaging", "ninja"):
        publish(needed, "1")
    host(name, f"{tag}/-", name, version, code="8.0", cudart=12)

    result = resolve(f"{name}=={release}", f"torch=={torch}", **A100)

    assert (result.versions[name], result.versions["torch"]) == (version, torch)


@pytest.mark.parametrize(
    ("version", "torch", "on_pypi", "asset", "cudart", "options"),
    [
        ("0.20.0+cu129", "2.11.0", ["cp38-abi3-manylinux_2_35"], "cp38-abi3-manylinux_2_31", 13, []),
        (
            "0.5.4+cu118",
            "2.4.0",
            ["cp311-cp311-manylinux1", "cp312-cp312-manylinux1", "cp39-cp39-manylinux1"],
            "cp312-cp312-manylinux1",
            12,
            ["--variant=cu118"],
        ),
    ],
)
def test_vllm_for_another_cuda(version, torch, on_pypi, asset, cudart, options, host, publish, resolve):
    release, facts = version.partition("+")[0], {"code": "8.0", "requires": [f"torch=={torch}"]}
    for tag in on_pypi:
        publish("vllm", release, tag=f"{tag}_x86_64", cudart=cudart, **facts)
    host("vllm", f"v{release}/-", "vllm", version, tag=f"{asset}_x86_64", cudart=cudart - 1, **facts)

    result = resolve(f"vllm=={release}", *options, gpus=["A100"], driver="570", glibc="2.35")

    assert result.versions["vllm"] == version


def test_a_release_brings_what_it_imports_without_declaring(host, resolve):
    host("kaolin", "torch-2.8.0_cu128.html", "kaolin", "0.18.0", code="8.0", cudart=12)

    assert resolve("kaolin==0.18.0", "torch==2.8.0", **A100).versions["torchvision"] == "0.23.0"


def test_dgl_for_the_cpu_is_in_no_variants_folder(host, resolve):
    host("dgl", "torch-2.4/repo.html", "dgl", "2.4.0")

    assert resolve("dgl", "torch==2.4.0", gpus=["none"]).versions["dgl"] == "2.4.0"


def test_a_third_party_is_used_only_when_named(host, publish, resolve):
    publish("iopath", "1")
    host(
        "astral", "cu128/pytorch3d/index.html", "pytorch3d", "0.7.9+cu.12.8.torch.2.10", code="8.0", cudart=12
    )
    request = ("pytorch3d", "torch==2.10.0")

    unasked = resolve(*request, **A100)
    asked = resolve(*request, "--third-party-index", "astral", **A100)

    assert package(unasked, "pytorch3d")["source"] == "build"
    assert "--third-party-index astral" in " ".join(unasked.json["notes"])
    assert asked.versions["pytorch3d"] == "0.7.9+cu.12.8.torch.2.10"


def test_an_unreachable_host_is_reported(host, publish, resolve, unused_url):
    publish("torch-scatter", "2.1.2", sdist={})
    Path("gpuenv.toml").write_text(f'[mirrors]\npyg = "{unused_url}"\n')

    result = resolve("torch-scatter", **A100)

    assert package(result, "torch-scatter")["source"] == "build"
    assert any("were not considered" in warning for warning in result.json["warnings"])


def test_a_lab_adds_a_companion(host, resolve):
    with Path("gpuenv.toml").open("a") as config:
        config.write(
            f"""
            [companions.labops]
            min_capability = "7.0"
            index.root = "{host.url}/lab"
            index.pages = ["{{torch}}-{{variant}}.html"]
            index.lists_releases = true
            """
        )
    host("lab", "2.5.1-cu124.html", "labops", "1.0", code="6.0 8.0", cudart=12, requires=["torch"])

    assert resolve("labops", **A100).versions["torch"] == "2.5.1"
    assert (
        "needs capability 7.0" in resolve("labops==1.0", gpus=["P100"], driver="535").json["error"]["message"]
    )


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('min_capabilty = "7.0"', "unknown key `min_capabilty`"),
        ("min_capability = 7.0", "not a string"),
        ('variants = ["12.2"]', "not a CUDA variant"),
        ('tested = "two"', "bad `tested`"),
        ('index = { root = "x", pages = ["{torch.__class__}"] }', "bad `pages`"),
    ],
)
def test_a_labs_mistake_is_named(line, complaint, resolve):
    Path("gpuenv.toml").write_text(f"[companions.labops]\n{line}\n")

    result = resolve("torch", **A100)

    assert result.code == 2
    assert complaint in result.err
