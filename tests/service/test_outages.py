"""Slow faults: a store or a Redis that is away, and processes and callers that freeze."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

from graphkiln import Client, GraphkilnError
from graphkiln.protocol import messages
from tests.service import models
from tests.service.callers import WAIT, GrpcCaller, RestCaller, digest_of
from tests.service.harness import (
    GRAPHKILN,
    Service,
    all_exit,
    environment,
    eventually,
    outside_redis,
)

INPUT = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, -2, 3, -4]}]}


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def cause_of(service):
    return service.http.get("/readyz").json().get("detail", "")


def test_a_job_outlasts_an_outage_of_the_store_and_is_compiled_once(cluster, tmp_path):
    _, serve, work = cluster
    service, worker, store = serve(), work(), tmp_path / "store/v1"
    with RestCaller(service) as api:
        running = api.submit(api.request(models.slow()))
        (child,) = eventually(worker.compile_processes, "it compiles")
        with frozen(child.pid):
            store.rename(tmp_path / "away")
            store.touch()
        worker.wait_for("a job waits")
        eventually(lambda: "storage failed" in cause_of(service), "the store is blamed")
        time.sleep(3)  # As long as the tries that a fault of the job's own gets.
        store.unlink()
        (tmp_path / "away").rename(store)
        assert api.get(running.id, WAIT).state == "succeeded"
    assert service.metric("graphkiln_stage_seconds_count", stage="store") == 1


@pytest.mark.exhaustive
def test_the_state_of_redis_is_named_and_warm_inference_goes_on(cluster):
    redis, serve, work = cluster
    service, _ = serve(), work()
    with RestCaller(service) as api:
        id = api.bind("m", api.compile(models.small()).id).compilation

    def infer(model="m"):
        # Redis's own timeout is longer.
        answer = service.http.post(f"/v2/models/{model}/infer", json=INPUT, timeout=25)
        return answer.json()["outputs"][0]["data"]

    assert infer() == [1, 0, 3, 0]
    with frozen(redis.info()["process_id"]):
        eventually(lambda: "Redis gave no answer" in cause_of(service), "Redis is blamed")
        assert "Redis gave no answer" in service.http.get("/metrics").json()["detail"]
        assert infer() == infer(id) == [1, 0, 3, 0]
    redis.config_set("maxmemory", 1)
    eventually(
        lambda: not service.http.get("/v1/targets").json()["targets"], "no heartbeat is left"
    )
    time.sleep(1)  # For which the API trusts what it has read of the workers.
    assert infer() == [1, 0, 3, 0]
    eventually(lambda: "over its maxmemory" in cause_of(service), "its memory is blamed")
    redis.config_set("maxmemory", 0)
    eventually(lambda: not cause_of(service), "it is ready again")


@contextlib.contextmanager
def one_address(path, servers):
    """A Unix socket whose new connections go to the last of `servers`, as a DNS name's would."""

    def pump(source, sink):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                (far := socket.socket(socket.AF_UNIX)).connect(urlsplit(servers[-1]).path)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"unix://{path}"
        listener.shutdown(socket.SHUT_RDWR)


def test_the_service_follows_a_failover(tmp_path):
    with (
        outside_redis() as (old, primary),
        outside_redis() as (new, _),
        socket.create_server(("127.0.0.1", 0)) as silent,
        one_address(f"{urlsplit(old).path}.name", servers := [old]) as url,
        Service(tmp_path, "--redis-url", url) as service,
        RestCaller(service) as api,
    ):
        assert api.compile(models.small()).state == "succeeded"
        servers.append(new)
        primary.replicaof(*silent.getsockname())
        (model := tmp_path / "m.onnx").write_bytes(models.small())
        with Client(service.rest_url, timeout=WAIT) as client:
            assert client.compile(model, tmp_path / "out").summary.verdict == "verified"


def test_a_redis_that_is_too_old_is_refused(tmp_path):
    with outside_redis("--rename-command", "XAUTOCLAIM", "") as (url, _):
        line = [*GRAPHKILN, "worker", "--redis-url", url, "--data-dir", tmp_path]
        done = subprocess.run(line, env=environment(), capture_output=True, text=True)
    assert (done.returncode, "6.2 or later" in done.stderr) == (2, True)


def test_a_redis_cluster_is_refused(tmp_path):
    with outside_redis("--cluster-enabled", "yes", "--bind", "127.0.0.1") as (url, _):
        line = [*GRAPHKILN, "worker", "--redis-url", url, "--data-dir", tmp_path]
        done = subprocess.run(line, env=environment(), capture_output=True, text=True)
    assert (done.returncode, "is a cluster" in done.stderr) == (2, True)


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_system_without_fork_is_refused(command):
    code = "import os; del os.fork; from graphkiln_cli.__main__ import main; main()"
    line = [sys.executable, "-c", code, command]
    done = subprocess.run(line, env=environment(), capture_output=True, text=True)
    assert (done.returncode, "needs fork" in done.stderr) == (2, True)


def test_jobs_outlast_zeros_at_the_end_of_the_append_only_file(tmp_path):
    with Service(tmp_path, "--workers", 1) as service, RestCaller(service) as api:
        done = api.compile(models.small())
    with max((tmp_path / "redis").rglob("appendonly*.aof")).open("ab") as file:
        file.write(b"*2\r\n$3\r\nDE" + bytes(3 << 20))
    with Service(tmp_path, "--workers", 0) as service, RestCaller(service) as api:
        assert api.get(done.id).files == done.files


