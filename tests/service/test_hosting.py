"""Hosted sessions, through the real tritonclient."""

import contextlib
import gzip
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from graphkiln import Client, GraphkilnError, load_session
from graphkiln.protocol.stubs import compiler_pb2 as pb
from graphkiln_workers.hosting import protocol
from tests.graphs import parse, run
from tests.needs import program
from tests.service import models
from tests.service.auth.test_access import new_key
from tests.service.callers import GrpcCaller, RestCaller
from tests.service.harness import Service, all_exit, eventually
from tests.service.test_minilm import INPUTS, minilm
from tests.transformer import sentences, transformer

X = np.array([[-1, 2, -3, 4]], "f")
RUNNER = "graphkiln_workers.hosting.runner"


class Triton:
    def __init__(self, service, kind):
        self.module = getattr(tritonclient, kind)
        url = service.rest_url if kind == "http" else service.grpc_url
        self.client = self.module.InferenceServerClient(url.partition("://")[2])

    def infer(self, model, feed, outputs=(), **details):
        inputs = []
        for name, array in feed.items():
            inputs.append(
                self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            )
            inputs[-1].set_data_from_numpy(array)
        wanted = [self.module.InferRequestedOutput(name) for name in outputs] or None
        return self.client.infer(model, inputs, outputs=wanted, **details)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("hosting")) as running:
        host(running, "relu", models.small())
        yield running
        assert "Traceback" not in running.output


@pytest.fixture(params=["http", "grpc"])
def triton(service, request):
    with contextlib.closing((made := Triton(service, request.param)).client):
        yield made


def host(service, name, model, **options):
    data = model if isinstance(model, bytes) else parse(model).SerializeToString()
    with RestCaller(service) as api:
        done = api.compile(data, **options)
        assert done.state == "succeeded", done.error
        return api.bind(name, done.id)


def post(service, model, x=X, **changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": x.tolist()}
    return service.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor | changes]})


def data(answer):
    assert answer.is_success, answer.text
    return answer.json()["outputs"][0]["data"]


def scaled(factor):
    return f"g (float[n, 4] x) => (float[n, 4] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"


@pytest.mark.exhaustive
def test_minilm_gives_the_original_embeddings(service, triton, tmp_path):
    model = minilm()
    with Client(service.grpc_url) as client:
        id = client.compile(model, tmp_path / "out", samples=[INPUTS]).compilation.id
        client.bind("minilm", id)
    (expected,) = onnxruntime.InferenceSession(model).run(None, INPUTS)
    for name in ("minilm", id):
        actual = triton.infer(name, INPUTS).as_numpy("last_hidden_state")
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("native", [True, False])
def test_a_hosted_session_runs_native_code_unless_that_is_off(service, native):
    weights = np.random.default_rng(0).normal(size=(4, 256)).astype("f")
    graph = "g (float[n, 4] x) => (float[n, 256] y) { t = MatMul(x, w)  y = Tanh(t) }"
    name, before = f"native-{native}", service.find(RUNNER)
    files = host(service, name, parse(graph, w=weights).SerializeToString(), native=native).files
    np.testing.assert_allclose(data(post(service, name)), np.tanh(X @ weights)[0], atol=1e-5)
    libraries = {Path(path).name for path in files if path.endswith(".so")}
    (runner,) = set(service.find(RUNNER)) - set(before)
    assert len(libraries) == native
    assert libraries <= {Path(each.path).name for each in runner.memory_maps()}


def test_a_transformer_is_native_and_verified_by_default(service, triton, tmp_path):
    model, feed, before = transformer(), sentences(3, 21), service.find(RUNNER)
    model.doc_string = tmp_path.name
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with Client(service.rest_url) as client:
        report = client.compile(tmp_path / "m.onnx", tmp_path / "out", samples=[sentences(2, 9)])
    assert (report.summary.verdict, report.blamed) == ("verified", [])
    kinds = {kernel.name.partition("_")[0] for kernel in report.native.kernels}
    assert kinds >= {"Attention", "Linear", "Norm"}

    (local,) = load_session(tmp_path / "out", fallback=False).run(None, feed)
    np.testing.assert_allclose(local, run(model, feed)[0], atol=1e-5)
    np.testing.assert_array_equal(triton.infer(report.compilation.id, feed).as_numpy("y"), local)
    (library,) = tmp_path.glob("out/session/*.so")
    (runner,) = set(service.find(RUNNER)) - set(before)
    assert library.name in {Path(each.path).name for each in runner.memory_maps()}


