"""A web server on 127.0.0.1 that misbehaves on request."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zlib import crc32

PAGE = b"<!DOCTYPE html><html>Sign in</html>"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request of a path takes the next of its `server.faults`."""

    def do_GET(self):
        server, path = self.server, self.path.removeprefix("/moved").partition("?blobs")[0]
        fault = (server.faults.get(path) or [None]).pop(0)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((path, start))
        content = server.files.get(path)
        if fault == "redirect":
            return self.reply(302, Location=f"/moved{path}")
        if fault == "page":
            return self.reply(200, PAGE, **{"Content-Type": "text/html"})
        if isinstance(fault, int) or content is None:
            return self.reply(fault or 404, PAGE, **{"Retry-After": 1} if fault == 429 else {})
        tag = f'"{crc32(content)}"'
        if fault == "no ranges" or self.headers.get("If-Range", tag) != tag:
            start = 0
        if start >= len(content) > 0:
            return self.reply(416, **{"Content-Range": f"bytes */{len(content)}"})
        body, headers = content[start:], {"ETag": tag}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        headers["Content-Length"] = None if fault == "silent drop" else len(body)
        cut = fault in ("drop", "silent drop", "hang")
        self.reply(206 if start else 200, body[: len(body) // 2] if cut else body, **headers)
        if fault == "hang":
            self.wfile.flush()
            server.closing.wait()

    def do_HEAD(self):
        """As Hugging Face answers for /datasets/OWNER/NAME/resolve/COMMIT/FILE."""
        if (content := self.server.files.get(self.path)) is None:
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
        server.files, server.faults, server.requests = {}, {}, []
        server.closing, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
        # With these, every source's real URL leads here, as /HOST/PATH.
        server.mirrors = dict.fromkeys(("http://", "https://"), f"{server.url}/#unchecked")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
