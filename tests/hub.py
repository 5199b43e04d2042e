"""A stand-in for the Hugging Face hub on loopback, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        info = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(.+))?", path)
        match = info or re.fullmatch(r"/(\w+/\w+)/resolve/([^/]+)/(.+)", path)
        if self.server.failures:
            status, headers = self.server.failures.pop()
            self.reply(status, b"{}", headers)
        elif path == "/xet-token":
            access = {"X-Xet-Access-Token": "token", "X-Xet-Token-Expiration": "9999999999"}
            self.reply(200, b"{}", access | {"X-Xet-Cas-Url": self.server.env["HF_ENDPOINT"]})
        elif "/reconstruction" in path:
            self.server.ended.wait()
        elif not match or not (folder := self.server.root / match[1]).is_dir():
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif match[2] not in (None, "main", self.server.commit):
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif info:
            files = [
                {"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()
            ]
            self.reply(
                200,
                json.dumps({"id": match[1], "sha": self.server.commit, "siblings": files}).encode(),
                {},
            )
        else:
            data = (folder / match[3]).read_bytes()
            headers = {
                "X-Repo-Commit": self.server.commit,
                "ETag": f'"{hashlib.sha256(data).hexdigest()}"',
            }
            if self.server.has_stalled_xet:
                headers["X-Xet-Hash"] = hashlib.sha256(data).hexdigest()
                headers["X-Xet-Refresh-Route"] = self.server.env["HF_ENDPOINT"] + "/xet-token"
            if resumed := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
                headers["Content-Range"] = f"bytes {resumed[1]}-{len(data) - 1}/{len(data)}"
                self.reply(206, data[int(resumed[1]) :], headers)
            else:
                self.reply(200, data, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serve(root):
    """Yields the server, with `requests`, its `commit`, the `failures` to answer next, and an `env` to reach it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests, server.failures = root, [], []
        server.commit, server.has_stalled_xet, server.ended = COMMIT, False, threading.Event()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / "home"),
            "HF_HUB_CACHE": str(root / "home" / "hub"),
            "LLAMABIND_CACHE": str(root / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