@pytest.mark.parametrize(
    "program", [pytest.param("standalone", marks=pytest.mark.exhaustive), "compile.forkserver"]
)
def test_a_frozen_process_is_replaced(tmp_path, program):
    with Service(tmp_path) as service, RestCaller(service) as api:
        (process,) = service.find(f"graphkiln_workers.{program}")
        process.suspend()
        assert api.compile(models.small()).state == "succeeded"
        all_exit([process])


@pytest.mark.exhaustive
def test_a_frozen_compile_starts_again(services):
    service = services("redis")
    with RestCaller(service) as api, api.busy() as blocker:
        (child,), attempts = service.compile_processes(), service.metric("graphkiln_attempts_total")
        child.suspend()
        all_exit([child])
        eventually(lambda: service.metric("graphkiln_attempts_total") > attempts, "it starts again")
        assert api.get(blocker.id).state == "running"


@pytest.mark.exhaustive
def test_a_shared_sample_keeps_no_entry_and_a_sweep_needs_no_write(cluster):
    redis, serve, work = cluster
    limits = {f"GRAPHKILN_CACHE_{k}": v for k, v in {"SIZE": 1, "GRACE": 5, "SWEEP": 0.2}.items()}
    service, _ = serve(**limits), work()
    sample = models.sample(x=np.ones((2, 4), "f"))
    with RestCaller(service) as api:
        old = api.compile(models.small(), samples=[sample])
        request = api.request(models.small(), samples=[sample], keep=["nothing"])

        def is_gone():
            api.submit(request, WAIT)
            return api.find_missing([old.model])

        eventually(is_gone, "the old entry is evicted")
        assert not api.find_missing([digest_of(sample)])
        redis.config_set("min-replicas-to-write", 1)
        eventually(lambda: not service.stored("blobs"), "all is evicted")
        redis.config_set("min-replicas-to-write", 0)


def test_a_stalled_upload_is_ended_and_leaves_nothing(tmp_path):
    with Service(tmp_path, "--workers", 0, GRAPHKILN_STALL_SECONDS=1) as service:
        address = urlsplit(service.rest_url)
        for start in (f"PUT /v1/blobs/{digest_of(b'x')}", "POST /v1/cache/prune"):
            with socket.create_connection((address.hostname, address.port), 60) as connection:
                head = "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: 9"
                connection.sendall(f"{start} HTTP/1.1\r\n{head}\r\n\r\n{{".encode())
                assert b"was silent for 1 s" in connection.makefile("rb").read()
        assert not service.stored("incoming")


def test_an_upload_that_outlasts_a_shutdown_is_told_to_come_back(tmp_path):
    with Service(tmp_path, "--workers", 0) as service:
        address = urlsplit(service.rest_url)
        with socket.create_connection((address.hostname, address.port), 60) as connection:
            head = f"PUT /v1/blobs/{digest_of(b'x')} HTTP/1.1\r\nHost: localhost\r\n"
            connection.sendall(f"{head}Content-Length: 9\r\n\r\nx".encode())
            eventually(lambda: service.metric("graphkiln_uploaded_bytes_total"), "it has begun")
            assert service.stop() == 0
            assert connection.recv(12) == b"HTTP/1.1 503"
        assert ("Traceback" in service.output, service.stored("incoming")) == (False, set())


def test_a_grpc_call_to_a_frozen_service_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(
        messages, "KEEPALIVE", [(k, 500 if k.endswith("_ms") else v) for k, v in messages.KEEPALIVE]
    )
    with Service(tmp_path, "--workers", 0) as service, GrpcCaller(service) as api:
        download = api.download(api.put(bytes(60 << 20)))
        next(download)
        with frozen(service.process.pid), pytest.raises(GraphkilnError) as ending:
            list(download)
    assert ending.value.code == "unavailable"


def test_aborted_and_stalled_downloads_give_back_their_files(tmp_path):
    with (
        Service(tmp_path, "--workers", 0, GRAPHKILN_STALL_SECONDS=2) as service,
        RestCaller(service) as api,
        contextlib.ExitStack() as stalled,
    ):
        digest, address = api.put(bytes(60 << 20)), urlsplit(service.rest_url)
        process = psutil.Process(service.process.pid)
        for number in range(6):
            connection = socket.create_connection((address.hostname, address.port))
            connection.sendall(
                f"GET /v1/blobs/{digest} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
            )
            assert connection.recv(12) == b"HTTP/1.1 200"
            stalled.enter_context(connection)
            if number % 2:
                connection.close()
        eventually(lambda: "/blobs/" not in str(process.open_files()), "no blob is open")


def test_a_store_without_conditional_writes_is_refused(tmp_path):
    class Careless(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("ETag", '"1"')
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        flags = "--store-url", "s3://kiln", "--redis-url", f"unix://{tmp_path}/none"
        line = [*GRAPHKILN, "worker", *flags, "--data-dir", tmp_path]
        variables = environment(AWS_ALLOW_HTTP="true", **variables)
        done = subprocess.run(line, env=variables, capture_output=True, text=True)
        server.shutdown()
    assert (done.returncode, "ignores conditional writes" in done.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["rest_url", "grpc_url"])
def test_a_client_waits_as_long_as_it_is_asked_to(tmp_path, kind, monkeypatch):
    with (
        Service(tmp_path, "--workers", 0, GRAPHKILN_MAX_RATE=1) as service,
        Client(getattr(service, kind)) as client,
    ):
        waits = []
        clock = SimpleNamespace(
            monotonic=lambda: 0, sleep=lambda s: time.sleep(waits.append(s) or 1)
        )
        monkeypatch.setattr("graphkiln.client.transport.time", clock)
        while not waits:
            client.targets()
    assert min(waits) >= 1
