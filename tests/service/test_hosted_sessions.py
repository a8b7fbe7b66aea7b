"""Hosted sessions under load and faults, and what they make of values that are no plain tensors."""

import contextlib
import gzip
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc

from graphkiln.runtime.manifest import MANIFEST
from graphkiln_workers.hosting.protocol import MAX_RUNS
from tests.graphs import parse
from tests.service import models
from tests.service.callers import RestCaller
from tests.service.harness import Service, all_exit, eventually, is_running
from tests.service.test_hosting import RUNNER, Triton, X, data, host, post, scaled

# It takes as many steps as its input says.
LOOP = """g (float[1] x) => (float[1] y) <bool go = {1}> { n = Cast<to = 7>(x)
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
        d = Identity(c) w = Neg(v) }> }"""
SHORT, ENDLESS = np.array([2], "f"), np.array([1e15], "f")
QUICK = {"native": False, "threads": 1}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("sessions")) as running:
        host(running, "loop", LOOP, samples=[models.sample(x=SHORT)], **QUICK)
        host(
            running,
            "any",
            "g (float[] x) => (float[] y) { y = Neg(x) }",
            **QUICK,
            samples=[models.sample(x=X)],
        )
        yield running
        assert "Traceback" not in running.output


@pytest.fixture(params=["http", "grpc"])
def triton(service, request):
    with contextlib.closing((made := Triton(service, request.param)).client):
        yield made


def runner_of(service, name):
    """The process of a model, which is the one that has its manifest."""
    assert service.http.get(f"/v2/models/{name}/ready").is_success
    manifest = service.blob_path(service.http.get(f"/v1/models/{name}").json()["files"][MANIFEST])
    (runner,) = (
        each
        for each in service.find(RUNNER)
        if Path(each.cmdline()[-1], MANIFEST).read_bytes() == manifest.read_bytes()
    )
    return runner


def runs_in(runner):
    """How many of its threads are computing."""
    before = {each.id: each.user_time for each in runner.threads()}
    time.sleep(0.3)
    return sum(each.user_time > before.get(each.id, 0) for each in runner.threads())


@contextlib.contextmanager
def rest_call(service, model, x):
    """Send a request, and hang up on leaving."""
    tensor = {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": x.tolist()}
    address = service.rest_url.partition("://")[2]
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request("POST", f"/v2/models/{model}/infer", json.dumps({"inputs": [tensor]}))
        yield connection


@contextlib.contextmanager
def grpc_call(service, model, x):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=x.shape)
    with grpc.insecure_channel(service.grpc_url.partition("://")[2]) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(request)
        yield call
        call.cancel()


@pytest.mark.parametrize("call", [rest_call, grpc_call])
def test_a_short_request_passes_a_long_one_which_ends_with_its_caller(service, call):
    runner = runner_of(service, "loop")
    with call(service, "loop", ENDLESS):
        eventually(lambda: runs_in(runner) == 1, "it runs")
        assert data(post(service, "loop", SHORT)) == [2]
    eventually(lambda: runs_in(runner) == 0, "it is stopped")
    assert runner_of(service, "loop") == runner


def test_requests_beyond_the_bound_wait_and_are_dropped_with_their_callers(service):
    runner = runner_of(service, "loop")
    with contextlib.ExitStack() as blockers:
        for _ in range(MAX_RUNS):
            blockers.enter_context(rest_call(service, "loop", ENDLESS))
        eventually(lambda: runs_in(runner) == MAX_RUNS, "every place is taken")
        read = runner.io_counters().read_chars
        with rest_call(service, "loop", ENDLESS), grpc_call(service, "loop", ENDLESS):
            assert runs_in(runner) <= MAX_RUNS
        with rest_call(service, "loop", SHORT) as patient:
            assert runs_in(runner) <= MAX_RUNS
            assert runner.io_counters().read_chars == read
            blockers.close()
            assert json.load(patient.getresponse())["outputs"][0]["data"] == [2]
    eventually(lambda: runs_in(runner) == 0, "nothing runs")
    assert is_running(runner)


