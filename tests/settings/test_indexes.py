import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuenv.base.errors import InputError
from gpuenv.base.urls import as_url, local_path
from gpuenv.operations.options import SourceOptions
from gpuenv.settings import installers
from gpuenv.settings.indexes import is_torch_index, load_index_settings
from gpuenv.settings.installers import pip_config_files
from gpuenv.settings.model import TORCH_INDEX, IndexSettings
from gpuenv.settings.tools import run_uv, uv_executable

pytestmark = pytest.mark.usefixtures("no_user_settings")


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path.absolute()


@pytest.fixture
def pip_conf(monkeypatch, tmp_path):
    """Writes the file that PIP_CONFIG_FILE names. The machine's own files are left out."""
    real = installers.pip_config_files
    ours = str(tmp_path.parent)
    monkeypatch.setattr(installers, "pip_config_files", lambda: [p for p in real() if ours in str(p)])
    return lambda text: monkeypatch.setenv("PIP_CONFIG_FILE", str(write("named.conf", text)))


def test_defaults(monkeypatch):
    monkeypatch.delenv("GPUENV_TORCH_INDEX")
    monkeypatch.delenv("GPUENV_COMPANION_INDEXES")
    settings = load_index_settings()
    assert (settings.index_url, settings.torch_index) == (IndexSettings().index_url, TORCH_INDEX)
    assert (settings.companion_indexes, settings.first_index, settings.offline) == (True, False, False)
    assert not load_index_settings(torch_index="None").companion_indexes


def test_each_layer_overrides_those_below_it(monkeypatch, pip_conf):
    layers = {
        "pip-file": lambda url: pip_conf(f"[global]\nindex-url = {url}"),
        "uv-user": lambda url: write(
            Path(os.environ["XDG_CONFIG_HOME"], "uv/uv.toml"), f"index-url = '{url}'"
        ),
        "uv-project": lambda url: write(
            "pyproject.toml", f"[[tool.uv.index]]\nurl = '{url}'\ndefault = true"
        ),
        "config": lambda url: write("gpuenv.toml", f"index-url = '{url}'"),
        "pip-variable": lambda url: monkeypatch.setenv("PIP_INDEX_URL", url),
        "uv-old-variable": lambda url: monkeypatch.setenv("UV_INDEX_URL", url),
        "uv-variable": lambda url: monkeypatch.setenv("UV_DEFAULT_INDEX", f"name={url}"),
    }
    for name, configure in layers.items():
        configure(f"https://{name}.test/simple")
        assert load_index_settings().index_url == f"https://{name}.test/simple"
    assert load_index_settings(index_url="https://option.test").index_url == "https://option.test"


def test_pips_files_from_the_system_to_the_named_one(monkeypatch, pip_conf, tmp_path):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    user = Path(os.environ["XDG_CONFIG_HOME"], "pip/pip.conf")
    for seconds, path in enumerate(
        ["system/pip/pip.conf", Path.home() / ".pip/pip.conf", user, "venv/pip.conf"]
    ):
        write(path, f"[global]\ntimeout = {seconds + 1}")
        assert load_index_settings().timeout == seconds + 1
    write(user, "[global]\nproxy = proxy.test:3128")
    write("system/pip/pip.conf", "[install]\nindex_url = https://install.test")
    assert load_index_settings().proxy == "http://proxy.test:3128"
    pip_conf("[global]\ndefault-timeout = 9\nindex-url = https://global.test")
    settings = load_index_settings()
    assert (settings.timeout, settings.proxy, settings.index_url) == (9, None, "https://install.test")


def test_pips_files_on_other_systems(monkeypatch):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    assert Path.home() / "AppData/Roaming/pip/pip.ini" in pip_config_files("win32")
    assert Path.home() / "Library/Application Support/pip/pip.conf" in pip_config_files("darwin")


