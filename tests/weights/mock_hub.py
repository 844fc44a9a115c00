"""A Hugging Face hub on loopback, with the few routes that the real client needs to download a model."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

WEIGHT_SUFFIXES = (".safetensors", ".gguf")


class MockHub(ThreadingHTTPServer):
    """Serves the newest commit as `main`, and those in `branches` by their names.

    A mirror's API may name a commit whose files it does not have yet. Setting `announced_commit` imitates that.

    Before it sends a whole shard, it calls `on_download` with the shard's name and contents. If that returns bytes,
    they are sent instead, under the true length.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.branches = {}
        self.announced_commit = None
        self.downloads = Counter()
        self.on_download = lambda name, content: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, folder):
        commit = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        files = filter(Path.is_file, folder.rglob("*"))
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        return commit

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a request."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        named = re.search("/(?:revision|resolve|tree)/([^/]+)", path)
        revision = unquote(named[1]) if named else "main"
        commit = (self.server.branches | {"main": list(self.server.commits)[-1]}).get(revision, revision)
        if commit not in self.server.commits:
            self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
            return
        files = self.server.commits[commit]
        name = unquote(path.partition("/resolve/")[2].partition("/")[2])
        if "/tree/" in path:
            self._send(200, json.dumps([_tree_entry(*each) for each in files.items()]).encode())
        elif path.startswith("/api/models/"):
            siblings = [{"rfilename": each} for each in sorted(files)]
            info = {"id": "org/model", "sha": self.server.announced_commit or commit, "siblings": siblings}
            self._send(200, json.dumps(info).encode())
        elif "/resolve/" in path and name in files:
            self._send_file(commit, name, files[name])
        else:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _send_file(self, commit, name, content):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        requested = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if requested:
            start = int(requested[1])
            part = content[start : int(requested[2] or len(content)) + 1]
            self._send(206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"})
            return
        sent = None
        if self.command == "GET" and name.endswith(WEIGHT_SUFFIXES):
            self.server.downloads[name] += 1
            sent = self.server.on_download(name, content)
        self._send(200, content, headers, sent)

    def _send(self, status, content, headers=None, sent=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content if sent is None else sent)


def _tree_entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    if name.endswith(WEIGHT_SUFFIXES):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return entry
