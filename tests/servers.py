"""Servers that the tests start on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def answers(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextmanager
def process(module, *arguments, **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as running:
        try:
            yield running
        finally:
            running.kill()


class Dask:
    def __init__(self, stack, folder):
        self.stack, self.folder, port = stack, folder, free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        options = "--host", "127.0.0.1", "--port", port, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        self.scheduler = stack.enter_context(process("dask", "scheduler", *options, cwd=folder))
        wait_until(lambda: answers(port))

    def add_worker(self, cwd=None, **environment):
        before = len(self.ask(lambda client: client.nthreads()))
        options = "--host", "127.0.0.1", "--nthreads", 2, "--no-nanny", "--no-dashboard"
        options += "--dashboard-address", "127.0.0.1:0", "--local-directory", self.folder
        started = process(
            "dask", "worker", self.address, *options, cwd=cwd or self.folder, env=os.environ | environment
        )
        worker = self.stack.enter_context(started)
        self.ask(lambda client: client.wait_for_workers(before + 1, 120))
        return worker

    def ask(self, question):
        from distributed import Client

        with Client(self.address, set_as_default=False) as client:
            return question(client)


class Web(ThreadingHTTPServer):
    """Serves `files`. `meddle(reply)` may change a reply's status, headers or body before it is sent.

    With a status of None, the connection is closed without a reply.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.replies, self.meddle = {}, [], lambda reply: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on replies that they refuse."""

    def sent(self):
        return sum(len(reply.body) for reply in self.replies)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.data = self.server.files.get(unquote(urlsplit(self.path).path[1:]))
        self.start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.status, self.fields, self.body = 404, {}, b""
        if self.data is not None:
            self.body = self.data[self.start : last + 1]
            self.status = 206 if self.body else 416
            span = f"{self.start}-{self.start + len(self.body) - 1}" if self.body else "*"
            tag = hashlib.sha1(self.data).hexdigest()
            self.fields = {"Content-Range": f"bytes {span}/{len(self.data)}", "ETag": f'"{tag}"'}
        self.reply()

    def reply(self):
        self.server.meddle(self)
        self.server.replies.append(self)
        if self.status is None:
            return
        self.send_response(self.status)
        for name, value in ({"Content-Length": len(self.body)} | self.fields).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


class GoogleStorage(Web):
    """As much of Google Cloud Storage's JSON API as reading `files` takes, in the bucket `models`."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _GoogleHandler


class _GoogleHandler(_Handler):
    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        key = url.path.partition("/o/")[2]
        if url.path.startswith("/download/"):
            self.path = f"/{key}"
            return super().do_GET()
        if key:
            answer = self.described(unquote(key)) if unquote(key) in files else None
        else:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            rests = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
            items = [self.described(prefix + rest) for rest in rests if "/" not in rest]
            prefixes = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in rests if "/" in rest})
            answer = {"kind": "storage#objects", "items": items, "prefixes": prefixes}
        self.send_response(200 if answer else 404)
        self.end_headers()
        return self.wfile.write(json.dumps(answer or {"error": {"code": 404, "message": "Not Found"}}).encode())

    def described(self, name):
        data = self.server.files[name]
        return {"bucket": "models", "name": name, "size": str(len(data)), "generation": str(zlib.crc32(data))}


class ModelHub(Web):
    """As much of the Hugging Face Hub as reading `files` takes, in the repository `org/model`, which has no folders."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _HubHandler


class _HubHandler(_Handler):
    def do_HEAD(self):
        data = self.server.files.get(self.path.removeprefix("/org/model/resolve/main/"))
        self.status, self.fields, self.body = 404, {"X-Error-Code": "EntryNotFound"}, b""
        if data is not None:
            self.status, self.fields = 200, {"Content-Length": len(data), "ETag": hashlib.sha256(data).hexdigest()}
        self.reply()

    def do_GET(self):
        path = urlsplit(self.path).path
        if not path.startswith("/api/"):
            self.path = path.removeprefix("/org/model/resolve/main")
            return super().do_GET()
        files = self.server.files.items()
        tree = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files]
        answer = {"": {"id": "org/model"}, "/tree/main": tree}.get(path.removeprefix("/api/models/org/model"))
        self.status, self.fields, self.body = 200, {}, json.dumps(answer).encode()
        if answer is None:
            self.status, self.fields, self.body = 404, {"X-Error-Code": "RevisionNotFound"}, b""
        return self.reply()
