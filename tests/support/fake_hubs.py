"""One model, served by the routes of ModelScope and of the Hugging Face hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

REPO = "team/tiny"
COMMIT = "c" * 40


class FakeHubs(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.refused = set()
        self.garbled = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, path, query):
        path = path.replace("/api/datasets/", "/api/models/")
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        if path == f"/api/v1/models/{REPO}/repo/files":
            listing = [{"Path": name, "Sha256": digest, "Type": "blob"} for name, digest in digests.items()]
            return 200, json.dumps({"Data": {"Files": listing}}).encode()
        if path.startswith(f"/api/models/{REPO}/tree/"):
            listing = [
                {"type": "file", "path": name, "oid": digests[name][:40], "size": len(content)}
                for name, content in self.files.items()
            ]
            return 200, json.dumps(listing).encode()
        if path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name} for name in self.files]
            return 200, json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode()
        name = query.get("FilePath") or path.rpartition("/")[2]
        if REPO not in path or name not in self.files:
            return 404, b"{}"
        if name in self.refused:
            return 403, b"{}"
        return 200, self.files[name][::-1] if name in self.garbled else self.files[name]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        status, body = self.server.answer(url.path, dict(parse_qsl(url.query)))
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = _serve
