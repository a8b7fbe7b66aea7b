"""Eviction, purging and forced compiles."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graphkiln import Client, GraphkilnError
from graphkiln.protocol.wire import PruneRequest
from tests.graphs import write
from tests.service import models
from tests.service.callers import WAIT, RestCaller
from tests.service.harness import GRAPHKILN, Service, eventually
from tests.service.test_faults import heavy


def test_the_least_recently_used_goes_first(api):
    api.prune(PruneRequest(max_bytes=0))
    old, new = api.request(models.small()), api.request(models.small())
    assert [api.submit(each, WAIT).cache for each in (old, new, old)] == ["miss", "miss", "hit"]
    usage = api.cache()
    assert (usage.results, usage.models) == (2, 2)
    removed = api.prune(PruneRequest(max_bytes=usage.bytes - 1))
    assert (removed.results, api.cache().bytes) == (1, usage.bytes - removed.bytes)
    assert api.find_missing([old.model, new.model]) == [new.model]
    assert api.submit(old).cache == "hit"


def test_clearing_spares_what_a_job_needs(api, service):
    api.compile(models.small())
    with api.busy():
        waiting = api.submit(api.request(models.small()))
        assert api.prune(PruneRequest(max_bytes=0)).results >= 1
    assert api.get(waiting.id, WAIT).state == "succeeded"
    api.prune(PruneRequest(max_bytes=0))
    assert service.stored("blobs") == service.stored("results") == set()


def test_a_purge_takes_all_of_one_model_and_nothing_of_another(api):
    data, weights = models.external("w.bin"), np.random.default_rng().random((4, 1024), "f")
    shared, own = (models.sample(x=np.random.default_rng().random((n, 4), "f")) for n in (1, 2))
    files = {"w.bin": weights.tobytes()}
    done = api.compile(data, files=files, samples=[shared])
    failed = api.request(data, files=files, samples=[own], keep=["nothing"])
    assert api.submit(failed, WAIT).state == "failed"
    other = api.request(models.small(), samples=[shared])
    api.submit(other, WAIT)
    with api.busy():
        waiting = api.submit(api.request(data, files=files, threads=1))
        assert api.prune(PruneRequest(model=failed.model)).results == 1
        assert api.get(waiting.id).state == "cancelled"
    gone = [*failed.blobs(), done.files["model.onnx.data"], done.files["report.json"]]
    assert set(api.find_missing([*gone, *other.blobs()])) == set(gone)
    assert api.submit(other).cache == "hit"


def test_a_forced_compile_replaces_the_result(api, service):
    request = api.request(models.small())
    first = api.submit(request, WAIT)
    forced = api.submit(request.model_copy(update={"no_cache": True}), WAIT)
    assert (forced.cache, forced.state) == ("miss", "succeeded")
    assert not json.loads(api.fetch(forced.files["report.json"]))["graph_reused"]
    assert first.files != forced.files == api.submit(request).files


def test_the_service_holds_itself_to_its_age_limit(tmp_path):
    variables = {f"GRAPHKILN_CACHE_{k}": v for k, v in {"AGE": 3, "GRACE": 3, "SWEEP": 0.2}.items()}
    with Service(tmp_path, **variables) as service, RestCaller(service) as api:
        assert api.compile(models.small()).state == "succeeded"
        with api.busy():
            eventually(lambda: len(service.stored("blobs")) == 1, "only the running job's is left")
        eventually(lambda: not service.stored("blobs"), "that has gone too")
        assert service.metric("graphkiln_evicted_bytes_total") > 0


def test_the_commands(services, tmp_path):
    def printed(*arguments):
        line = [*GRAPHKILN, *map(str, arguments), "--server", services("redis").rest_url]
        return subprocess.check_output(line, text=True)

    (model := tmp_path / "m.onnx").write_bytes(models.small())
    printed("cache", "clear")
    for flags in ([], ["--no-cache"]):
        assert "miss" in printed("compile", model, "-o", tmp_path / "out", *flags)
    assert json.loads(printed("cache", "--json"))["results"] == 1
    assert "removed  0 results" in printed("cache", "prune", "--max-size", "1GB")
    assert "removed  1 result," in printed("cache", "purge", model)


def test_a_purge_at_any_moment_leaves_nothing(services):
    service = services("redis")
    with RestCaller(service) as api:
        api.prune(PruneRequest(max_bytes=0))
        for step in range(12):
            request = api.request(models.small())
            api.submit(request)
            time.sleep(0.02 * step)
            api.prune(PruneRequest(model=request.model))
        data = models.small()
        again = api.request(data)
        for no_cache in (False, True):  # This also waits for the worker to be done with the others.
            assert api.submit(again.model_copy(update={"no_cache": no_cache}), WAIT).files
        parts = {"model": ("m", data), "files": ("w", b"secret")}
        assert service.http.post(
            "/v1/compilations", files=parts, data={"options": '{"target": "tpu"}'}
        ).is_client_error
        api.prune(PruneRequest(model=again.model))
    assert [service.stored(kind) for kind in ("blobs", "results", "graphs")] == [set()] * 3


def test_a_result_stays_while_it_is_downloaded(tmp_path):
    variables = {
        f"GRAPHKILN_CACHE_{k}": v for k, v in {"SIZE": 1, "GRACE": 3, "SWEEP": 0.2}.items()
    }
    weights = np.random.default_rng().random((8, 1_000_000), "f")
    model = write(
        tmp_path / "m.onnx", "g (float[1,8] x) => (float[1,?] y) { y = MatMul(x, w) }", w=weights
    )
    with Service(tmp_path / "data", **variables) as service, RestCaller(service) as api:
        done, received = api.compile(model.read_bytes()), io.BytesIO()
        with service.http.stream("GET", f"/v1/compilations/{done.id}/bundle.zip") as answer:
            for chunk in answer.iter_bytes(1 << 20):
                received.write(chunk)
                time.sleep(0.15 * (received.tell() < 32 << 20))
        assert sorted(zipfile.ZipFile(received).namelist()) == sorted(done.files)
        eventually(lambda: not service.stored("blobs"), "it is evicted afterwards")


@contextlib.contextmanager
def small_disk(folder):
    """Mounting one takes root."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60m", "small", folder]).returncode:
        pytest.skip("this user cannot mount a disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_disk_that_fills_below_the_limit_gets_room_again(tmp_path):
    variables = {"GRAPHKILN_CACHE_GRACE": 4, "GRAPHKILN_CACHE_SWEEP": 0.2}
    with (
        small_disk(tmp_path),
        Service(tmp_path, **variables) as service,
        RestCaller(service) as api,
    ):
        digests = [api.put(os.urandom(2 << 20)) for _ in range(20)]
        with contextlib.suppress(OSError):
            (tmp_path / "theirs").write_bytes(bytes(60 << 20))
        eventually(lambda: shutil.disk_usage(tmp_path).free >= 6 << 20, "a tenth is free")
        eventually(lambda: service.http.get("/readyz").is_success, "it is ready")
        assert 0 < len(missing := api.find_missing(digests)) < 10
        assert missing == digests[: len(missing)]
        assert api.compile(models.small(), native=False).state == "succeeded"


def test_a_service_starts_on_a_full_disk_and_a_job_gets_the_room_that_it_needs(tmp_path):
    (data := tmp_path / "data").mkdir()
    model = heavy(tmp_path / "m.onnx")
    with small_disk(data):
        with Service(data, "--workers", 0) as service, RestCaller(service) as api:
            for _ in range(24):
                api.put(os.urandom(2 << 20))
            for path in service.stored("blobs"):
                os.utime(path, (hour_ago := time.time() - 3600, hour_ago))
        with contextlib.suppress(OSError):
            (data / "theirs").write_bytes(bytes(60 << 20))
        with Service(data) as service, Client(service.rest_url, timeout=WAIT) as client:
            report = client.compile(model, tmp_path / "out.onnx", measure=False)
        assert report.summary.verdict == "verified"


def test_a_job_that_is_accepted_during_a_clear_keeps_its_files(services):
    service, is_done = services("redis"), threading.Event()

    def clear():
        with RestCaller(service) as other:
            while not is_done.is_set():
                other.prune(PruneRequest(max_bytes=0))

    with RestCaller(service) as api, api.busy(), ThreadPoolExecutor() as pool:
        clearing, accepted = pool.submit(clear), []
        try:
            while len(accepted) < 10:
                with contextlib.suppress(GraphkilnError):  # Its upload was cleared.
                    accepted.append(api.submit(api.request(models.small())))
        finally:
            is_done.set()
            clearing.result()
        assert api.find_missing([each.model for each in accepted]) == []
        for each in accepted:
            api.cancel(each.id)


def test_the_figures_follow_other_processes_and_outlast_redis(cluster):
    redis, serve, work = cluster
    service, _ = serve(), work()
    with RestCaller(service) as one, RestCaller(serve()) as two:

        def check(results):
            sizes = [path.stat().st_size for path in service.stored("blobs")]
            for usage in one.cache(), two.cache():
                assert (usage.results, usage.blobs, usage.bytes) == (
                    results,
                    len(sizes),
                    sum(sizes),
                )

        check(0)
        first, _ = (one.compile(models.small(), native=False) for _ in range(2))
        check(2)
        two.prune(PruneRequest(model=first.model))
        check(1)
        one.put(b"before a flush")
        redis.flushall()
        check(1)
        redis.config_set("min-replicas-to-write", 1)
        one.put(b"while Redis takes no writes")
        redis.config_set("min-replicas-to-write", 0)
        eventually(lambda: one.cache() == two.cache(), "the other has heard of it")
        check(1)
