"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on PATH."""

import json
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from tests.support.waiting import wait_for

KEY_ID = "rainband-tests"


class S3:
    def __init__(self, process, port, key):
        import s3fs

        self.process, self.port, self.key = process, port, key
        self.address = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        self.credentials = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": key}
        self.store = s3fs.S3FileSystem(
            key=KEY_ID,
            secret=key,
            endpoint_url=self.address["AWS_ENDPOINT_URL"],
            use_listings_cache=False,
        )

    def folder(self):
        """The URL of a new one."""
        return f"s3://bucket/{secrets.token_hex(4)}"

    def is_ready(self):
        assert self.process.poll() is None, "weed has exited"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            if not self.store.exists("bucket"):
                self.store.mkdir("bucket")
            self.store.pipe_file("bucket/ready", b"ready" * 1000)
            return True
        return False


@contextmanager
def s3_server(folder):
    key = secrets.token_hex(16)
    credentials = [{"accessKey": KEY_ID, "secretKey": key}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        ports = {name: each.getsockname()[1] for name, each in zip(names, held, strict=True)}
    command = ["weed", "server", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-volume.max=100"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=500"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            server = S3(process, ports["s3.port"], key)
            wait_for(server.is_ready, interval=0.2)
            yield server
        finally:
            process.kill()
