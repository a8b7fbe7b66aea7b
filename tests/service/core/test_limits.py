import re
import uuid

import numpy as np
import onnx
import pytest

from graphkiln import Client, GraphkilnError
from tests.graphs import parse
from tests.service import models
from tests.service.callers import GrpcCaller, RestCaller, digest_of
from tests.service.harness import Service

LIMITS = {"UPLOAD": "100kB", "QUEUE": 2, "NODES": 100, "NESTING": 3, "TENSOR_SIZE": "1MB"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    variables = {f"GRAPHKILN_MAX_{name}": value for name, value in LIMITS.items()}
    with Service(tmp_path_factory.mktemp("limits"), **variables) as service:
        yield service


def test_an_upload_is_limited_however_it_comes(api, service):
    data = uuid.uuid4().bytes * 4000
    api.upload_part(digest_of(2 * data), 0, len(data), [data])
    for upload in (
        lambda: api.put(2 * data),
        lambda: api.upload_part(digest_of(2 * data), 1, len(data), [data]),
    ):
        with pytest.raises(GraphkilnError, match=r"100,000 bytes \(GRAPHKILN_MAX_UPLOAD\)"):
            upload()
    answer = service.http.post("/v1/compilations", files={"model": ("m", 2 * data)})
    assert (answer.status_code, service.stored("incoming")) == (413, set())


def calling(depth, width):
    """Each function calls the next `width` times."""
    header = '<domain: "l", opset_import: ["" : 18, "l" : 1]>'
    functions = [f"{header} f0 (v0) => (v1) {{ v1 = Sin(v0) }}"]
    for level in range(1, depth):
        calls = " ".join(f"v{i + 1} = l.f{level - 1}(v{i})" for i in range(width))
        functions.append(f"{header} f{level} (v0) => (v{width}) {{ {calls} }}")
    main = f"g (float[2] x) => (float[2] y) {{ y = l.f{depth - 1}(x) }}"
    return parse(f'<ir_version: 9, opset_import: ["" : 18, "l" : 1]> {main} {" ".join(functions)}')


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (calling(40, 2), {}, "549,755,813,888 nodes.*MAX_NODES"),
        (calling(4, 1), {}, "4 deep.*MAX_NESTING"),
        (parse("g (float[1000,1000] x) => (float[?,?] y) { y = Sin(x) }"), {}, "'x'.*TENSOR_SIZE"),
        (
            parse("g (float[n] x) => (float[n] y) { y = Sin(x) }"),
            {"test_shapes": {"x": [10**6]}},
            "4,000,000",
        ),
    ],
)
def test_a_model_over_a_limit_is_refused_by_name(service, model, options, cause):
    with RestCaller(service) as api:
        error = api.compile(model.SerializeToString(), **options).error
        assert re.search(cause, error.message)
        assert error.code == "too_large"
        assert api.compile(calling(3, 2).SerializeToString()).state == "succeeded"


def test_a_node_that_names_a_file_is_refused(service):
    model = parse("g (float[2] x) => (float[2] y) { y = Sin(x) }")
    settings = {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": "other.bin"}
    model.graph.node[0].CopyFrom(onnx.helper.make_node("EPContext", ["x"], ["y"], **settings))
    with RestCaller(service) as api:
        error = api.compile(model.SerializeToString()).error
    assert (error.code, "EPContext" in error.message) == ("unsupported_model", True)


def test_a_full_queue_refuses_new_jobs_but_not_joins(api, service):
    with api.busy():
        queued = api.request(models.small())
        first = api.submit(queued)
        with pytest.raises(GraphkilnError, match="GRAPHKILN_MAX_QUEUE") as refusal:
            api.submit(api.request(models.small()))
        assert (refusal.value.code, api.submit(queued).cache) == ("queue_full", "joined")
        assert service.metric("graphkiln_queue_depth") == 2
    assert api.get(first.id, 100).state == "succeeded"
    assert service.metric("graphkiln_queue_depth") == 0
    assert service.metric("graphkiln_stage_seconds_count", stage="load") > 0
    assert service.metric("graphkiln_stage_seconds_sum", stage="load") > 0


def test_the_rate_of_requests_is_limited_with_a_hint(tmp_path):
    with Service(tmp_path, store="embedded", GRAPHKILN_MAX_RATE=1) as service:
        answers = [service.http.get("/v1/targets") for _ in range(20)]
        refused = next(answer for answer in answers if answer.status_code == 429)
        assert (answers[0].status_code, refused.headers["retry-after"]) == (200, "1")
        assert "GRAPHKILN_MAX_RATE" in refused.json()["detail"]
        assert service.http.get("/readyz").status_code == 200
        with GrpcCaller(service) as api, pytest.raises(GraphkilnError, match="MAX_RATE"):
            [api.targets() for _ in range(20)]


def test_a_client_waits_out_the_rate_limit(tmp_path):
    (model := tmp_path / "m.onnx").write_bytes(models.small())
    samples = [{"x": np.full((1, 4), n, "f")} for n in range(1, 5)]
    with (
        Service(tmp_path / "data", GRAPHKILN_MAX_RATE=4) as service,
        Client(service.rest_url) as client,
    ):
        assert (
            client.compile(model, tmp_path / "o.onnx", samples=samples).summary.verdict
            == "verified"
        )
        assert service.metric("graphkiln_request_errors_total", code="rate_limited") > 0