def test_health_and_metadata(triton):
    client, as_json = triton.client, {"as_json": True} if triton.module is tritonclient.grpc else {}
    assert client.is_server_live()
    assert client.is_server_ready()
    assert [
        client.is_model_ready(*each) for each in (["relu"], ["relu", "1"], ["relu", "2"], ["no"])
    ] == [True, True, False, False]
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    (x,) = client.get_model_metadata("relu", **as_json)["inputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 4])
    config = client.get_model_config("relu", **as_json)
    (y,) = config.get("config", config)["output"]
    assert (y["name"], y["data_type"], list(map(int, y["dims"]))) == ("y", "TYPE_FP32", [-1, 4])


def test_every_datatype_comes_back_as_it_went(service, triton):
    numbers = [
        "bool",
        "float16",
        "float",
        "double",
        *(u + f"int{b}" for u in ("", "u") for b in (8, 16, 32, 64)),
    ]
    feed = {f"x_{t}": np.array([0, 1, 100]).astype("f" if t == "float" else t) for t in numbers}
    feed["x_uint64"][2], feed["x_string"] = 2**64 - 1, np.array(["", "é".encode(), "a\0b"], object)
    types = [*numbers, "string"]
    ins, outs = (", ".join(f"{t}[n] {side}_{t}" for t in types) for side in "xy")
    host(
        service,
        "all",
        f"g ({ins}) => ({outs}) {{ {' '.join(f'y_{t} = Identity(x_{t})' for t in types)} }}",
    )
    result = triton.infer("all", feed, request_id="7")
    for name in numbers:
        np.testing.assert_array_equal(result.as_numpy(f"y_{name}"), feed[f"x_{name}"], strict=True)
    assert result.as_numpy("y_string").tolist() == [b"", "é".encode(), b"a\0b"]
    assert triton.infer("all", feed, ["y_int8"]).as_numpy("y_bool") is None

    plain = {name: array.tolist() for name, array in feed.items()} | {"x_string": ["", "é", "b"]}
    inputs = [
        {"name": n, "datatype": np_to_triton_dtype(a.dtype), "shape": [3], "data": plain[n]}
        for n, a in feed.items()
    ]
    answer = service.http.post(
        "/v2/models/all/versions/1/infer", json={"id": "7", "inputs": inputs}
    ).json()
    assert (answer["id"], [each["data"] for each in answer["outputs"]]) == (
        "7",
        list(plain.values()),
    )


def test_scalars_empty_and_large_tensors(service, triton):
    host(
        service,
        "shapes",
        "g (float[n] x, float k) => (float[n] y, float z) { y = Mul(x, k) z = Neg(k) }",
    )
    for x in (np.zeros(0, "f"), np.arange(3_000_000, dtype="f")):
        result = triton.infer("shapes", {"x": x, "k": np.array(2, "f")})
        np.testing.assert_array_equal(result.as_numpy("y"), 2 * x, strict=True)
        np.testing.assert_array_equal(result.as_numpy("z"), np.array(-2, "f"), strict=True)
    assert triton.infer("shapes", {"x": x, "k": np.array([2], "f")}).as_numpy("z").shape == ()
    with pytest.raises(InferenceServerException, match=r"\[2\], but the model takes \[\]"):
        triton.infer("shapes", {"x": x[:2], "k": x[:2]})
    many = np.arange(40_000, dtype="f").reshape(-1, 4)
    assert data(post(service, "relu", many)) == list(range(40_000))


def test_typed_contents_and_compressed_bodies(service):
    request = service_pb2.ModelInferRequest(model_name="relu")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 4]).contents.fp32_contents.extend(
        X.flat
    )
    with contextlib.closing(Triton(service, "grpc").client) as client:
        (raw,) = client._client_stub.ModelInfer(request).raw_output_contents
    assert np.frombuffer(raw, "f").tolist() == [0, 2, 0, 4]
    with contextlib.closing((triton := Triton(service, "http")).client):
        for algorithm in ("gzip", "deflate"):
            result = triton.infer("relu", {"x": X}, request_compression_algorithm=algorithm)
            assert result.as_numpy("y").tolist() == [[0, 2, 0, 4]]


