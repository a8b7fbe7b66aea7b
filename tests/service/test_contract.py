"""What the API promises, on real Redis and the embedded store, over REST and gRPC."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graphkiln import GraphkilnError, targets
from graphkiln.protocol.wire import CompileRequest
from graphkiln.version import compiler_version
from tests.service import models
from tests.service.callers import WAIT, digest_of
from tests.service.harness import all_exit, eventually


def refusal(call, *arguments, **details):
    with pytest.raises(GraphkilnError) as caught:
        call(*arguments, **details)
    return caught.value


@pytest.mark.parametrize("size", [0, 10, 12_000_001])
def test_a_blob_comes_back_as_it_was_sent(api, size):
    data = os.urandom(size)
    digest, other = digest_of(data), digest_of(b"never sent")
    api.put(data)
    assert api.find_missing([other, digest]) == [other]
    assert api.fetch(digest) == data
    assert refusal(api.fetch, other).code == "not_found"


def test_content_that_does_not_match_its_digest_is_not_stored(api, service):
    claimed, data = digest_of(os.urandom(8)), os.urandom(8_000_000)
    pieces = [data[start : start + 1_000_000] for start in range(0, len(data), 1_000_000)]
    assert refusal(api.upload, claimed, iter(pieces)).code == "digest_mismatch"
    assert api.find_missing([claimed, digest_of(data)]) == [claimed, digest_of(data)]
    assert not service.stored("incoming")


@pytest.mark.parametrize("digest", ["sha256:abc", "md5:" + "0" * 64, "sha256:" + "A" * 64])
def test_a_malformed_digest_is_refused(api, digest):
    assert refusal(api.upload, digest, iter([b"x"])).code == "invalid_request"
    assert refusal(api.fetch, digest).code == "invalid_request"


def test_a_miss_and_then_a_hit(api, service):
    request = api.request(models.small())
    first = api.submit(request, WAIT)
    attempts = service.metric("graphkiln_attempts_total")
    second = api.submit(request)

    assert (first.state, first.cache, first.error, first.stage) == ("succeeded", "miss", None, None)
    assert (first.summary.verdict, first.summary.nodes_after) == ("verified", 1)
    assert first.summary.target == targets.resolve("cpu").name
    assert {"manifest.json", "model.onnx", "report.json"} < first.files.keys()
    assert all(digest_of(api.fetch(digest)) == digest for digest in first.files.values())
    report = json.loads(api.fetch(first.files["report.json"]))
    assert report["summary"] == first.summary.model_dump(mode="json")

    assert (second.state, second.cache) == ("succeeded", "hit")
    assert (second.files, second.summary) == (first.files, first.summary)
    assert second.id != first.id
    assert [api.get(first.id), api.get(second.id)] == [first, second]
    assert service.metric("graphkiln_attempts_total") == attempts


def test_the_key_follows_the_meaning_of_a_request(api):
    model = models.small()
    api.compile(model)
    assert api.compile(model, verify=True, skip=[], target="cpu").cache == "hit"
    assert api.compile(model, target=targets.resolve("cpu").name).cache == "hit"
    assert api.compile(model, verify=False).cache == "miss"
    assert api.compile(model, samples=[models.sample(x=np.ones((2, 4), "f"))]).cache == "miss"
    graph = api.compile(model, emit="graph")
    assert (graph.cache, set(graph.files)) == ("miss", {"model.onnx", "report.json"})


def test_external_data_is_found_and_is_part_of_the_key(api):
    model = models.external("weights/é 1.bin")
    first = api.compile(model, files={"weights/é 1.bin": models.WEIGHTS.tobytes()})
    second = api.compile(model, files={"weights/é 1.bin": (-models.WEIGHTS).tobytes()})
    assert (first.summary.verdict, second.summary.verdict) == ("verified", "verified")
    assert second.cache == "miss"


def test_identical_requests_in_flight_share_one_compile(api, service):
    request = api.request(models.small())
    with api.busy(), ThreadPoolExecutor(20) as pool:
        attempts = service.metric("graphkiln_attempts_total")
        accepted = list(pool.map(api.submit, [request] * 40))
        assert {compilation.state for compilation in accepted} == {"queued"}
    finished = [api.get(compilation.id, WAIT) for compilation in accepted]

    assert sorted(compilation.cache for compilation in finished) == ["joined"] * 39 + ["miss"]
    assert len({compilation.id for compilation in finished}) == 40
    assert {compilation.state for compilation in finished} == {"succeeded"}
    assert service.metric("graphkiln_attempts_total") == attempts + 1


def test_leaving_a_shared_job_touches_one_id_alone(api):
    request = api.request(models.small())
    with api.busy():
        cancelled, deleted, kept = (api.submit(request) for _ in range(3))
        assert api.cancel(cancelled.id).state == "cancelled"
        assert api.cancel(cancelled.id).state == "cancelled"
        api.delete(cancelled.id)
        api.delete(deleted.id)
        late = api.cancel(api.submit(request).id)
    assert api.get(kept.id, WAIT).state == "succeeded"
    assert (api.get(late.id).state, api.get(late.id).files) == ("cancelled", {})
    assert refusal(api.get, deleted.id).code == "not_found"
    assert api.cancel(kept.id).state == "succeeded"

    api.delete(kept.id)
    assert api.submit(request).cache == "hit"


def test_the_compile_stops_when_nobody_is_left_waiting(api, service):
    request = api.request(models.endless())
    first = api.submit(request)
    eventually(lambda: api.get(first.id).stage not in (None, "fetch"), "it runs")
    second = api.submit(request)
    children = service.compile_processes()
    assert (second.cache, second.state, len(children)) == ("joined", "running", 1)

    api.cancel(first.id)
    assert api.get(second.id, wait=0.3).state == "running"
    api.delete(second.id)
    all_exit(children)

    again = api.submit(request)
    assert again.cache == "miss"
    api.cancel(again.id)


def test_a_waiting_caller_hears_of_a_cancellation(api):
    running = api.start_endless()
    events = api.watch(running.id)
    assert next(events).state == "running"
    api.cancel(running.id)
    assert list(events)[-1].state == "cancelled"


def test_progress_is_streamed_until_the_end(api):
    request = api.request(models.small())
    with api.busy():
        id = api.submit(request).id
        events = api.watch(id)
        assert next(events).state == "queued"
    *progress, last = events
    assert {event.state for event in progress} <= {"running"}
    assert last == api.get(id)
    assert last.state == "succeeded"
    assert list(api.watch(id)) == [last]


def test_an_idempotency_key_makes_a_retry_safe(api):
    request, key = api.request(models.small()), f"deploy:{uuid.uuid4()} *"
    with api.busy():
        first = api.submit(request, idempotency_key=key)
        assert api.submit(request, idempotency_key=key) == first
    finished = api.submit(request, WAIT, key)
    assert (finished.id, finished.cache, finished.state) == (first.id, "miss", "succeeded")

    other = api.request(models.small())
    assert refusal(api.submit, other, idempotency_key=key).code == "idempotency_conflict"
    assert refusal(api.submit, other, idempotency_key="k" * 256).code == "invalid_request"


def test_the_list_is_paged_newest_first(api):
    request = api.request(models.small())
    ids = [api.submit(request, WAIT).id for _ in range(6)]
    api.delete(ids.pop(2))

    first = api.page(3)
    api.submit(request)
    second = api.page(2, first.next_page_token)
    assert [found.id for found in first.compilations + second.compilations] == ids[::-1]
    assert api.page(500).next_page_token is None
    assert refusal(api.page, 501).code == "invalid_request"
    assert refusal(api.page, 3, "nonsense").code == "invalid_request"


@pytest.mark.parametrize("id", ["0" * 32, "nonsense", "a:b*"])
def test_an_unknown_id_is_not_found(api, id):
    for call in (api.get, api.cancel, api.delete, lambda id: list(api.watch(id))):
        assert refusal(call, id).code == "not_found"


def test_blobs_must_be_uploaded_first(api):
    absent = digest_of(os.urandom(8))
    error = refusal(api.submit, CompileRequest(model=api.put(models.small()), samples=[absent]))
    assert error.code == "missing_blob"
    assert absent in error.message


@pytest.mark.parametrize("wait", [-1, 3601])
def test_a_wait_out_of_range_is_refused(api, wait):
    assert refusal(api.submit, api.request(models.small()), wait).code == "invalid_request"


def test_a_result_that_lost_a_file_is_compiled_again(api, service):
    request = api.request(models.small())
    first = api.submit(request, WAIT)
    service.blob_path(first.files["model.onnx"]).unlink()
    second = api.submit(request, WAIT)
    assert (second.state, second.cache) == ("succeeded", "miss")
    assert digest_of(api.fetch(second.files["model.onnx"])) == first.files["model.onnx"]
    assert api.submit(request).cache == "hit"


def test_a_damaged_upload_is_noticed_and_can_be_sent_again(api, service):
    model = models.small()
    request = api.request(model)
    service.blob_path(request.model).write_bytes(models.small())
    assert api.submit(request, WAIT).error.code == "missing_blob"
    assert api.find_missing([request.model]) == [request.model]
    assert api.compile(model).state == "succeeded"


def test_targets_are_those_of_the_worker(api):
    listed = api.targets()
    assert {listed[0].name, listed[-1].name} == {targets.resolve("cpu").name, "cpu:generic"}
    assert {target.name for target in listed} <= {target.name for target in targets.available()}
    assert {(t.workers, t.compiler_version) for t in listed} == {(1, compiler_version())}
    assert listed[0].fingerprint["isa"] == targets.resolve("cpu").fingerprint.isa
    assert api.compile(models.small(), target="cpu:generic").summary.target == "cpu:generic"


def test_native_is_an_option_of_its_own_request(api):
    model = models.small()
    asked = [api.request(model, native=native) for native in (True, False, False)]
    done = [api.submit(request, WAIT) for request in asked]
    assert [(each.state, each.cache) for each in done] == [
        ("succeeded", cache) for cache in ("miss", "miss", "hit")
    ]
