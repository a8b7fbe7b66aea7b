"""An accepted job ends in its result, whatever Redis loses, and tenants take turns."""

import contextlib
import itertools
import os
import signal
import subprocess
import time

import pytest

from graphkiln import GraphkilnError
from graphkiln.client.rest import RestTransport
from graphkiln.client.transport import Link
from graphkiln.protocol.wire import CompileRequest, PruneRequest
from tests.service import models
from tests.service.callers import WAIT, GrpcCaller, RestCaller
from tests.service.harness import GRAPHKILN, Service, all_exit, environment, eventually, is_running

QUICK = {"measure": False, "native": False}


def test_every_kind_of_compilation_outlasts_a_flush(cluster):
    redis, serve, work = cluster
    service, worker = serve(), work()
    with RestCaller(service) as api, GrpcCaller(service) as rpc:
        request = api.request(models.small(), **QUICK)
        done, hit = api.submit(request, WAIT), api.submit(request)
        forced = api.submit(request.model_copy(update={"no_cache": True}), WAIT)
        deleted, failed = api.submit(request), api.compile(models.cyclic())
        api.delete(deleted.id)
        running = api.start_endless()
        (child,) = worker.compile_processes()
        waiting = api.request(models.small(), **QUICK).model_copy(update={"label": "mine"})
        queued, joined = api.submit(waiting, idempotency_key="once"), api.submit(waiting)
        cancelled = api.cancel(api.submit(api.request(models.small())).id)

        redis.flushall()
        assert api.submit(waiting, idempotency_key="once").id == queued.id
        assert (api.submit(request).cache, api.get(done.id)) == ("hit", done)
        assert (api.get(forced.id), api.get(failed.id)) == (forced, failed)
        assert rpc.get(hit.id).files == forced.files
        assert (api.get(cancelled.id), api.get(queued.id)) == (cancelled, queued)
        with pytest.raises(GraphkilnError, match="no compilation"):
            api.get(deleted.id)
        listed = {each.id for each in api.page().compilations}
        assert listed >= {each.id for each in (done, failed, running, queued, joined, cancelled)}
        assert worker.compile_processes() == [child]

        api.cancel(running.id)
        first, second = api.get(queued.id, WAIT), api.get(joined.id, WAIT)
        assert (first.state, first.label, second.cache) == ("succeeded", "mine", "joined")
        assert first.files == second.files


def test_a_purge_after_a_flush_stops_the_compile_that_another_request_began(cluster):
    redis, serve, work = cluster
    service, worker = serve(), work()
    with RestCaller(service) as api:
        first = api.start_endless()
        joined = api.submit(CompileRequest(model=first.model))
        api.cancel(first.id)
        (child,) = worker.compile_processes()
        redis.flushall()
        eventually(lambda: api.get(joined.id).state == "running", "the worker has it again")
        api.prune(PruneRequest(model=first.model))
        assert (is_running(child), api.get(joined.id).state) == (False, "cancelled")


def test_an_ending_that_only_the_list_has_shown_is_written_down(services):
    service = services("redis")
    with RestCaller(service) as api:
        id = api.submit(api.request(models.cyclic())).id
        eventually(lambda: api.page(1).compilations[0].state == "failed", "it is listed so")
    assert f"{id}.json" in {path.name for path in service.stored("ended")}


def test_a_damaged_record_holds_up_no_other(cluster):
    redis, serve, work = cluster
    service = serve()
    work("--target", "cpu:generic").stop()
    with RestCaller(service) as api:
        bad, good = (api.submit(api.request(models.small())).id for _ in range(2))
        redis.hset(f"graphkiln:v1:default:compilation:{bad}", "outcome", "{")
        lost = f"graphkiln:v1:default:compilation:{good}"
        redis.delete(lost, "graphkiln:v1:_all:settling")
        eventually(lambda: redis.exists(lost), "it is put back")