@pytest.mark.parametrize(
    ("model", "feed", "outputs", "expected"),
    [
        ("rellu", {"x": X}, [], "did you mean 'relu'"),
        ("relu", {"z": X}, [], "no input 'z'; the inputs are 'x' (FP32 [-1, 4])"),
        ("relu", {}, [], "input 'x' is missing"),
        ("relu", {"x": X.astype("d")}, [], "is FP64, but the model takes FP32"),
        ("relu", {"x": X[0]}, [], "has the shape [4], but the model takes [-1, 4]"),
        ("relu", {"x": X.T.copy()}, [], "has the shape [4, 1], but the model takes [-1, 4]"),
        ("relu", {"x": X}, ["z"], "no output 'z'; the outputs are 'y' (FP32 [-1, 4])"),
    ],
)
def test_a_mistake_is_told_what_was_expected(triton, model, feed, outputs, expected):
    with pytest.raises(InferenceServerException) as caught:
        triton.infer(model, feed, outputs)
    assert expected in caught.value.message()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": [1, 2, 3]}, "has 3 elements; the shape [1, 4] takes 4"),
        ({"data": [1, 2, 3, "4"]}, "holds '4', which is no FP32"),
        ({"data": [1, 2, 3, 1e300]}, "out of the range of FP32"),
        ({"datatype": "INT8", "data": [1, 2, 3, 4.5]}, "holds 4.5, which is no INT8"),
        ({"datatype": "INT8", "data": [1, 2, 3, 400]}, "out of the range of INT8"),
        ({"datatype": "float"}, "those are BOOL"),
        ({"shape": [-1, 4]}, "inputs.0.shape.0"),
        ({"parameters": {"binary_data_size": 16}}, "beyond the 0 bytes"),
        ({"data": None, "parameters": {"shared_memory_region": "r"}}, "is not supported"),
    ],
)
def test_bad_json_gets_an_error_string(service, changes, cause):
    answer = post(service, "relu", **changes)
    assert (answer.status_code, answer.json()["code"]) == (400, "invalid_request")
    assert cause in answer.json()["error"]


def test_outputs_that_are_no_tensors_come_last(service):
    host(
        service,
        "seq",
        "g (float[n, 4] x) => (seq(float[n, 4]) s, float[n, 4] y) { "
        "s = SequenceConstruct(x) y = Neg(x) }",
    )
    assert data(post(service, "seq")) == [1, -2, 3, -4]


def test_a_segmented_bundle_and_a_graph_alone(service):
    host(
        service,
        "staged",
        "g (float[n, 4] x) => (float[n, 4] y) { a = Neg(x) y = Relu(a) }",
        segments=2,
    )
    assert data(post(service, "staged")) == [1, 0, 3, 0]
    with pytest.raises(GraphkilnError, match="a graph alone"):
        host(service, "graph", models.small(), emit="graph")


def test_names_over_grpc_and_bad_ones(service):
    with GrpcCaller(service) as api:
        id = api.compile(models.small()).id
        assert api.bind("a.b-c_1", id).summary.verdict == "verified"
        assert api._stub.GetModel(pb.GetModelRequest(name="a.b-c_1")).compilation == id
        if_free = pb.BindModelRequest(name="a.b-c_1", compilation=id, only_if_free=True)
        with pytest.raises(GraphkilnError, match="is in use"):
            api._call(api._stub.BindModel, if_free)
        api._stub.DeleteModel(pb.DeleteModelRequest(name="a.b-c_1"))
        assert "a.b-c_1" not in [
            m.name for m in api._stub.ListModels(pb.ListModelsRequest()).models
        ]
        for name in ("", "..", "a/b", "é", id, "a" * 129):
            with pytest.raises(GraphkilnError, match="a name is"):
                api.bind(name, id)


def test_a_name_moves_at_once_and_outlives_redis_and_eviction(cluster):
    redis, serve, work = cluster
    one, two, _ = serve(), serve(), work()
    ids = {k: host(one, "m", scaled(k)).compilation for k in (2, 3)}
    with RestCaller(one) as api, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(post, two, "m") for _ in range(40)]
        for k in (2, 3) * 5:
            named = api.bind("m", ids[k])
            assert data(post(two, "m"))[1] == 2 * k
        assert {data(call.result())[1] for call in calls} <= {4, 6}
    redis.flushall()
    with Client(one.rest_url) as client:
        assert client.prune(max_bytes=0).results == 2
        with pytest.raises(GraphkilnError, match="hosted as 'm'"):
            client.purge(named.model)
        assert len(one.stored("blobs")) == len(set(named.files.values()))
        assert (
            data(eventually(lambda: (a := post(two, "m")).is_success and a, "it is back"))[1] == 6
        )
        assert one.http.delete("/v1/models/m").status_code == 204
        assert post(two, "m").status_code == 404
        client.purge(named.model)
    assert one.stored("blobs") == set()


