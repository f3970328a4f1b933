"""The real gcsfs against a stand-in for the few requests of Google's JSON API that a save makes."""

import http.server
import itertools
import json
import threading
import urllib.parse

import fsspec
import pytest

from tests.checkpoint.test_remote import assert_late_commit_is_refused
from tests.checkpoint.test_saving import whole_version

URL = "gs://bucket/run/task.pkl"


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"{}", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def parse(self):
        parts = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(parts.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return urllib.parse.unquote(parts.path.partition("/o/")[2])

    def about(self, name):
        data, generation = self.server.objects[name]
        return {"name": name, "bucket": "bucket", "size": len(data), "generation": str(generation)}

    def do_GET(self):
        name, objects = self.parse(), self.server.objects
        if not name:
            listed = [own for own in list(objects) if own.startswith(self.query.get("prefix", ""))]
            return self.answer(
                200, {"kind": "storage#objects", "items": [*map(self.about, listed)]}
            )
        if name not in objects:
            return self.answer(404)
        if self.query.get("alt") != "media":
            return self.answer(200, self.about(name))
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        return self.answer(200, objects[name][0][int(first) : int(last or 2**40) + 1])

    def do_DELETE(self):
        self.answer(200 if self.server.objects.pop(self.parse(), None) else 404)

    def do_POST(self):
        self.parse()
        if self.query.get("uploadType") == "resumable":
            name = urllib.parse.quote(json.loads(self.body)["name"], safe="")
            return self.answer(200, Location=f"http://{self.headers['Host']}/o?name={name}")
        if name := self.query.get("name"):
            return self.store(name, self.body)
        boundary = f"--{self.headers.get_boundary()}".encode()
        about, data = (part.partition(b"\n\n")[2][:-1] for part in self.body.split(boundary)[1:3])
        return self.store(json.loads(about)["name"], data)

    do_PUT = do_POST

    def store(self, name, data):
        present = str(self.server.objects.get(name, (b"", 0))[1])
        if self.query.get("ifGenerationMatch", present) != present:
            return self.answer(412)
        self.server.objects[name] = data, next(self.server.generations)
        return self.answer(200, self.about(name))


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That would speak gRPC.
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.generations = {}, itertools.count(1)
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        for protocol in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, protocol, options | {"project": "test"})
        threading.Thread(target=server.serve_forever).start()
        yield
        server.shutdown()


def test_the_server_refuses_a_commit_that_comes_late(monkeypatch):
    task = assert_late_commit_is_refused(URL, "if_generation_match", monkeypatch)
    task.save_to_file(URL, overwrite=True)
    assert whole_version(URL) == "new"
