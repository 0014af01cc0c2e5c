"""Enough of Hugging Face's HTTP API, on loopback, for the real client to download from."""

import hashlib
import json
import re
import select
import socket
import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants, hf_api

_WEIGHTS = (".safetensors", ".gguf")
_PATH = re.compile(r"(/api/models)?/([^/]+(?:/[^/]+)??)(?:/(tree|resolve)/([^/]+)/?(.*))?")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = {}  # name -> {file name: bytes}
        self.revisions = {}  # (name, branch or tag) -> its commit, and {file name: bytes}
        self.refusals = {}  # name -> the status and headers that its files are answered with
        self.requests = []  # (method, path); PEEK for a part of a weights file
        self.commit = "c0ffee" + "0" * 34  # that every repository's main branch is at
        self.allowance = None  # bytes of weights still to send, before the line goes dead
        self.piece = None  # bytes of weights after which each connection drops
        self.honours_ranges = True
        self.garbles = False
        self.weight_bytes = 0  # sent so far, as downloads
        self.peeked_bytes = 0  # of weights files, asked for in a range with an end
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def environment(self, folder):
        """For a process that is to use this hub, and caches of its own within the folder."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder / "home"),
            "HF_HUB_CACHE": str(folder / "hub"),
            "FORERUN_CACHE": str(folder / "packed"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }

    def serve_this_process(self, monkeypatch, folder):
        """As `environment`, which the hub's client has read by now. It spares starting Python."""
        for name, value in self.environment(folder).items():
            monkeypatch.setenv(name, value)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may stop reading
            super().handle_error(request, address)

    def downloaded(self):
        paths = [path for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return sorted(path.split("/", 5)[5] for path in paths)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = self.path.split("?")[0]
        asked = re.match(r"bytes=(\d+)-(\d+)?", self.headers["Range"] or "")
        peeks = bool(asked and asked[2]) and path.endswith(_WEIGHTS)
        self.server.requests.append(("PEEK" if peeks else self.command, path))
        match = _PATH.fullmatch(path)
        files = self.server.repositories.get(match[2]) if match else None
        self.commit = self.server.commit
        if files is None:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif (files := self._files_at(match[2], unquote(match[4] or "main"))) is None:
            self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif match[3] == "tree":
            self._send(200, json.dumps([_listed(*file) for file in files.items()]).encode())
        elif match[2] in self.server.refusals:
            status, headers = self.server.refusals[match[2]]
            self._send(status, b"{}", headers)
        elif match[5] in files and match[5].endswith(_WEIGHTS):
            self._send_weights(files[match[5]], asked, peeks)
        elif match[5] in files:
            self._send(200, files[match[5]], {"ETag": f'"{_digest(files[match[5]])}"'})
        else:
            self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _files_at(self, name, revision):
        if revision == "main" or self.commit.startswith(revision):
            return self.server.repositories[name]
        for key, (commit, files) in self.server.revisions.items():
            if key[0] == name and (key[1] == revision or commit.startswith(revision)):
                self.commit = commit
                return files
        return None

    def _send_weights(self, data, asked, peeks):
        """As the hub keeps large files: under their SHA-256, and to be had in ranges."""
        hub, status = self.server, 200
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if hub.honours_ranges and asked:
            last = int(asked[2] or len(data) - 1)
            headers["Content-Range"] = f"bytes {asked[1]}-{last}/{len(data)}"
            status, data = 206, data[int(asked[1]) : last + 1]
        headers["Content-Length"] = str(len(data))
        if peeks:
            data = data[: hub.piece]
            hub.peeked_bytes += len(data)
        elif self.command == "GET":
            data = data[: hub.piece][: hub.allowance]
            hub.weight_bytes += len(data)
            hub.allowance = hub.allowance and hub.allowance - len(data)
        self._send(status, data[::-1] if hub.garbles and not peeks else data, headers)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        common = {"Content-Length": str(len(body)), "X-Repo-Commit": self.commit}
        for name, value in (common | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class SocksProxy(socketserver.ThreadingTCPServer):
    """SOCKS5 without a password, which leads to the hub whatever address is asked for."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.hub, self.connections = hub, 0
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Tunnel(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(257)  # the ways to log in
        self.request.sendall(b"\5\0")
        self.request.recv(262)  # the address
        self.request.sendall(b"\5\0\0\1" + bytes(6))
        self.server.connections += 1
        with socket.create_connection(self.server.hub.server_address) as hub:
            other = {hub: self.request, self.request: hub}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


def _listed(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
    if name.endswith(_WEIGHTS):
        large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        entry["lfs"] = large
    return entry


def _digest(data):
    return hashlib.sha1(data).hexdigest()
