import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from maskmill.data.download import download
from maskmill.data.sources.base import File
from maskmill.errors import InputError

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
CONTENT = bytes(range(256)) * 400


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        body = b"<html>Sign in</html>" if self.path == "/page" else CONTENT[start:]
        self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 206 if start else 200))
        self.send_header("Location", "/file")
        self.send_header("Content-Range", f"bytes {start}-{len(CONTENT) - 1}/{len(CONTENT)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:5000] if self.path == "/drops" and not start else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.starts = []
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def file_at(server, path):
    return File(
        ("a.zip",), f"http://127.0.0.1:{server.server_port}{path}", hashlib.md5(CONTENT).hexdigest()
    )


def test_a_download_follows_redirects(server, tmp_path):
    download(file_at(server, "/moved"), tmp_path / "new folder/a.zip")
    assert (tmp_path / "new folder/a.zip").read_bytes() == CONTENT


def test_a_dropped_download_goes_on_from_where_it_stopped(server, tmp_path):
    with pytest.raises(InputError, match="Run the same command"):
        download(file_at(server, "/drops"), tmp_path / "a.zip")
    assert not (tmp_path / "a.zip").exists()
    download(file_at(server, "/drops"), tmp_path / "a.zip")
    assert (server.starts, (tmp_path / "a.zip").read_bytes()) == ([0, 5000], CONTENT)


@pytest.mark.parametrize("path", ["/page", "/gone"])
def test_an_error_page_is_never_kept(server, tmp_path, path):
    with pytest.raises(InputError, match="yourself and save it as"):
        download(file_at(server, path), tmp_path / "a.zip")
    assert list(tmp_path.iterdir()) == []