def test_each_caller_of_a_native_session_gets_its_own_answer(service):
    weights = np.random.default_rng(0).normal(size=(4, 256)).astype("f")
    graph = "g (float[n, 4] x) => (float[n, 256] y) { t = MatMul(x, w)  y = Tanh(t) }"
    host(service, "native", parse(graph, w=weights).SerializeToString())
    feeds = [np.full((1 + 20 * k, 4), k / 16, "f") for k in range(2 * MAX_RUNS)]

    def infer(x):
        return data(post(service, "native", x))

    with ThreadPoolExecutor(len(feeds)) as pool:
        assert list(pool.map(infer, feeds)) == [infer(x) for x in feeds]


def test_a_frozen_session_is_replaced(service):
    runner = runner_of(service, "loop")
    runner.suspend()
    assert data(post(service, "loop", SHORT)) == [2]
    all_exit([runner])


def test_a_run_that_will_not_stop_is_killed(service):
    # So wide a window makes one operator take hours, in little memory.
    pool = """g (float[1, 1, n] x) => (float[1, 1, m] y) {
        y = LpPool<kernel_shape = [200000], pads = [199999, 0]>(x) }"""
    host(service, "stubborn", pool, samples=[models.sample(x=np.ones((1, 1, 1), "f"))], **QUICK)
    runner = runner_of(service, "stubborn")
    spent = runner.cpu_times().user
    with grpc_call(service, "stubborn", np.ones((1, 1, 2_000_000), "f")):
        eventually(lambda: runner.cpu_times().user > spent + 0.3, "it is in the operator")
    all_exit([runner])
    assert data(post(service, "stubborn", np.ones((1, 1, 1), "f"))) == [1]


@pytest.mark.exhaustive
def test_runs_that_fit_in_memory_only_alone_take_turns(tmp_path):
    # It holds 120 MB for as many steps as its input says.
    graph = """g (float[1] x) => (float[1] y) <bool go = {1}, int64[1] most = {30000000}> {
        n = Cast<to = 7>(x) square = Mul(n, n) size = Min(square, most) wide = Expand(x, size)
        z = Loop(n, go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c) w = Neg(v) }>
        at = Cast<to = 7>(z) y = Gather(wide, at) }"""
    with Service(tmp_path, GRAPHKILN_SESSION_MEMORY="280MB") as service:
        host(service, "m", graph, samples=[models.sample(x=SHORT)], **QUICK)
        runner, x = runner_of(service, "m"), np.array([500_000], "f")
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda _: data(post(service, "m", x)), range(3))) == [[x[0]]] * 3
        assert not is_running(runner)


