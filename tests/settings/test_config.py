import os
from pathlib import Path

import pytest

from gpuenv.base.errors import InputError
from gpuenv.settings.config import Config, load_config
from gpuenv.settings.indexes import load_index_settings

pytestmark = pytest.mark.usefixtures("no_user_settings")

# Frozen: files like this one are in use, and must always be read.
VERSION_1 = """\
version = 1
machines = ["fleet.toml"]
index-url = "https://mirror.test/simple"
extra-index-url = ["https://lab.test/simple"]
find-links = ["wheels"]
no-index = false
index-strategy = "first-index"
torch-index = "https://mirror.test/whl"
channel = "test"
companion-indexes = "none"
third-party-indexes = ["astral"]
offline = true
cert = "ca.pem"
client-cert = "me.pem"
proxy = "http://proxy.test:3128"
trusted-host = ["lab.test"]
timeout = 2.5
retries = 1

[mirrors]
pyg = "https://mirror.test/pyg/"

[companions.my-ops]
module = "my_ops"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_read_from_a_folder_below(tmp_path, monkeypatch, encoding):
    for name in ("GPUENV_TORCH_INDEX", "GPUENV_COMPANION_INDEXES", "UV_HTTP_RETRIES"):
        monkeypatch.delenv(name)
    Path("gpuenv.toml").write_text(VERSION_1, encoding, newline="\r\n")
    Path("a/b").mkdir(parents=True)
    Path("a/pyproject.toml").write_text("not even TOML")
    monkeypatch.chdir("a/b")
    config = load_config()
    assert (config.path, config.machines) == (tmp_path / "gpuenv.toml", (tmp_path / "fleet.toml",))
    assert config.companions == {"my-ops": {"module": "my_ops"}}
    expected = {
        "index_url": "https://mirror.test/simple",
        "extra_index_urls": ("https://lab.test/simple",),
        "find_links": ((tmp_path / "wheels").as_uri(),),
        "first_index": True,
        "torch_index": "https://mirror.test/whl",
        "channel": "test",
        "companion_indexes": False,
        "third_party_indexes": ("astral",),
        "mirrors": {"pyg": "https://mirror.test/pyg"},
        "offline": True,
        "cert": str(tmp_path / "ca.pem"),
        "client_cert": str(tmp_path / "me.pem"),
        "proxy": "http://proxy.test:3128",
        "trusted_hosts": ("lab.test",),
        "timeout": 2.5,
        "retries": 1,
    }
    settings = load_index_settings()
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    "start", ['[tool."gpuenv"]\n', "[ tool . gpuenv ]\n", "[tool]\ngpuenv.", "tool.gpuenv."]
)
def test_every_spelling_of_the_table_is_read(start):
    Path("pyproject.toml").write_text(f"{start}retries = 7")
    assert load_config().index == {"retries": 7}


def test_a_project_adds_to_the_users_file_and_the_variable_replaces_both(tmp_path, monkeypatch):
    user = Path(os.environ["XDG_CONFIG_HOME"], "gpuenv", "gpuenv.toml")
    user.parent.mkdir()
    user.write_text("machines = 'mine.toml'\nretries = 7\nmirrors = { a = 'https://a.test' }")
    Path("pyproject.toml").write_text(
        "[tool.gpuenv]\nmachines = []\n[tool.gpuenv.mirrors]\nb = 'https://b.test'"
    )
    config = load_config()
    assert (config.machines, config.index, list(config.mirrors)) == ((), {"retries": 7}, ["a", "b"])
    monkeypatch.setenv("GPUENV_CONFIG", str(user))
    assert (load_config().machines, list(load_config().mirrors)) == ((user.parent / "mine.toml",), ["a"])
    monkeypatch.setenv("GPUENV_CONFIG", "none")
    assert load_config() == Config()
    monkeypatch.setenv("GPUENV_CONFIG", "absent.toml")
    with pytest.raises(InputError, match="cannot read"):
        load_config()


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("version = 2\nfuture = 1", "has version 2", "upgrade gpuenv"),
        ("machine = []", "unknown setting `machine`", "did you mean `machines`"),
        ("machines = [1]", "must be a list of texts", "correct"),
        ("retries = true", "must be a whole number", "correct"),
        ("companions = { a = 1 }", "must be a table of tables", "correct"),
        ("timeout = -1", "not a valid value for `timeout`", "positive"),
        ('cert = "a\\u0000"', "not a path", "control character"),
        ("index-url = ", "not valid TOML", "correct"),
    ],
)
def test_mistakes(text, message, hint):
    Path("gpuenv.toml").write_text(text)
    with pytest.raises(InputError, match=message) as caught:
        load_index_settings()
    assert hint in caught.value.hints[0]


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a file away")
def test_a_strangers_file_in_a_public_folder_is_ignored(tmp_path):
    Path("gpuenv.toml").write_text("retries = 9")
    os.chown("gpuenv.toml", 12345, 12345)
    assert load_config().index == {"retries": 9}
    tmp_path.chmod(0o1777)
    assert load_config().index == {}
