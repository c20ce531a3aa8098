"""Merges the index settings from options, variables, gpuenv's config, and uv's and pip's."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gpuenv.base import masking
from gpuenv.base.errors import InputError
from gpuenv.base.text import listing, redact
from gpuenv.base.urls import absolute_path, as_url, is_local, local_path, split_login
from gpuenv.settings import installers
from gpuenv.settings.config import load_config
from gpuenv.settings.installers import Settings
from gpuenv.settings.model import TORCH_INDEX, IndexSettings, pypi_url

CHANNELS = ("stable", "test", "nightly")
_STRATEGIES = ("first-index", "unsafe-first-match", "unsafe-best-match")
_DEFAULTS = IndexSettings(index_url=None)
_LARGEST_NUMBER = 10**6
_TORCH_HOSTS = re.compile(r"https?://download(-r2)?\.pytorch\.org(/|$)")
_TORCH_MIRROR = re.compile(
    r"(?P<root>.*[/._-](?:py)?torch(?:[._-](?:wheels|whl|org|proxy|remote|mirror))*(?:/whl)?)"
    r"(?:/nightly|/test)?/(?:(?:cu\d+|rocm[\d.]+|cpu|xpu)(?:/simple)?/?|(?:\w+/)?torch_stable\.html)"
)


def is_torch_index(url: str, torch_index: str | None = None) -> bool:
    """Return whether `url` is part of PyTorch's index or a mirror, whose ordinary packages are stale."""
    bare = split_login(url)[0]
    if _TORCH_HOSTS.match(bare) or (not is_local(bare) and _TORCH_MIRROR.fullmatch(bare)):
        return True
    root = split_login(torch_index)[0].rstrip("/") if torch_index else None
    below = r"/(?:nightly|test|cu\d+|rocm[\d.]+|cpu|xpu|torch_stable\.html)(?:/|$)"
    return root is not None and re.match(re.escape(root) + below, bare) is not None


def load_index_settings(
    *,
    index_url: str | None = None,
    extra_index_urls: Sequence[str] = (),
    find_links: Sequence[str] = (),
    no_index: bool = False,
    torch_index: str | None = None,
    channel: str | None = None,
    companion_indexes: str | None = None,
    third_party_indexes: Sequence[str] = (),
    offline: bool = False,
) -> IndexSettings:
    """Merge the command line's options with other settings, as docs/reference/configuration.md says."""
    given = {
        "index-url": index_url and _existing(index_url, "--index-url"),
        "extra-index-url": [_existing(url, "--extra-index-url") for url in extra_index_urls],
        "find-links": [_existing(url, "--find-links") for url in find_links],
        "no-index": no_index,
        "torch-index": torch_index,
        "channel": channel,
        "companion-indexes": companion_indexes,
        "third-party-indexes": list(third_party_indexes),
        "offline": offline,
    }
    options: Settings = {key: value for key, value in given.items() if value}
    config = load_config()
    uv = installers.uv_variable_settings(), installers.uv_file_settings()
    pip = installers.pip_variable_settings(), installers.pip_file_settings()
    for key in uv[0].keys() & {"extra-index-url", "find-links"}:  # uv's variables add to its files' lists
        uv[0][key] += uv[1].get(key, [])
    layers = [options, _gpuenv_variables(), uv[0], pip[0], dict(config.index), uv[1], pip[1]]

    _hide_secrets(layers[1:], config.mirrors.values())

    named_torch_index = _first(layers, "torch-index")
    torch_root = _torch_root(named_torch_index)
    notes = [_set_aside_note(url) for url in _set_aside_torch_indexes(options, torch_root)]
    set_aside = [url for layer in layers[1:] for url in _set_aside_torch_indexes(layer, torch_root)]
    indexed = _uses_indexes(layers)
    if named_torch_index is None:
        torch_root = _mirror_root(set_aside) if indexed else None
    uv_has_extras = any(layer.get("extra-index-url") for layer in uv)
    if uv_has_extras:  # pip's were written for another rule: put first, they would hide newer versions
        for layer in pip:
            layer.pop("extra-index-url", None)
    strategy = _choice(layers, "index-strategy", _STRATEGIES)
    companions = _choice(layers, "companion-indexes", ("default", "none"))
    return IndexSettings(
        index_url=(_first(layers, "index-url") or pypi_url()) if indexed else None,
        extra_index_urls=_joined(layers, "extra-index-url") if indexed else (),
        find_links=_joined(layers, "find-links"),
        first_index=strategy == "first-index" if strategy else uv_has_extras,
        torch_index=torch_root,
        channel=_choice(layers, "channel", CHANNELS) or _DEFAULTS.channel,
        companion_indexes=companions == "default" if companions else torch_root is not None,
        third_party_indexes=_joined(layers, "third-party-indexes"),
        mirrors=config.mirrors,
        offline=_first(layers, "offline", False),
        cert=_first(layers, "cert") or _cert_variable(),
        client_cert=_first(layers, "client-cert"),
        proxy=_proxy(_first(layers, "proxy")),
        trusted_hosts=tuple(
            dict.fromkeys(host for layer in layers for host in layer.get("trusted-host", ()))
        ),
        keyring=_first(layers, "keyring-provider") in ("subprocess", "import"),
        timeout=_number(layers, "timeout", _DEFAULTS.timeout, lowest=0.01),
        retries=int(_number(layers, "retries", _DEFAULTS.retries, lowest=0)),
        notes=tuple(notes),
    )