@pytest.fixture(scope="module")
def structured(service):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 3]>
        g (float[n, 4] x) => (seq(map(string, float)) named, seq(map(int64, float)) numbered,
                              seq(float[]) s, float total, float[n, 4] "s.shapes") {
            named = ai.onnx.ml.ZipMap<classlabels_strings = ["d", "c", "b", "é"]>(x)
            numbered = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 3, 5, 7]>(x)
            total = ReduceSum<keepdims = 0>(x)
            s = SequenceConstruct(x, total)
            "s.shapes" = Neg(x)
        }""")
    return host(service, "structured", model.SerializeToString(), **QUICK).name


def test_maps_and_sequences_are_pairs_of_tensors(triton, structured):
    x = np.arange(8, dtype="f").reshape(2, 4)
    result = triton.infer(structured, {"x": x})
    for name, labels in ("named", [b"d", b"c", b"b", "é".encode()]), ("numbered", [1, 3, 5, 7]):
        keys = result.as_numpy(f"{name}.keys").tolist()
        maps = [dict(zip(keys, row, strict=True)) for row in result.as_numpy(name)]
        assert maps == [dict(zip(labels, row, strict=True)) for row in x]
    assert result.as_numpy("s").tolist() == [*range(8), 28]
    assert result.as_numpy("s.shapes_").tolist() == [[2, 4], [-1, -1]]
    np.testing.assert_array_equal(result.as_numpy("s.shapes"), -x)
    assert triton.infer(structured, {"x": x}, ["named.keys"]).as_numpy("named") is None
    assert triton.infer(structured, {"x": x[:0]}).as_numpy("numbered").shape == (0, 0)


def test_maps_and_sequences_in_json(service, structured):
    outputs = {each["name"]: each["data"] for each in post(service, structured).json()["outputs"]}
    named = dict(zip(outputs["named.keys"], outputs["named"], strict=True))
    assert named == {"d": -1, "c": 2, "b": -3, "é": 4}
    assert (outputs["numbered.keys"], outputs["s.shapes_"]) == ([1, 3, 5, 7], [1, 4, -1, -1])


def test_metadata_has_the_pairs_and_tells_scalars_from_unknown_ranks(triton, structured):
    def described(model, side):
        as_json = {} if triton.module is tritonclient.http else {"as_json": True}
        ends = triton.client.get_model_metadata(model, **as_json)[side]
        return [(e["name"], e["datatype"], list(map(int, e.get("shape", [])))) for e in ends]

    assert described(structured, "outputs") == [
        ("total", "FP32", []),
        ("s.shapes", "FP32", [-1, 4]),
        ("named", "FP32", [-1, -1]),
        ("named.keys", "BYTES", [-1]),
        ("numbered", "FP32", [-1, -1]),
        ("numbered.keys", "INT64", [-1]),
        ("s", "FP32", [-1]),
        ("s.shapes_", "INT64", [-1, -1]),
    ]
    assert described("any", "inputs") == [("x", "FP32", [-1])]
    assert described("any", "outputs") == [("y", "FP32", [-1])]
    np.testing.assert_array_equal(triton.infer("any", {"x": X}).as_numpy("y"), -X, strict=True)


def body_of(elements, count):
    return b'{"inputs":[{"name":"x","datatype":"FP32","shape":[%d],"data":[%b]}]}' % (
        count,
        elements,
    )


@pytest.mark.parametrize("repeats", [1, 10_000])
@pytest.mark.parametrize("words", [b"NaN,Infinity,-Infinity,1", b'"NaN","Infinity","-Infinity",1'])
def test_numbers_that_json_lacks_are_strings(service, words, repeats):
    body = body_of(b",".join([words] * repeats), 4 * repeats)
    answer = service.http.post("/v2/models/any/infer", content=body)
    (y,) = json.loads(answer.text, parse_constant=pytest.fail)["outputs"]
    assert y["data"] == ["NaN", "-Infinity", "Infinity", -1] * repeats
    read = tritonclient.http.InferResult.from_response_body(answer.content).as_numpy("y")
    np.testing.assert_array_equal(read, [np.nan, -np.inf, np.inf, -1] * repeats)


def test_large_json_costs_the_api_process_little_more_than_its_size(service):
    def peak():
        status = Path(f"/proc/{service.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    count = 4_000_000
    body, before = body_of(b",".join([b"0.25"] * count), count), peak()
    for content, headers in (body, {}), (gzip.compress(body, 1), {"Content-Encoding": "gzip"}):
        answer = service.http.post("/v2/models/any/infer", content=content, headers=headers)
        assert answer.content.endswith(b"[" + b",".join([b"-0.25"] * count) + b"]}]}")
    assert peak() - before < 3 * (len(body) + len(answer.content))


@pytest.mark.parametrize("kind", [MANIFEST, "session/"])
def test_the_advice_for_a_damaged_file_brings_a_name_back(service, kind):
    model = models.small()
    named = host(service, "hurt", model, **QUICK)
    path = service.blob_path(next(d for place, d in named.files.items() if place.startswith(kind)))
    path.write_bytes(bytes(path.stat().st_size))
    answer = post(service, "hurt")
    assert answer.status_code == 404
    advice = "compile the model again, and bind the name to the result (--name hurt"
    assert advice in answer.json()["error"]
    host(service, "hurt", model, **QUICK)
    assert data(post(service, "hurt")) == [0, 2, 0, 4]


def test_a_compilation_that_is_served_by_id_is_not_evicted(tmp_path):
    limits = {"CACHE_SIZE": 1, "CACHE_GRACE": 5, "CACHE_SWEEP": 0.2}
    with (
        Service(tmp_path, **{f"GRAPHKILN_{k}": v for k, v in limits.items()}) as service,
        RestCaller(service) as api,
    ):
        used = api.compile(parse(scaled(2)).SerializeToString(), **QUICK)
        assert service.http.get(f"/v2/models/{used.id}/ready").is_success
        # It is younger, so without the requests the other would go first.
        idle = service.blob_path(api.put(b"a blob that nobody asks for"))

        def is_swept():
            assert data(post(service, used.id))[1] == 4
            return not idle.exists()

        eventually(is_swept, "what is not in use is evicted")
        assert all(service.blob_path(digest) for digest in used.files.values())
        eventually(lambda: not service.stored("blobs"), "it is evicted once it is not in use")