@pytest.mark.exhaustive
def test_older_data_undoes_no_cancel_or_deletion_and_a_frozen_redis_is_replaced(tmp_path):
    with Service(tmp_path, GRAPHKILN_WORKER_GRACE=1) as service, RestCaller(service) as api:
        deleted, cancelled = api.compile(models.small(), **QUICK), api.start_endless()
        queued = api.submit(api.request(models.endless()))
        (file,) = tmp_path.glob("redis/**/appendonly*.incr.aof")
        size = file.stat().st_size
        api.delete(deleted.id)
        api.cancel(cancelled.id)
        (redis,) = service.find("redis-server")
        redis.suspend()
        os.truncate(file, size)
        all_exit([redis])

        def states():
            found = (
                service.http.get(f"/v1/compilations/{c.id}") for c in (deleted, cancelled, queued)
            )
            return [each.json().get("state", each.status_code) for each in found]

        eventually(lambda: states() == [404, "cancelled", "running"], "all is as it was told")


@pytest.mark.parametrize(
    "lost",
    [
        "*",
        *(
            pytest.param(keys, marks=pytest.mark.exhaustive)
            for keys in ("*:queue:*:stream", "*:job:*", "*:backlog:*")
        ),
    ],
)
def test_a_job_ends_though_nobody_asks_and_redis_has_lost_keys(cluster, lost):
    redis, serve, work = cluster
    service = serve()
    work("--target", "cpu:generic").stop()
    with RestCaller(service) as api:
        requests = [api.request(models.small(), **QUICK) for _ in range(3)]
        ids = [api.submit(request).id for request in requests]
        # The second would otherwise expire within a minute.
        redis.delete(*redis.keys(lost), "graphkiln:v1:_all:settling")
        work("--target", "cpu:generic")
        eventually(lambda: len(service.stored("results")) == 3, "all are compiled")
        assert [api.get(id, WAIT).state for id in ids] == ["succeeded"] * 3


@pytest.mark.parametrize("store", ["embedded", pytest.param("redis", marks=pytest.mark.exhaustive)])
def test_jobs_and_ids_outlast_a_kill_with_no_redis_or_a_damaged_one(tmp_path, store):
    with Service(tmp_path, store=store) as service, RestCaller(service) as api:
        done, blocker = api.compile(models.small(), **QUICK), api.start_endless()
        queued = api.submit(api.request(models.small(), **QUICK))
        service.stop(signal.SIGKILL)
    for path in tmp_path.glob("redis/**/appendonly*.incr.aof"):
        path.write_bytes(b"garbage" + path.read_bytes())
    with Service(tmp_path, store=store) as service, RestCaller(service) as api:
        assert api.get(done.id) == done
        assert api.cancel(blocker.id).state == "cancelled"
        assert api.get(queued.id, WAIT).state == "succeeded"
        assert "looked after" not in service.output
    assert bool(list(tmp_path.glob("redis/damaged-*/appendonly*"))) == (store == "redis")


def test_a_result_is_served_without_workers_and_without_redis(cluster):
    redis, serve, work = cluster
    service, worker = serve(), work()
    with RestCaller(service) as api:
        request = api.request(models.small(), **QUICK)
        done = api.submit(request, WAIT)
        worker.stop()
        redis.flushall()
        time.sleep(1)  # For which the API trusts what it has read of the workers.
        assert api.submit(request).files == done.files
        with pytest.raises(GraphkilnError, match="no worker is running"):
            api.submit(api.request(models.small()))
        redis.shutdown(nosave=True)
        hit = api.submit(request)
        assert (hit.cache, api.get(hit.id), api.get(done.id)) == ("hit", hit, done)
        assert service.http.get(f"/v1/compilations/{hit.id}/bundle.zip").is_success