def _hide_secrets(layers: list[Settings], mirrors: Iterable[str]) -> None:
    masking.hide_environment()
    urls = list(mirrors)
    for layer in layers:
        urls += [layer.get("index-url", ""), layer.get("torch-index", "")]
        urls += [*layer.get("extra-index-url", ()), *layer.get("find-links", ())]
    for url in urls:
        masking.hide_setting(url)


def _gpuenv_variables() -> Settings:
    names = {"GPUENV_TORCH_INDEX": "torch-index", "GPUENV_COMPANION_INDEXES": "companion-indexes"}
    return {key: value for name, key in names.items() if (value := os.environ.get(name, "").strip())}


def _cert_variable() -> str | None:
    """Return the CA bundle that a variable names. As in pip and uv, a stale SSL_CERT_FILE is ignored."""
    path = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    if not path and os.path.exists(os.environ.get("SSL_CERT_FILE", "")):
        path = os.environ["SSL_CERT_FILE"]
    return absolute_path(path) if path else None


def _existing(location: str, option: str) -> str:
    url = as_url(location)
    if is_local(url) and not os.path.exists(local_path(url)):
        raise InputError(
            f"{option} {location.rpartition('@')[2]}: no such file or folder",
            hints=["give a folder that exists, or a URL that starts with https://"],
        )
    return url


def _torch_root(named: str | None) -> str | None:
    if named is None or named.lower() == "none":
        return None
    url = _existing(named, "--torch-index").rstrip("/")
    if match := re.fullmatch(r"(.*://.*)/(cu\d+|rocm[\d.]+|cpu|xpu)", url):
        raise InputError(
            f"the torch index must be the root that holds `{match[2]}/`, not that folder itself",
            hints=[f"use `--torch-index {redact(match[1])} --variant {match[2]}`"],
        )
    return url


def _set_aside_torch_indexes(layer: Settings, torch_root: str | None) -> list[str]:
    """Take PyTorch's indexes out of the layer, and return them."""
    found = []
    if is_torch_index(layer.get("index-url", ""), torch_root):
        found.append(layer.pop("index-url"))
    for key in ("extra-index-url", "find-links"):
        found += [url for url in layer.get(key, ()) if is_torch_index(url, torch_root)]
        layer[key] = [url for url in layer.get(key, ()) if url not in found]
    return found


def _set_aside_note(url: str) -> str:
    variant = re.search(r"/(cu\d+|rocm[\d.]+|cpu|xpu)(/|$)", url)
    return (
        f"{redact(url)} is PyTorch's index and is not searched for ordinary packages; "
        f"to force a build use `--variant {variant[1] if variant else 'NAME'}`, for a mirror `--torch-index`"
    )


def _mirror_root(urls: list[str]) -> str:
    """Return the root of the first mirror among `urls`, else that of PyTorch's own index."""
    mirrors = (_TORCH_MIRROR.fullmatch(url) for url in urls if not _TORCH_HOSTS.match(split_login(url)[0]))
    return next((match["root"] for match in mirrors if match), TORCH_INDEX)


def _uses_indexes(layers: list[Settings]) -> bool:
    for layer in layers:
        if "no-index" in layer:
            return not layer["no-index"]
        if layer is layers[0] and "index-url" in layer:
            return True
    return True


def _first(layers: list[Settings], key: str, default: Any = None) -> Any:
    return next((layer[key] for layer in layers if key in layer), default)


def _joined(layers: list[Settings], key: str) -> tuple[str, ...]:
    """Return the command line's list, followed by that of the first other layer that has one."""
    configured: list[str] = next((layer[key] for layer in layers[1:] if layer.get(key)), [])
    return tuple(dict.fromkeys([*layers[0].get(key, ()), *configured]))


def _choice(layers: list[Settings], key: str, choices: Sequence[str]) -> str | None:
    value: str | None = _first(layers, key)
    if value is not None and value.lower() not in choices:
        raise InputError(f"`{value}` is not a valid {key}", hints=[f"use {listing(choices, 'or')}"])
    return value and value.lower()


def _number(layers: list[Settings], key: str, default: float, *, lowest: float) -> float:
    value = _first(layers, key, default)
    if not re.fullmatch(r"\d+(\.\d*)?", str(value).strip()) or float(value) < lowest:
        raise InputError(
            f"`{value}` is not a valid value for `{key}`",
            hints=["give a positive number in gpuenv's, uv's or pip's settings"],
        )
    return min(float(value), _LARGEST_NUMBER)


def _proxy(address: str | None) -> str | None:
    return address if not address or "://" in address else f"http://{address}"