def test_sessions_are_supervised_children_of_workers(cluster):
    redis, serve, work = cluster
    service, workers = serve(), [work(), work()]

    def runners():
        return [(worker, runner) for worker in workers for runner in worker.find(RUNNER)]

    named = host(service, "m", scaled(2))
    assert [data(post(service, "m"))[1] for _ in range(3)] == [4] * 3
    ((worker, runner),) = runners()
    assert service.find(RUNNER) == []

    runner.kill()
    all_exit([runner])
    assert data(post(service, "m"))[1] == 4
    worker.stop(signal.SIGKILL)
    assert data(post(service, "m"))[1] == 4

    for key in redis.keys("*:worker:*"):
        with grpc.insecure_channel(json.loads(redis.get(key))["endpoint"]["address"]) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(f"/{protocol.SERVICE}/{protocol.METHOD}")(protocol.DESCRIBE)
            assert refusal.value.code().name in ("UNAUTHENTICATED", "UNAVAILABLE")

    service.http.delete("/v1/models/m")
    service.http.post("/v1/cache/prune", json={"model": named.model})
    eventually(lambda: not runners(), "the purged model's session is closed")


def test_limits_of_memory_time_and_size(tmp_path):
    limits = {"SESSION_MEMORY": "170MB", "INFERENCE_TIMEOUT": 2, "MAX_INFERENCE": "4MiB"}
    loop = """g (float[1] x) => (float[1] y) <bool go = {1}> { n = Cast<to = 7>(x)
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c) w = Neg(v) }> }"""
    wide = """g (float[1] x) => (float[1] y) {
        n = Cast<to = 7>(x) a = Expand(x, n) b = Softmax(a) y = ReduceMax(b) }"""
    few = [models.sample(x=np.array([2], "f"))]
    with Service(tmp_path, **{f"GRAPHKILN_{k}": v for k, v in limits.items()}) as service:
        for name, text in {"loop": loop, "wide": wide}.items():
            host(service, name, text, samples=few)
        for name, size, code in (("loop", 1e15, "time_limit"), ("wide", 2e8, "memory_limit")):
            answer = post(service, name, np.array([size]))
            assert (answer.status_code, answer.json()["code"]) == (422, code)
            assert post(service, name, np.array([2.0])).is_success
        for k in range(2, 6):
            host(service, f"m{k}", scaled(k))
            assert data(post(service, f"m{k}"))[1] == 2 * k
        eventually(
            lambda: 0 < sum(p.memory_info().rss for p in service.find(RUNNER)) <= 170e6, "they fit"
        )
        assert data(post(service, "m2"))[1] == 4
        for body, headers in (
            (bytes(5 << 20), {}),
            (gzip.compress(bytes(5 << 20)), {"Content-Encoding": "gzip"}),
        ):
            answer = service.http.post("/v2/models/m2/infer", content=body, headers=headers)
            assert "GRAPHKILN_MAX_INFERENCE" in answer.json()["error"]


def test_names_and_sessions_belong_to_a_tenant(tmp_path):
    keys = {tenant: new_key(tmp_path / "data", tenant) for tenant in ("red", "blue")}
    red, blue = ({"authorization": f"Bearer {key}"} for key in keys.values())
    (model := tmp_path / "m.onnx").write_bytes(models.small())
    with (
        Service(tmp_path / "data") as service,
        Client(service.rest_url, api_key=keys["red"]) as client,
    ):
        id = client.bind("m", client.compile(model, tmp_path / "out").compilation.id).compilation
        for kind in ("http", "grpc"):
            with contextlib.closing((triton := Triton(service, kind)).client):
                assert triton.infer("m", {"x": X}, headers=dict(red)).as_numpy("y").sum() == 6
                for name, headers, cause in (
                    ("m", {}, "key is needed"),
                    ("m", blue, "no name is bound"),
                    (id, blue, "no compilation"),
                ):
                    with pytest.raises(InferenceServerException, match=cause):
                        triton.infer(name, {"x": X}, headers=dict(headers))
        assert service.http.get("/v1/models", headers=blue).json() == {"models": []}
        assert (
            service.http.put("/v1/models/m", json={"compilation": id}, headers=blue).status_code
            == 404
        )


def test_grpcurl_lists_and_calls_through_reflection(service):
    def grpcurl(*arguments, body=None):
        flags = ["-plaintext", *(["-d", json.dumps(body)] if body else [])]
        line = [program("grpcurl"), *flags, service.grpc_url.removeprefix("grpc://"), *arguments]
        return subprocess.check_output(line, text=True)

    assert "graphkiln.v1.Compiler" in grpcurl("list").split()
    assert "graphkiln.v1.Compiler.Compile" in grpcurl("list", "graphkiln.v1.Compiler").split()
    with RestCaller(service) as api:
        body = {"model": api.put(models.small()), "wait_seconds": 100, "options": {"threads": 1}}
    done = json.loads(grpcurl("graphkiln.v1.Compiler/Compile", body=body))
    assert (done["state"], done["summary"]["verdict"]) == ("SUCCEEDED", "verified")
    method = "graphkiln.inference.v2.GRPCInferenceService/ModelReady"
    assert json.loads(grpcurl(method, body={"name": done["id"]})) == {"ready": True}