@pytest.mark.parametrize("told", ["from Redis", "while Redis hangs"])
def test_an_ending_stands_though_redis_is_behind(cluster, told):
    redis, serve, work = cluster
    service, worker = serve(), work()
    with RestCaller(service) as api, GrpcCaller(service) as rpc:
        request = api.request(models.small(), **QUICK)
        id = api.submit(request, idempotency_key="once").id
        record, job = (f"graphkiln:v1:default:{kind}:{id}" for kind in ("compilation", "job"))
        eventually(lambda: redis.hget(job, "state") == b"succeeded", "it is compiled")
        worker.stop()

        def fall_behind():
            redis.hdel(record, "outcome", "written")
            redis.hdel(job, "outcome")
            redis.hset(job, "state", "running")

        if told == "while Redis hangs":
            fall_behind()
            redis.client_pause(3000)
        done = api.get(id)
        assert done.state == "succeeded"
        for ask in (
            api.get,
            api.cancel,
            lambda id: next(iter(rpc.watch(id))),
            lambda _: api.page().compilations[0],
            lambda _: api.submit(request, idempotency_key="once"),
        ):
            fall_behind()
            assert ask(id) == done
        fall_behind()
        assert service.http.get(f"/v1/compilations/{id}/bundle.zip").is_success

        fall_behind()
        redis.hset(job, mapping={"state": "failed", "outcome": '{"state": "failed"}'})
        assert [api.get(id), api.get(id)] == [done, done]


@pytest.mark.parametrize("state", ["queued", "failed"])
def test_a_deletion_stands_though_redis_is_behind(cluster, state):
    redis, serve, work = cluster
    service, _ = serve(), work()
    with RestCaller(service) as api, contextlib.ExitStack() as held:
        if state == "queued":
            held.enter_context(api.busy())
        request = api.request(models.cyclic())
        first = api.submit(request, WAIT * (state == "failed"), idempotency_key="once")
        assert first.state == state
        keys = [f"graphkiln:v1:default:{kind}:{first.id}" for kind in ("compilation", "job")]
        keys += [*redis.keys("*:compilations"), *redis.keys("*:idempotency:*")]
        older = {key: redis.dump(key) for key in keys}
        api.delete(first.id)

        def fall_behind():
            redis.delete(*redis.keys("*:deleted:*"))
            for key, value in older.items():
                redis.restore(key, 0, value, replace=True)

        for path in "", "/bundle.zip":
            fall_behind()
            assert service.http.get(f"/v1/compilations/{first.id}{path}").status_code == 404
        fall_behind()
        assert first.id not in [each.id for each in api.page().compilations]
        fall_behind()
        again = api.submit(request, idempotency_key="once")
        assert api.get(again.id).id != first.id


def test_an_ending_that_the_store_has_refused_is_soon_written(cluster):
    redis, serve, work = cluster
    service = serve()
    work("--target", "cpu:generic").stop()
    with RestCaller(service) as api:
        id = api.submit(api.request(models.small())).id
        redis.set("graphkiln:v1:_all:settling", "1")  # No round comes by turn.
        (accepted,) = service.stored("accepted")
        (obstacle := accepted.parent.with_name("ended")).symlink_to("nowhere")
        assert api.cancel(id).state == "cancelled"
        obstacle.unlink()
        eventually(lambda: service.stored("ended"), "it is written down")


class TenantCaller(RestCaller):
    def __init__(self, service, tenant):
        line = [*GRAPHKILN, "keys", "add", tenant, "--data-dir", service.data_dir]
        key = subprocess.check_output(line, env=environment(), text=True).strip()
        RestTransport.__init__(self, service.rest_url, Link(api_key=key))


def test_a_backlog_keeps_every_worker_busy_and_another_tenant_goes_next(cluster):
    _, serve, work = cluster
    service, workers = serve(), [work() for _ in range(2)]
    with TenantCaller(service, "busy") as busy, TenantCaller(service, "other") as other:
        targets = itertools.cycle(each.name for each in busy.targets())
        backlog = [
            busy.submit(busy.request(models.endless(), target=next(targets))) for _ in range(8)
        ]
        eventually(lambda: all(w.compile_processes() for w in workers), "both compile")
        waiting = other.submit(other.request(models.small(), **QUICK))
        for each in backlog[:2]:
            busy.cancel(each.id)
        assert other.get(waiting.id, WAIT).state == "succeeded"
        states = ["cancelled"] * 2 + ["running"] * 2 + ["queued"] * 4
        eventually(lambda: [busy.get(each.id).state for each in backlog] == states, "it goes on")
