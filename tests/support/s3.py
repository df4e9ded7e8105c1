"""A real S3 server on loopback: SeaweedFS, with one bucket."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

from pyarrow import fs

from tests.support.clusters import free_ports, kill_tree
from tests.support.projects import while_running
from tests.support.running import ROOT

KEY, SECRET = "key-of-the-test", "secret-of-the-test"
WEED = shutil.which("weed", path=f"{ROOT / '.tools/seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}")


class S3Server:
    """`s3://bucket/NAME?{options}` is a folder on it. It can be closed and started again."""

    def __init__(self, folder, volume_mb=64):
        self._folder, self._volume_mb, self._process = folder, volume_mb, None
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.options = f"endpoint_override=127.0.0.1:{self.port}&scheme=http&region=us-east-1"

    def start(self):
        flags = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            "-dir=.",
        ]
        flags += [
            "-s3",
            "-s3.config=users.json",
            f"-master.volumeSizeLimitMB={self._volume_mb}",
            "-volume.max=32",
        ]
        flags += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"]
        flags += [f"-{name}={port}" for name, port in self._ports.items()]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [WEED, "server", *flags], cwd=self._folder, stdout=log, stderr=log
            )
        while_running(self._process, self._takes_files)

    def _takes_files(self):
        with suppress(OSError):
            uri = f"s3://{KEY}:{SECRET}@bucket?{self.options}&allow_bucket_creation=true"
            store, _ = fs.FileSystem.from_uri(uri)
            store.create_dir("bucket")
            with store.open_output_stream("bucket/probe") as file:
                return file.write(b"probe")

    def suspend(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        if self._process:
            kill_tree(self._process)
