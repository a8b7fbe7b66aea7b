"""What a caller sees while Redis, the disk, the network or a worker fails."""

import contextlib
import os
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest

import graphkiln
from graphkiln import Client, GraphkilnError
from graphkiln.client import transfers
from graphkiln.protocol.stubs import compiler_pb2 as pb
from tests.graphs import write
from tests.service import models
from tests.service.callers import WAIT, GrpcCaller, RestCaller
from tests.service.harness import Service, all_exit, eventually

each_url = pytest.mark.parametrize("kind", ["rest_url", "grpc_url"])


def heavy(path):
    """A model of 6 MB that no other test has."""
    weights = np.random.default_rng().random((8, 200_000), "f")
    return write(path, "g (float[1,8] x) => (float[1,?] y) { y = MatMul(x, w) }", w=weights)


def test_callers_get_a_hint_while_redis_is_away_and_jobs_finish(tmp_path):
    with Service(tmp_path) as service, RestCaller(service) as api, GrpcCaller(service) as rpc:
        blocker, accepted = api.start_endless(), api.submit(api.request(models.small()))
        (redis,) = service.find("redis-server")
        redis.kill()
        all_exit([redis])
        answer = service.http.get(f"/v1/compilations/{accepted.id}")
        with pytest.raises(grpc.RpcError) as refusal:
            rpc._stub.GetCompilation(pb.GetCompilationRequest(id=accepted.id))
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
        assert dict(refusal.value.trailing_metadata())["retry-after"] == "1"
        with Client(service.rest_url) as client:
            assert client.cache().blobs == 2
        eventually(
            lambda: service.http.post(f"/v1/compilations/{blocker.id}/cancel").is_success,
            "it is back",
        )
        assert api.get(accepted.id, WAIT).state == "succeeded"


def test_a_client_whose_job_is_flushed_gets_its_result(cluster, tmp_path):
    redis, serve, work = cluster
    service, _ = serve(), work()
    (model := tmp_path / "m.onnx").write_bytes(models.small())
    with (
        RestCaller(service) as api,
        Client(service.grpc_url) as client,
        ThreadPoolExecutor() as pool,
    ):
        blocker = api.start_endless()
        result = pool.submit(client.compile, model, tmp_path / "out")
        eventually(lambda: service.metric("graphkiln_queue_depth") == 2, "the job waits")
        redis.flushall()
        api.cancel(blocker.id)
        assert result.result().summary.verdict == "verified"


@each_url
@pytest.mark.parametrize("name", ["report.json", "model.onnx"], ids=["small", "large"])
def test_a_damaged_result_is_compiled_again(services, tmp_path, kind, name):
    service, model = services("redis"), heavy(tmp_path / "m.onnx")
    with Client(getattr(service, kind)) as client:
        path = service.blob_path(client.compile(model, tmp_path / "a").compilation.files[name])
        path.write_bytes(path.read_bytes()[::-1])
        assert client.compile(model, tmp_path / "b").compilation.cache == "miss"
    assert graphkiln.verify(model, tmp_path / "b")


def test_a_disk_that_takes_no_more_leaves_nothing_partial(tmp_path):
    with Service(tmp_path) as service, RestCaller(service) as api:
        resource.prlimit(
            service.process.pid, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY)
        )
        answer = service.http.post("/v1/compilations", files={"model": ("m", os.urandom(20 << 20))})
        assert (answer.status_code, "storage" in answer.json()["detail"]) == (503, True)
        eventually(lambda: not service.stored("incoming"), "the upload has gone")
        assert service.stored("blobs") == set()
        assert api.compile(models.small()).state == "succeeded"


def test_sigterm_lets_a_running_compile_finish(cluster):
    _, serve, work = cluster
    service, worker = serve(), work(GRAPHKILN_DRAIN_SECONDS=100)
    with RestCaller(service) as api:
        running = api.submit(api.request(models.slow()))
        (child,) = eventually(worker.compile_processes, "it compiles")
        child.suspend()
        waiting = api.submit(api.request(models.small()))
        worker.process.send_signal(signal.SIGTERM)
        worker.wait_for("draining")
        child.resume()
        assert worker.process.wait(100) == 0
        assert [api.get(each.id).state for each in (running, waiting)] == ["succeeded", "queued"]


@each_url
def test_a_deadline_ends_the_call_and_the_compile(services, tmp_path, kind):
    service = services("redis")
    (model := tmp_path / "m.onnx").write_bytes(models.endless())
    with Client(getattr(service, kind), timeout=3) as client, pytest.raises(GraphkilnError) as late:
        client.compile(model, tmp_path / "out")
    assert (late.value.code, service.metric("graphkiln_queue_depth")) == ("deadline_exceeded", 0)


@contextlib.contextmanager
def breaking(url, limit):
    """A relay to our service that cuts each connection once `limit` bytes have gone one way."""
    parts, totals = urlsplit(url), [0, 0]

    def pump(source, sink, way):
        passed = 0
        with contextlib.suppress(OSError):
            while passed < limit and (data := source.recv(1 << 16)):
                passed, totals[way] = passed + len(data), totals[way] + len(data)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection((parts.hostname, parts.port))
                for way in (0, 1):
                    threading.Thread(
                        target=pump, args=(ends[way], ends[1 - way], way), daemon=True
                    ).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"{parts.scheme}://127.0.0.1:{listener.getsockname()[1]}", totals
        listener.shutdown(socket.SHUT_RDWR)


@each_url
def test_transfers_go_on_where_they_broke(services, tmp_path, kind, monkeypatch):
    """No connection lasts for a whole file, so starting again would never end."""
    service, model = services("redis"), heavy(tmp_path / "m.onnx")
    monkeypatch.setattr(transfers, "PART_BYTES", 1 << 20)
    with breaking(getattr(service, kind), 4 << 20) as (url, totals), Client(url) as client:
        client.compile(model, tmp_path / "out.onnx")
    assert graphkiln.verify(model, tmp_path / "out.onnx")
    assert all(model.stat().st_size < total < 2 * model.stat().st_size for total in totals)
    assert service.stored("parts") == set()


@pytest.mark.exhaustive
def test_a_long_outage_of_redis_does_not_start_a_running_job_again(cluster):
    redis, serve, work = cluster
    service, workers, server = serve(), [work(), work()], redis.info()["process_id"]
    with RestCaller(service) as api:
        api.start_endless()
        os.kill(server, signal.SIGSTOP)
        time.sleep(10)  # Longer than the lease and than a heartbeat lasts.
        os.kill(server, signal.SIGCONT)
        time.sleep(7)
        assert api.compile(models.small()).state == "succeeded"
    assert sum(len(worker.compile_processes()) for worker in workers) == 1
    assert service.metric("graphkiln_attempts_total") == 2