def test_pips_lists(pip_conf, tmp_path):
    (tmp_path / "wheels").mkdir()
    pip_conf(
        "\ufeff[global]\r\nextra-index-url =\r\n  https://u:p%40@a.test/simple\r\n  https://b.test file:///absent\r\n"
        "find-links = wheels absent\r\ntrusted-host = a.test b.test:8080\r\n"
    )
    settings = load_index_settings(extra_index_urls=["https://c.test"])
    assert settings.extra_index_urls == ("https://c.test", "https://u:p%40@a.test/simple", "https://b.test")
    assert settings.find_links == ((tmp_path / "wheels").as_uri(),)
    assert (settings.trusted_hosts, settings.first_index) == (("a.test", "b.test:8080"), False)


def test_uvs_indexes(monkeypatch, tmp_path):
    write(
        "uv.toml",
        """
        index = [
          { name = "my-lab", url = "https://lab.test/simple" },
          { name = "only-for-one", url = "https://explicit.test", explicit = true },
          { url = "wheels", format = "flat" },
        ]
        [pip]
        extra-index-url = ["https://second.test"]
        """,
    )
    monkeypatch.setenv("UV_INDEX_MY_LAB_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_MY_LAB_PASSWORD", "p/w")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://pip.test")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir("below")
    settings = load_index_settings()
    assert settings.extra_index_urls == ("https://me:p%2Fw@lab.test/simple", "https://second.test")
    assert (settings.find_links, settings.first_index) == (((tmp_path / "wheels").as_uri(),), True)
    monkeypatch.setenv("UV_INDEX_STRATEGY", "unsafe-best-match")
    assert not load_index_settings().first_index
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    assert load_index_settings().extra_index_urls == ("https://pip.test",)


def test_uvs_lists_are_joined_as_uv_itself_joins_them(monkeypatch, server):
    write(
        "uv.toml",
        f"""
        extra-index-url = ["{server.url}/top"]
        index = [{{ url = "{server.url}/lab" }}, {{ url = "{server.url}/main", default = true }}]
        pip.extra-index-url = ["{server.url}/pip"]
        """,
    )
    monkeypatch.setenv("UV_INDEX", f"{server.url}/variable")
    command = [uv_executable(), "pip", "compile", "-", "--no-cache", "--python", sys.executable]
    subprocess.run(command, input=b"absent", capture_output=True)
    settings = load_index_settings()
    asked = [server.url + path.removesuffix("/absent/") for path in server.paths()]
    assert asked == [*settings.extra_index_urls, settings.index_url]


def test_an_explicit_default_index_keeps_pypi_out():
    write("uv.toml", "index = [{ name = 'lab', url = 'https://lab.test', default = true, explicit = true }]")
    assert load_index_settings().index_url is None
    write("uv.toml", Path("uv.toml").read_text().replace("[", "[{ url = 'https://other.test' }, "))
    assert load_index_settings().index_url == "https://other.test"


def test_a_host_stays_trusted_whatever_other_settings_trust(monkeypatch, pip_conf):
    pip_conf("[global]\nindex-url = https://lab.test\ntrusted-host = lab.test")
    monkeypatch.setenv("UV_INSECURE_HOST", "other.test")
    assert load_index_settings().trusted_hosts == ("other.test", "lab.test")


def test_a_time_out_may_be_as_good_as_endless(monkeypatch):
    monkeypatch.setenv("PIP_DEFAULT_TIMEOUT", "1" + "0" * 30)
    assert load_index_settings().timeout == 10**6


