"""API processes and a worker that share no folder, with moto's S3 on loopback."""

import contextlib
import os
import socket

import boto3
import pytest
from moto.server import ThreadedMotoServer

import graphkiln
from graphkiln import Client, GraphkilnError
from graphkiln.client import transfers
from tests.service import models
from tests.service.callers import RestCaller, digest_of
from tests.service.harness import Program, Service, eventually, outside_redis
from tests.service.test_faults import heavy


@pytest.fixture
def s3():
    """A client, and the variables that lead a process to the bucket."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    dummies = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **dummies)
    client.create_bucket(Bucket="kiln")
    variables = {name.upper(): value for name, value in dummies.items()}
    variables |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"}
    yield client, variables | {"GRAPHKILN_STORE_URL": "s3://kiln/team"}
    server.stop()


def test_hosts_share_a_bucket_and_no_disk(s3, tmp_path, monkeypatch):
    bucket, variables = s3

    def keys(folder):
        listed = bucket.list_objects_v2(Bucket="kiln", Prefix=f"team/v1/default/{folder}")
        return [each["Key"] for each in listed.get("Contents", ())]

    monkeypatch.setattr(transfers, "PART_BYTES", 4 << 20)
    with outside_redis() as (url, redis), contextlib.ExitStack() as running:
        one, two = (
            running.enter_context(
                Service(tmp_path / name, "--workers", 0, "--redis-url", url, **variables)
            )
            for name in "ab"
        )
        flags = ["--redis-url", url, "--data-dir", tmp_path / "c"]
        running.enter_context(Program("worker", *flags, **variables))
        eventually(lambda: one.http.get("/readyz").is_success, "a worker is there")

        model = heavy(tmp_path / "m.onnx")
        with Client(one.grpc_url) as client:
            assert (
                client.compile(model, tmp_path / "first", measure=False).compilation.cache == "miss"
            )
        redis.flushall()
        with Client(two.rest_url) as client, RestCaller(two) as api:
            assert (
                client.compile(model, tmp_path / "second", measure=False).compilation.cache == "hit"
            )
            assert graphkiln.verify(model, tmp_path / "second")
            form = two.http.post(
                "/v1/compilations?wait=100", files={"model": ("m", models.small())}
            )
            assert form.json()["state"] == "succeeded"
            with pytest.raises(GraphkilnError, match="has the digest"):
                api.upload(digest_of(b"other"), [os.urandom(1 << 20) for _ in range(20)])
            assert api.find_missing([digest_of(b"other")])
            assert not bucket.list_multipart_uploads(Bucket="kiln").get("Uploads")
            assert keys("incoming") == keys("parts") == []
            assert client.prune(max_bytes=0).results == 2
        assert keys("") == []
    assert not list(tmp_path.glob("?/store"))


def test_a_store_that_stalls_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }
        with Program(
            "serve", "--store-url", "s3://kiln", "--data-dir", tmp_path, **variables
        ) as run:
            assert run.process.wait(60) == 1
            assert "the store gave no answer" in run.output
