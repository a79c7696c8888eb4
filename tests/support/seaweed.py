"""A real S3 server, SeaweedFS, on loopback. Its clients get an endpoint, a region and keys, so they ask nobody else."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import pyarrow.fs
from support.components import require
from support.runs import wait_until

WEED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "firedamp-ci/seaweedfs/bin/weed"
KEY_ID, SECRET, REGION, BUCKET = "AKIAFIREDAMPTEST", "kV7x2Lq9/Zr4Tn8+Wc3Hb6Ym", "us-east-1", "runs"
_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def environment(endpoint):
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }


class Seaweed:
    def __init__(self, home):
        require(WEED.exists(), "seaweedfs")
        self._home = home
        flags = [f"-{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self.port = self._ports["-s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        command = [WEED, "server", "-s3", "-s3.config=s3.json", "-dir=.", "-s3.port.iceberg=0"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.raftHashicorp"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]
        command += [f"{flag}={port}" for flag, port in self._ports.items()]
        with (self._home / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self._home, env={}, stdout=log, stderr=log)
        self.files = pyarrow.fs.S3FileSystem(
            endpoint_override=self.endpoint,
            region=REGION,
            access_key=KEY_ID,
            secret_key=SECRET,
            allow_bucket_creation=True,
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(1),
        )
        wait_until(self._takes_writes, 90)

    def _takes_writes(self):
        assert self.process.poll() is None, (self._home / "log").read_text()
        try:
            self.files.create_dir(BUCKET)
            self.write(f"s3://{BUCKET}/ready", b"ready" * 1000)
        except OSError:
            return False
        return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    def write(self, address, data):
        with self.files.open_output_stream(address.removeprefix("s3://")) as stream:
            stream.write(data)

    def read(self, address):
        with self.files.open_input_stream(address.removeprefix("s3://")) as stream:
            return stream.read()

    def names(self, address):
        """Of all the objects under it."""
        top = address.removeprefix("s3://")
        found = self.files.get_file_info(pyarrow.fs.FileSelector(top, allow_not_found=True, recursive=True))
        return sorted(info.path.removeprefix(f"{top}/") for info in found if info.is_file)

    def download(self, address, folder):
        for name in self.names(address):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{address}/{name}"))
        return folder


@contextlib.contextmanager
def seaweed(home):
    server = Seaweed(home)
    try:
        server.start()
        yield server
    finally:
        server.kill()
