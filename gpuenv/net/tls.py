"""Creates the TLS contexts that all connections share."""

import atexit
import os
import re
import ssl
import threading
from contextlib import suppress

import certifi

from gpuenv.base.errors import InputError
from gpuenv.base.tasks import Once
from gpuenv.base.urls import origin
from gpuenv.settings.credentials import authority_files
from gpuenv.settings.model import IndexSettings

# At exit OpenSSL frees its locks, and a thread that is still reading certificates would crash the program.
_LOADING = threading.Lock()
atexit.register(_LOADING.acquire, timeout=10)


class TlsContexts:
    def __init__(self, settings: IndexSettings) -> None:
        self._settings = settings
        self._once = Once()

    def for_url(self, url: str) -> ssl.SSLContext:
        verify = not is_trusted(url, self._settings)
        return self._once(verify, self._load, verify)

    def _load(self, verify: bool) -> ssl.SSLContext:
        with _LOADING:
            return _tls_context(self._settings, verify)


def is_trusted(url: str, settings: IndexSettings) -> bool:
    _, host, port = origin(url)
    names = {name.lower().rpartition("://")[2].rstrip("/") for name in settings.trusted_hosts}
    return bool(names & {"*", host, f"{host}:{port}", f"[{host}]", f"[{host}]:{port}"})


def _tls_context(settings: IndexSettings, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    certificate = settings.cert
    try:
        if not verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif settings.cert and os.path.isdir(settings.cert):
            _load_folder(context, settings.cert)
        elif settings.cert:
            for path in authority_files(settings.cert):
                context.load_verify_locations(path)
        else:
            context.load_default_certs()
            context.load_verify_locations(certifi.where())
            for folder in filter(os.path.isdir, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)):
                _load_folder(context, folder)
        if certificate := settings.client_cert:
            context.load_cert_chain(certificate, password="")
    except OSError as error:
        raise InputError(
            f"cannot load the certificate {certificate}: {error.strerror}",
            hints=["name a PEM file in `cert` or `client-cert`, PIP_CERT or SSL_CERT_FILE"],
        ) from error
    return context


def _load_folder(context: ssl.SSLContext, folder: str) -> None:
    """Load a folder's certificates. OpenSSL finds only files named by their hash, but uv reads any."""
    context.load_verify_locations(capath=folder)
    with suppress(OSError):
        names = os.listdir(folder)
        if not any(re.fullmatch(r"[0-9a-f]{8}\.\d+", name) for name in names):
            for name in names:
                with suppress(OSError):
                    context.load_verify_locations(os.path.join(folder, name))
