"""Enough of Hugging Face's HTTP API, on loopback, for the real client to download from."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = {}  # name -> {file name: bytes}
        self.gated = set()
        self.requests = []  # (method, path)
        self.commit = "c0ffee" + "0" * 34  # that every repository's main branch is at
        self.allowance = None  # bytes of weights still to send, before the line goes dead
        self.piece = None  # bytes of weights after which each connection drops
        self.honours_ranges = True
        self.garbles = False
        self.weight_bytes = 0  # sent so far
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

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

    def downloaded(self):
        paths = [path for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return sorted(path.split("/", 5)[5] for path in paths)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = self.path.split("?")[0]
        self.server.requests.append((self.command, path))
        match = re.match(r"(/api/models)?/([^/]+/[^/]+)(?:/(tree|resolve)/[^/]+/?(.*))?", path)
        files = self.server.repositories.get(match[2]) if match else None
        if files is None:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif match[3] == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            self._send(200, json.dumps(listing).encode())
        elif match[2] in self.server.gated:
            self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif match[4] in files and match[4].endswith((".safetensors", ".gguf")):
            self._send_weights(files[match[4]])
        elif match[4] in files:
            self._send(200, files[match[4]], {"ETag": f'"{_digest(files[match[4]])}"'})
        else:
            self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _send_weights(self, data):
        """As the hub keeps large files: under their SHA-256, and to be had in ranges."""
        hub, status = self.server, 200
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if hub.honours_ranges and (asked := re.match(r"bytes=(\d+)-", self.headers["Range"] or "")):
            headers["Content-Range"] = f"bytes {asked[1]}-{len(data) - 1}/{len(data)}"
            status, data = 206, data[int(asked[1]) :]
        headers["Content-Length"] = str(len(data))
        if self.command == "GET":
            data = data[: hub.piece][: hub.allowance]
            hub.weight_bytes += len(data)
            hub.allowance = hub.allowance and hub.allowance - len(data)
        self._send(status, data[::-1] if hub.garbles else data, headers)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        common = {"Content-Length": str(len(body)), "X-Repo-Commit": self.server.commit}
        for name, value in (common | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(data):
    return hashlib.sha1(data).hexdigest()
