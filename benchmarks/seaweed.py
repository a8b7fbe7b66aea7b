"""SeaweedFS on loopback, as a real S3 server. `make tools` installs it."""

import contextlib
import subprocess
import time
from pathlib import Path
from typing import Any, Self

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from benchmarks.cluster import free_ports

BUCKET = "kiln"
_KEYS = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
_PORTS = [f"{p}.port{kind}" for p in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def variables_for(endpoint: str) -> dict[str, str]:
    """Those that lead a process to the bucket."""
    place = {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"}
    keys = {name.upper(): value for name, value in _KEYS.items()}
    return place | keys | {"GRAPHKILN_STORE_URL": f"s3://{BUCKET}/team"}


def with_bucket(endpoint: str) -> Any:
    """A client, once the server has the bucket and takes writes to it."""
    config = Config(retries={"max_attempts": 0}, proxies={})
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=config, **_KEYS)
    for _ in range(600):
        with contextlib.suppress(BotoCoreError, ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            for size in 1, 100_000:  # SeaweedFS makes its volumes when it first needs them.
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(size))
            return client
        time.sleep(0.1)
    raise TimeoutError(f"{endpoint} takes no writes")


class Seaweed:
    def __init__(self, program: str | Path, folder: Path) -> None:
        ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": ".", "s3": "true"}
        flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "volume.max": 50}
        flags |= {"master.volumeSizeLimitMB": 200, "master.raftHashicorp": "true"}
        flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        self._command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
        self._folder, self.endpoint = folder, f"http://127.0.0.1:{ports['s3.port']}"

    def __enter__(self) -> Self:
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self._folder, env=variables_for(self.endpoint), stderr=log
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.wait()
