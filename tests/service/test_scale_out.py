"""Two API processes and separate workers, on one Redis and one data folder."""

import os
import signal

import pytest

from graphkiln import GraphkilnError
from graphkiln.protocol.wire import CompileRequest
from tests.service import models
from tests.service.callers import WAIT, GrpcCaller, RestCaller
from tests.service.harness import all_exit, eventually


def test_api_processes_share_jobs_and_results(cluster):
    redis, serve, work = cluster
    service = serve()
    with RestCaller(service) as one, GrpcCaller(serve()) as two:
        request = one.request(models.small())
        assert service.http.get("/readyz").status_code == 503
        with pytest.raises(GraphkilnError, match="no worker is running"):
            one.submit(request)

        work("--target", "cpu:generic")
        with two.busy():
            first, second = one.submit(request), two.submit(request)
        assert (first.cache, second.cache) == ("miss", "joined")
        done = two.get(first.id, WAIT)
        assert (done.summary.target, done.files) == ("cpu:generic", one.get(second.id).files)

        owners = {tuple(key.decode().split(":")[:3]) for key in redis.scan_iter()}
        assert owners == {("graphkiln", "v1", "default"), ("graphkiln", "v1", "_all")}

        running = one.start_endless()
        events = two.watch(running.id)
        next(events)
        redis.flushall()
        one.cancel(running.id)
        assert list(events)[-1].state == "cancelled"
        assert (one.submit(request).cache, one.submit(request).files) == ("hit", done.files)
        eventually(one.targets, "the worker has announced itself again")
        assert one.compile(models.small()).state == "succeeded"

        redis.shutdown(nosave=True)
        refusal = service.http.get("/v1/compilations")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        with pytest.raises(GraphkilnError, match="Redis is unavailable"):
            two.submit(two.request(models.small()))
        assert service.http.get("/healthz").status_code == 200
        assert service.stop() == 0


def test_the_job_of_a_killed_worker_goes_to_another(cluster):
    _, serve, work = cluster
    service, doomed = serve(), work()
    with RestCaller(service) as api:
        running = api.start_endless()
        children = doomed.compile_processes()
        assert len(children) == 1
        doomed.stop(signal.SIGKILL)
        all_exit(children)

        heir = work()
        eventually(heir.compile_processes, "the job runs again")
        eventually(lambda: service.metric("graphkiln_attempts_total") == 2, "it is counted")
        assert api.get(running.id).state == "running"
        # The new worker has swept up after the old.
        assert len(list(service.data_dir.glob("scratch/*"))) == 1


@pytest.mark.exhaustive
def test_a_busy_worker_does_not_hold_a_job_that_an_idle_one_could_run(cluster):
    _, serve, work = cluster
    work()
    with RestCaller(serve()) as api, api.busy() as blocker:
        # Alone, the busy worker is the one to take this from its other queue.
        waiting = api.submit(api.request(models.small(), target="cpu:generic"))
        work("--target", "cpu:generic")
        assert api.get(waiting.id, 30).state == "succeeded"
        assert api.get(blocker.id).state == "running"


@pytest.mark.exhaustive
def test_a_job_waits_for_a_restarting_worker_but_not_for_ever(cluster):
    redis, serve, work = cluster
    with RestCaller(serve(GRAPHKILN_WORKER_GRACE=1)) as api:
        work().stop()
        assert api.targets() == []
        queued = api.submit(api.request(models.small()))
        assert queued.state == "queued"
        worker = work()
        assert api.get(queued.id, WAIT).state == "succeeded"

        running = api.start_endless()
        worker.stop()
        # As if the announcements had expired.
        redis.delete(*redis.keys("*:worker:*"))
        stranded = api.get(running.id, WAIT)
        assert (stranded.state, stranded.error.code) == ("failed", "unavailable")
        with pytest.raises(GraphkilnError, match="no worker is running"):
            api.submit(CompileRequest(model=api.put(models.small())))


def pretending(folder, code):
    """A PYTHONPATH with which every Python process first runs `code`."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(code)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_a_job_outlives_an_upgrade_of_its_workers(cluster, tmp_path):
    redis, serve, work = cluster
    older = "import graphkiln.version as v; v.compiler_version = lambda: '0.0.1'"
    with RestCaller(serve(GRAPHKILN_WORKER_GRACE=1)) as api:
        work(PYTHONPATH=pretending(tmp_path / "older", older)).stop()
        gone, request = redis.keys("*:worker:*"), api.request(models.small())
        queued = api.submit(request)
        work()
        assert api.get(queued.id).state == "queued"
        redis.delete(*gone)  # As if its announcement had expired.
        done = api.get(queued.id, WAIT)
        assert done.state == "succeeded"
        again = api.submit(request)
        assert (again.cache, again.files) == ("hit", done.files)


def test_cpus_that_build_differently_share_no_queue_and_no_result(cluster, tmp_path):
    _, serve, work = cluster
    code = "import graphkiln.runtime.host as host; host.has_feature = lambda name: {}"
    model = models.small()
    for has in (False, True):
        work("--target", "cpu", PYTHONPATH=pretending(tmp_path / str(has), code.format(has)))
        with RestCaller(serve()) as api:
            done = api.submit(api.request(model), WAIT)
            assert (done.state, done.cache) == ("succeeded", "miss")
            offered = api.targets()
    found = [("vnni" in each.fingerprint.get("features", ""), each.workers) for each in offered]
    assert found == [(True, 1), (False, 1)]


@pytest.mark.exhaustive
def test_a_name_is_unverified_once_its_workers_have_too_old_an_onnx_runtime(cluster, tmp_path):
    _, serve, work = cluster
    older = "import onnxruntime; onnxruntime.__version__ = '1.23.1'"
    worker, service = work(), serve()
    with RestCaller(service) as api:
        done = api.submit(api.request(models.small()), WAIT)
    named = service.http.put("/v1/models/m", json={"compilation": done.id}).json()
    assert named["summary"]["verdict"] == "verified"
    worker.stop()
    work(PYTHONPATH=pretending(tmp_path / "older", older))

    def summary():
        return service.http.get("/v1/models/m").json()["summary"]

    eventually(lambda: summary()["verdict"] == "unverified", "the verdict is withdrawn")
    assert "and runs with 1.23.1" in summary()["reason"]
    assert service.http.get("/v2/models/m/ready").status_code == 200
