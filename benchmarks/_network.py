"""Loopback servers that count traffic, and that keep uv away from PyTorch's real host."""

import contextlib
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import requests

from benchmarks._harness import UV
from gpuenv.index.client import IndexClient
from gpuenv.settings.model import TORCH_INDEX, IndexSettings

PYPI = IndexSettings().index_url
PYPI_HOSTS = {urlsplit(url).netloc for url in (PYPI, IndexClient(IndexSettings()).project("pip")[0].url)}
_ASKED = ("Accept", "Range", "If-None-Match", "If-Modified-Since")
_ANSWERED = ("Content-Type", "Content-Range", "Accept-Ranges", "Cache-Control", "ETag", "Last-Modified")
_LARGE = 8 * 2**20


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class _Relay(_Handler):
    def do_GET(self):
        if self.path.split("/")[1] not in PYPI_HOSTS:
            self.send_error(404)
            return
        asked = {name: self.headers[name] for name in _ASKED if name in self.headers}
        asked["Accept-Encoding"] = "identity"
        url = f"https:/{self.path}"
        with self.server.session.request(self.command, url, headers=asked, timeout=120, stream=True) as reply:
            length = int(reply.headers.get("Content-Length", 0))
            if self.command == "GET" and length > _LARGE and "/simple/" not in self.path:
                self._stream(reply, length)
                return
            body = reply.content
        self.server.log.append(len(body))
        if "/simple/" in self.path:
            for host in PYPI_HOSTS:
                body = body.replace(f"https://{host}/".encode(), f"{self.server.url}/{host}/".encode())
        self._start(reply, length if self.command == "HEAD" else len(body))
        self.wfile.write(body)

    def _start(self, reply, length):
        self.send_response(reply.status_code)
        for name in _ANSWERED:
            if name in reply.headers:
                self.send_header(name, reply.headers[name])
        self.send_header("Content-Length", length)
        self.end_headers()

    def _stream(self, reply, length):
        """A client that waited for a whole CUDA wheel could time out and ask again, and be counted twice."""
        sent = 0
        try:
            self._start(reply, length)
            for chunk in reply.iter_content(2**20):
                sent += self.wfile.write(chunk)
        finally:
            self.server.log.append(sent)

    do_HEAD = do_GET


class _DeadEnd(_Handler):
    def do_CONNECT(self):
        self.server.log.append(self.path)
        self.send_error(403)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.url, server.log = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def counted_pypi():
    """PyPI's simple URL by way of a relay, and a list that gets the uncompressed size of each answer."""
    with _serving(_Relay) as server, requests.Session() as server.session:
        server.session.mount("https://", requests.adapters.HTTPAdapter(pool_maxsize=64))
        yield PYPI.replace("https:/", server.url), server.log


@contextlib.contextmanager
def uv_torch_backend(torch_url, folder):
    """The settings that send uv's `--torch-backend` to `torch_url`.

    Should uv ask for any other host but PyPI's, a proxy on loopback refuses, and the benchmark fails.
    """
    usage = subprocess.run(
        [UV, "pip", "compile", "--help"], capture_output=True, text=True, check=True
    ).stdout
    lines = ['preview-features = ["proxy-index"]']
    for variant in sorted(set(re.findall(r"\b(?:cu\d+|rocm\d+(?:\.\d+)+|cpu|xpu)\b", usage))):
        lines += [
            f'[[index]]\nname = "{variant}"\nurl = "{TORCH_INDEX}/{variant}"',
            f'artifact-base-url = "{TORCH_INDEX}"\nexplicit = true',
            f'[[proxy-index]]\nname = "{variant}-loopback"\nproxy-for = "{variant}"',
            f'url = "{torch_url}/{variant}"\nartifact-base-url = "{torch_url}"',
        ]
    (folder / "uv.toml").write_text("\n".join(lines) + "\n")
    with _serving(_DeadEnd) as proxy:
        direct = ",".join(("127.0.0.1", *PYPI_HOSTS))
        settings = {"HTTPS_PROXY": proxy.url, "NO_PROXY": direct}
        yield (
            settings
            | {name.lower(): value for name, value in settings.items()}
            | {"UV_CONFIG_FILE": folder / "uv.toml"}
        )
        if proxy.log:
            raise RuntimeError(f"uv asked for {proxy.log[0]}, so its `proxy-index` settings have changed")
