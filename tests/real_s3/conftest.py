import contextlib
import json
import os
import socket
import subprocess
import time
from pathlib import Path

import fsspec
import pytest

PORTS = ["master.port", "volume.port", "filer.port", "s3.port"]


class Server:
    """SeaweedFS on loopback, with one user."""

    def __init__(self, home):
        self.home, self.process = home, None
        with contextlib.ExitStack() as stack:
            names = [*PORTS, *(f"{name}.grpc" for name in PORTS)]
            held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            self.ports = {n: s.getsockname()[1] for n, s in zip(names, held, strict=True)}
        keys = [{"accessKey": "test", "secretKey": "test"}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (home / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        options = self.ports | {"ip": "127.0.0.1", "dir": self.home, "s3.config": "users.json"}
        options |= {"s3.port.iceberg": 0, "master.telemetry": "false", "volume.max": 100}
        options |= {"master.volumeSizeLimitMB": 64, "volume.minFreeSpace": "1MiB"}
        with open(self.home / "log", "a") as log:
            command = ["weed", "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
            self.process = subprocess.Popen(command, cwd=self.home, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while not self._is_up():
            assert time.monotonic() < deadline, (self.home / "log").read_text()[-3000:]
            assert self.process.poll() is None, (self.home / "log").read_text()[-3000:]
            time.sleep(0.2)

    def _is_up(self):
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.ports["s3.port"])).close()
            system = fsspec.filesystem("s3")
            with contextlib.suppress(FileExistsError):
                system.mkdir("bucket")
            system.pipe_file("bucket/up", bytes(100_000))
            return True
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self.ports.values():  # Its sockets are there, whatever TMPDIR says.
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("seaweedfs"))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.ports['s3.port']}",
        NO_PROXY="127.0.0.1",
    )
    try:
        server.start()
        yield server
    finally:
        if server.process:
            server.kill()
