"""Processes that share no folder but a bucket, of moto's S3 or of SeaweedFS, on loopback."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from moto.server import ThreadedMotoServer

import graphkiln
from benchmarks import seaweed
from graphkiln import Client, GraphkilnError
from graphkiln.client import transfers
from graphkiln_workers.settings import Settings
from graphkiln_workers.store import blobs, opening
from tests.needs import program
from tests.service import models
from tests.service.callers import WAIT, RestCaller, digest_of
from tests.service.harness import Program, Service, eventually, outside_redis
from tests.service.test_faults import heavy


@pytest.fixture
def server(request, tmp_path_factory):
    if getattr(request, "param", "moto") == "seaweed":
        with seaweed.Seaweed(program("weed"), tmp_path_factory.mktemp("s3")) as running:
            yield running
    else:
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        yield SimpleNamespace(endpoint=f"http://127.0.0.1:{moto.get_host_and_port()[1]}")
        moto.stop()


@pytest.fixture
def s3(server):
    """A client, and the variables that lead a process to the bucket."""
    return seaweed.with_bucket(server.endpoint), seaweed.variables_for(server.endpoint)


@pytest.mark.parametrize(
    "server", [pytest.param("moto", marks=pytest.mark.exhaustive), "seaweed"], indirect=True
)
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
        assert {key.split("/")[3] for key in keys("")} <= {"accepted", "ended"}
    assert not list(tmp_path.glob("?/store"))


@pytest.mark.parametrize("server", ["seaweed"], indirect=True)
@pytest.mark.exhaustive
def test_jobs_outlast_a_server_that_is_killed(server, s3, tmp_path):
    with Service(tmp_path, **s3[1]) as service, RestCaller(service) as api:
        with api.busy():
            jobs = [api.submit(api.request(models.small(), measure=False)) for _ in range(3)]
            (child,) = service.compile_processes()
            server.__exit__()
            child.kill()
            service.wait_for("a job waits")
            server.__enter__()
            eventually(lambda: service.http.get("/v1/cache").is_success, "it is back")
        assert [api.get(job.id, WAIT).state for job in jobs] == ["succeeded"] * 3


@pytest.mark.parametrize("server", ["seaweed"], indirect=True)
def test_a_long_list_does_not_take_a_connection_for_each_row(server, s3, tmp_path):
    with Service(tmp_path, **s3[1]) as service, RestCaller(service) as api, api.busy():
        request = api.request(models.small())
        ids = [api.submit(request).id for _ in range(150)]
        assert [each.id for each in api.page(150).compilations] == ids[::-1]
        # The idle ones are kept for a while.
        held = psutil.Process(service.process.pid).net_connections()
        port = urlsplit(server.endpoint).port
        assert 0 < sum(each.raddr[1:] == (port,) for each in held) < 75


@contextlib.contextmanager
def slow_link(endpoint, is_open):
    """A relay to our server that carries about 2 MB a second, while `is_open` is set."""

    def pump(source, sink):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(1 << 16)) and is_open.wait():
                sink.sendall(data)
                time.sleep(len(data) / 2e6)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", urlsplit(endpoint).port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        is_open.set()
        listener.shutdown(socket.SHUT_RDWR)


def test_an_upload_through_a_proxy_may_be_slow_but_not_silent(server, s3, monkeypatch):
    monkeypatch.setattr(opening, "_SILENCE", timedelta(seconds=2))
    monkeypatch.setattr(blobs, "_PATIENCE_SECONDS", 1.5)
    (is_open := threading.Event()).set()

    async def upload(data):
        async def chunks():
            yield data

        store = blobs.BlobStore(*opening.open_store(Settings()))
        return await store.put("a", chunks(), digest_of(data))

    with slow_link(server.endpoint, is_open) as proxy:
        for name, value in (s3[1] | {"AWS_PROXY_URL": proxy}).items():
            monkeypatch.setenv(name, value)
        assert asyncio.run(upload(os.urandom(12 << 20))).size == 12 << 20
        is_open.clear()
        with pytest.raises(TimeoutError, match="fell silent"):
            asyncio.run(upload(b"more"))


def test_a_profile_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    with pytest.raises(GraphkilnError, match="AWS_PROFILE is not read"):
        opening.open_store(Settings(store_url="s3://kiln"))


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