def test_no_index(monkeypatch):
    monkeypatch.delenv("GPUENV_TORCH_INDEX")
    monkeypatch.setenv("PIP_NO_INDEX", "yes")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://extra.test")
    settings = load_index_settings()
    assert (settings.index_url, settings.extra_index_urls, settings.torch_index) == (None, (), None)
    assert load_index_settings(index_url="https://given.test").index_url == "https://given.test"
    assert load_index_settings(torch_index="https://given.test/whl/").torch_index == "https://given.test/whl"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://download.pytorch.org/whl/cu121", True),
        ("https://download.pytorch.org/whl/torch_stable.html", True),
        ("https://me:pw@mirror.test/pytorch-wheels/cu126/", True),
        ("https://nexus.test/repository/pytorch/whl/nightly/cpu/simple", True),
        ("https://configured.test/whl/rocm7.2", True),
        ("https://configured.test/whl/simple", False),
        ("https://flashinfer.ai/whl/cu129/", False),
        ("https://flashinfer.ai/whl/cu124/torch2.6/", False),
        ("https://data.pyg.org/whl/torch-2.8.0+cu128.html", False),
        ("https://data.dgl.ai/wheels/torch-2.4/cu124/", False),
        ("https://download.pytorch.org.other.test/simple", False),
    ],
)
def test_recognising_pytorchs_index(url, expected):
    assert is_torch_index(url, "https://configured.test/whl") is expected


def test_pytorchs_index_never_supplies_ordinary_packages(monkeypatch):
    monkeypatch.setenv("UV_INDEX", f"torch={TORCH_INDEX}/cu121")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{TORCH_INDEX}/cu118 https://lab.test")
    settings = load_index_settings(index_url=f"{TORCH_INDEX}/cu126")
    assert (settings.index_url, settings.extra_index_urls) == (
        IndexSettings().index_url,
        ("https://lab.test",),
    )
    assert (settings.torch_index, settings.first_index) == (None, False)
    [note] = settings.notes
    assert "--variant cu126" in note


def test_a_mirror_in_pips_settings_becomes_the_torch_index(monkeypatch):
    monkeypatch.delenv("GPUENV_TORCH_INDEX")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://mirror.test/pytorch-wheels/cu126")
    settings = load_index_settings()
    assert (settings.torch_index, settings.extra_index_urls) == ("https://mirror.test/pytorch-wheels", ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index_url": "index.test/simple"}, "no such file or folder"),
        ({"index_url": "ftp://a.test"}, "not a usable address"),
        ({"index_url": "https://"}, "not a usable address"),
        ({"index_url": "https://me:s3cret/x@a.test"}, "not a usable address"),
        ({"find_links": ["absent"]}, "--find-links absent"),
        ({"torch_index": "https://a.test/whl/cu126/"}, "root that holds `cu126/`"),
        ({"channel": "beta"}, "not a valid channel"),
        ({"companion_indexes": "some"}, "not a valid companion-indexes"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message) as caught:
        load_index_settings(**options)
    assert "s3cret" not in str(caught.value)


def test_broken_settings_name_their_file(pip_conf):
    pip_conf("index-url = https://me:s3cret@a.test")
    with pytest.raises(InputError, match=r"named\.conf is not a valid") as caught:
        load_index_settings()
    assert "s3cret" not in str(caught.value)
    write("uv.toml", "[[index]]\nname = 'no address'")
    with pytest.raises(InputError, match=r"uv\.toml are not as uv expects"):
        load_index_settings()


@pytest.mark.parametrize("name", ["plain", "a b", "é#%41?", "-dash", "quote'\""])
def test_paths_survive_being_urls(tmp_path, name):
    assert local_path(as_url(name)) == local_path(as_url(as_url(name))) == tmp_path / name


def test_options_are_recorded_without_credentials():
    options = SourceOptions("https://me:pw@a.test", find_links=["x", "y"], torch_index="none", offline=True)
    assert " ".join(options.arguments()) == (
        "--index-url https://a.test --find-links x --find-links y --torch-index none --offline"
    )


def test_the_default_index_is_the_one_that_uv_resolves_with():
    compiled = run_uv(["pip", "compile", "-", "--emit-index-url", "--offline"], None)

    assert f"--index-url {IndexSettings().index_url}\n" in compiled.stdout
