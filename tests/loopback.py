"""A web server on 127.0.0.1 that misbehaves on request."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zlib import crc32

PAGE = b"<!DOCTYPE html><html>Sign in</html>"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, and logs each GET's path and first byte in `server.requests`.

    `server.faults[path]` lists what goes wrong in the next requests of that path, one each:
    a number: the reply has that HTTP status.
    "redirect": the reply points to another path with the same file.
    "page": the reply is a web page instead of the file.
    "no ranges": the Range header is ignored.
    "drop": only half of the body is sent. "silent drop" also leaves out Content-Length.
    "hang": half of the body is sent, and the connection stays open.
    """

    def do_GET(self):
        server = self.server
        path = self.path.removeprefix("/moved").partition("?blobs")[0]
        fault = (server.faults.get(path) or [None]).pop(0)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((path, start))
        content = server.files.get(path)
        if fault == "redirect":
            return self.reply(302, Location=f"/moved{path}")
        if fault == "page":
            return self.reply(200, PAGE, **{"Content-Type": "text/html"})
        if isinstance(fault, int) or content is None:
            headers = {"Retry-After": 1} if fault == 429 else {}
            return self.reply(fault or 404, PAGE, **headers)
        tag = f'"{crc32(content)}"'
        if fault == "no ranges" or self.headers.get("If-Range", tag) != tag:
            start = 0
        if start >= len(content) > 0:
            return self.reply(416, **{"Content-Range": f"bytes */{len(content)}"})
        body = content[start:]
        headers = {"ETag": tag}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        headers["Content-Length"] = None if fault == "silent drop" else len(body)
        if fault in ("drop", "silent drop", "hang"):
            body = body[: len(body) // 2]
        self.reply(206 if start else 200, body, **headers)
        if fault == "hang":
            self.wfile.flush()
            server.closing.wait()

    def do_HEAD(self):
        """Answer as Hugging Face does for /datasets/OWNER/NAME/resolve/COMMIT/FILE."""
        content = self.server.files.get(self.path)
        if content is None:
            return self.reply(404)
        commit = self.path.partition("/resolve/")[2].partition("/")[0]
        headers = {"ETag": f'"{crc32(content)}"', "X-Repo-Commit": commit}
        self.reply(200, **headers, **{"Content-Length": len(content)})

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {}
        server.faults = {}
        server.requests = []
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        # These mirrors send every source's real URL to this server, as /HOST/PATH.
        server.mirrors = dict.fromkeys(("http://", "https://"), f"{server.url}/#unchecked")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
