"""A Hugging Face hub on the loopback, for the real client. Each commit is a folder."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?", path)
        file = re.fullmatch(r"/[^/]+/[^/]+/resolve/([^/]+)/(.+)", path)
        if not (listing or file):
            return self._send(404)
        revision = (listing[3] or "main") if listing else file[1]
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self._send(404, **{"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if listing and listing[2] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            return self._send(200, json.dumps(tree).encode())
        if listing:
            siblings = [{"rfilename": name} for name in files]
            return self._send(200, json.dumps({"id": listing[1], "sha": commit, "siblings": siblings}).encode())
        if file[2] not in files:
            return self._send(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if hub.refuses_weights and file[2].endswith(".safetensors"):
            return self._send(403)
        return self._send(200, files[file[2]], **{"X-Repo-Commit": commit, "ETag": f'"{_oid(files[file[2]])}"'})

    do_HEAD = do_GET

    def _send(self, status, body=b"", **headers):
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class Hub(http.server.ThreadingHTTPServer):
    """Every repository's name has the same commits."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.refuses_weights = False

    def push(self, folder, ref="main"):
        commit = _oid(str(folder).encode())
        self.commits[commit] = folder
        self.refs[ref] = commit
        return commit


@contextlib.contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _oid(data):
    return hashlib.sha1(data).hexdigest()
