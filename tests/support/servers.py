"""A loopback file server and package index that misbehaves on request.

with serve() as server:
    server.publish(*make_wheel("demo", "1.0"))
    server.fail("/files/*", status(503), cut_after(100))  # the next two answers; then it recovers
"""

import base64
import contextlib
import fnmatch
import hashlib
import html
import io
import json
import re
import socket
import ssl
import struct
import subprocess
import threading
import time
import zipfile
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat
from urllib.parse import quote, unquote, urlsplit

import pytest

JSON_PAGE = "application/vnd.pypi.simple.v1+json"
SIGN_IN_PAGE = (
    b"<!DOCTYPE html><html><title>Guest network</title><body>Please sign in to go on.</body></html>"
)


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Seen:
    path: str
    headers: dict
    port: int
    """The client's, which tells connections apart."""
    status: int | None = None
    size: int = 0


def status(code, body=b"", **headers):
    """A fault: this answer instead. `Retry_After="1"` stands for the header Retry-After."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler, answer: handler.deliver(Answer(code, body, named))


def sign_in_page():
    return status(200, SIGN_IN_PAGE, Content_Type="text/html")


def redirect(url):
    return status(302, Location=url)


def hang(after=None):
    """A fault: silence, from the start or after so many bytes of the body."""

    def fault(handler, answer):
        if after is not None:
            handler.deliver(answer, after)
        handler.server.stopping.wait(60)
        handler.close_connection = True

    return fault


def cut_after(count, *, reset=False):
    """A fault: the connection ends in mid-body, with a TCP reset or an orderly close."""

    def fault(handler, answer):
        handler.deliver(answer, count)
        handler.close_connection = True
        if reset:
            time.sleep(0.05)  # a reset discards what the client has not read yet
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            socket.close(handler.connection.detach())

    return fault


def without_length(until=None):
    """A fault: only the closing of the connection ends the body, which stops before the text `until`."""

    def fault(handler, answer):
        handler.send_response(answer.status)
        for name, value in answer.headers.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        handler.wfile.write(answer.body[: until and answer.body.index(until)])
        handler.close_connection = True

    return fault


def trickle(seconds_per_byte):
    def fault(handler, answer):
        handler.deliver(answer, 0)
        for byte in answer.body:
            if not handler.server.stopping.wait(seconds_per_byte):
                handler.wfile.write(bytes([byte]))

    return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        path = unquote(urlsplit(self.path).path)
        self.seen = Seen(path, dict(self.headers), self.client_address[1])
        server.requests.append(self.seen)
        time.sleep(server.delay)
        answer = server.answer(path, self.headers)
        queues = (queue for pattern, queue in server.faults.items() if fnmatch.fnmatch(path, pattern))
        fault = next((fault for queue in queues for fault in queue), None)
        if fault:
            fault(self, answer)
        else:
            self.deliver(answer)

    do_HEAD = do_GET

    def deliver(self, answer, count=None):
        body = b"" if self.command == "HEAD" else answer.body[:count]
        self.seen.status, self.seen.size = answer.status, len(body)
        self.send_response(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if context else 'http'}://127.0.0.1:{self.server_port}"
        self.index_url = f"{self.url}/simple"
        self.requests = []
        self.faults = {}
        self.stopping = threading.Event()
        self.login = None
        """`user:password`, where the server wants one."""
        self.ranges = "all"
        """`all`, `none`, `no-suffix` (501 for `bytes=-N`) or `ignore-suffix` (the whole file for it)."""
        self.json = False
        self.delay = 0
        self._answers = {}
        self._projects = {}

    def add(self, path, body, **headers):
        """Serve `body` at `path`, and return its URL."""
        data = body.encode() if isinstance(body, str) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self._answers[path] = Answer(
            200, data, {"ETag": f'"{hashlib.sha256(data).hexdigest()[:16]}"', **named}
        )
        return self.url + quote(path)

    def publish(self, filename, data, *, sha256=True, sidecar=False, yanked=False):
        """List a file on the index, and return its URL. `sha256` may be False, or a wrong hash."""
        url = self.add(f"/files/{filename}", data)
        if sidecar:
            with zipfile.ZipFile(io.BytesIO(data)) as wheel:
                name = next(name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
                self.add(f"/files/{filename}.metadata", wheel.read(name))
        digest = hashlib.sha256(data).hexdigest() if sha256 is True else sha256
        project = re.sub(r"[-_.]+", "-", re.split(r"-\d", filename)[0]).lower()
        self._projects.setdefault(project, {})[filename] = {
            "filename": filename,
            "url": f"../../files/{quote(filename)}",
            "hashes": {"sha256": digest} if digest else {},
            "size": len(data),
            "upload-time": "2024-05-06T07:08:09Z",
            "core-metadata": sidecar,
            "yanked": yanked,
        }
        self._list(project)
        return url

    def fail(self, pattern, *faults):
        """The next requests for matching paths get these faults, one each."""
        self.faults[pattern] = iter(faults)

    def fail_always(self, pattern, fault):
        self.faults[pattern] = repeat(fault)

    def with_login(self, url, login=None):
        user, _, password = (login or self.login).partition(":")
        return url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@")

    def paths(self, pattern="*"):
        return [seen.path for seen in self.requests if fnmatch.fnmatch(seen.path, pattern)]

    def answer(self, path, headers):
        if (
            self.login
            and headers["Authorization"] != f"Basic {base64.b64encode(self.login.encode()).decode()}"
        ):
            return Answer(401, headers={"WWW-Authenticate": 'Basic realm="index"'})
        as_json = self.json and JSON_PAGE in headers.get("Accept", "")
        whole = (as_json and self._answers.get(f"{path}index.json")) or self._answers.get(path)
        if whole is None:
            return Answer(404)
        if headers["If-None-Match"] == whole.headers["ETag"]:
            return Answer(304, headers=whole.headers)
        if self.ranges == "none":
            return whole
        whole = Answer(200, whole.body, {**whole.headers, "Accept-Ranges": "bytes"})
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", ""))
        if not span or headers.get("If-Range") not in (None, whole.headers["ETag"]):
            return whole
        if not span[1] and self.ranges != "all":
            return Answer(501) if self.ranges == "no-suffix" else whole
        size = len(whole.body)
        start = int(span[1]) if span[1] else max(0, size - int(span[2]))
        end = min(size, int(span[2]) + 1) if span[1] and span[2] else size
        if start >= size:
            return Answer(416, headers={"Content-Range": f"bytes */{size}"})
        part = {**whole.headers, "Content-Range": f"bytes {start}-{end - 1}/{size}"}
        return Answer(206, whole.body[start:end], part)

    def handle_error(self, request, client_address):
        """Clients hang up on faults, and that is no news."""

    def _list(self, project):
        files = list(self._projects[project].values())
        document = {"meta": {"api-version": "1.1"}, "name": project, "files": files}
        self.add(f"/simple/{project}/index.json", json.dumps(document), Content_Type=JSON_PAGE)
        self.add(f"/simple/{project}/", "\n".join(map(_anchor, files)), Content_Type="text/html")


def _anchor(file):
    fragment = "".join(f"#{name}={digest}" for name, digest in file["hashes"].items())
    flags = ' data-core-metadata="true"' * file["core-metadata"] + " data-yanked" * file["yanked"]
    return f'<a href="{html.escape(file["url"] + fragment)}"{flags}>{html.escape(file["filename"])}</a><br/>'


def make_certificates(folder):
    """A private authority's PEM file, and a key and certificate that it issued to 127.0.0.1."""

    def openssl(name, *arguments):
        key = [
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:prime256v1",
            "-nodes",
            "-keyout",
            f"{name}.key",
        ]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.crt", *arguments]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    openssl("authority", "-addext", "keyUsage=critical,keyCertSign")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    openssl("host", "-CA", "authority.crt", "-CAkey", "authority.key", *extensions)
    (folder / "host.pem").write_text((folder / "host.key").read_text() + (folder / "host.crt").read_text())
    return folder / "authority.crt", folder / "host.pem"


@contextlib.contextmanager
def serve(certificate=None, client_authority=None):
    context = None
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        if client_authority:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(client_authority)
    with Server(context) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()


@contextlib.contextmanager
def refusing_url():
    """The URL of a port of our own where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def server():
    with serve() as running:
        yield running
