"""`graphkiln.Client` against a real service, and against a server of ours that misbehaves."""

import asyncio
import gc
import http.server
import inspect
import json
import signal
import socket
import threading
import zipfile
from pathlib import Path

import httpx
import numpy as np
import pytest

import graphkiln
from graphkiln import Client, GraphkilnError
from tests import decoder
from tests.service import models
from tests.service.callers import RestCaller, digest_of
from tests.service.harness import GRAPHKILN, Service, eventually, interruptible


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("client"), store="embedded") as service:
        yield service


@pytest.fixture(params=["rest_url", "grpc_url"])
def url(service, request):
    return getattr(service, request.param)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.small())
    return tmp_path / "m.onnx"


def failure(url, model, **details):
    """Compile, expecting an error and no output."""
    before = set(model.parent.rglob("*"))
    with Client(url) as client, pytest.raises(GraphkilnError) as caught:
        client.compile(model, model.parent / "out", **details)
    assert set(model.parent.rglob("*")) == before
    return caught.value


def test_only_missing_files_are_uploaded(service, url, tmp_path):
    weights = np.random.default_rng().random((4, 1024), "f")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(weights.tobytes())
    x = np.ones((2, 4), "f")

    def compile(out):
        before = service.metric("graphkiln_uploaded_bytes_total")
        with Client(url) as client:
            report = client.compile(tmp_path / "m.onnx", tmp_path / out, samples=[{"x": x}])
        return report, service.metric("graphkiln_uploaded_bytes_total") - before

    (tmp_path / "m.onnx").write_bytes(models.external("./data/w.bin"))
    report, sent = compile("first")
    assert isinstance(report, graphkiln.Report)
    assert (report.compilation.cache, report.summary.verdict) == ("miss", "verified")
    assert sent > weights.nbytes
    (y,) = graphkiln.load_session(tmp_path / "first").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ weights, rtol=1e-5)

    report, sent = compile("second")
    assert (report.compilation.cache, sent) == ("hit", 0)

    size = (tmp_path / "m.onnx").write_bytes(models.external("./data/w.bin"))
    report, sent = compile("third")
    assert (report.compilation.cache, sent) == ("miss", size)


def test_a_graph_alone_is_the_same_as_a_local_one(url, model, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_SERVER", url)
    with Client() as client:
        client.compile(str(model), str(tmp_path / "remote.onnx"))
    graphkiln.compile(model, tmp_path / "local.onnx")
    assert (tmp_path / "remote.onnx").read_bytes() == (tmp_path / "local.onnx").read_bytes()


def test_failures_keep_their_codes_and_write_nothing(service, url, model):
    uploaded = service.metric("graphkiln_uploaded_bytes_total")
    assert failure(url, model, target="tpu").code == "unknown_target"
    assert failure(url, model, fast=True).code == "invalid_options"
    assert failure(url, model.with_name("absent.onnx")).code == "invalid_model"
    assert service.metric("graphkiln_uploaded_bytes_total") == uploaded

    assert failure(url, model, samples=[{"x": np.ones(3, "f")}]).code == "invalid_sample"
    np.save(sample := model.parent / "x.npy", np.ones(3))
    assert f"sample 1 ({str(sample)!r})" in failure(url, model, samples=[sample]).message
    model.write_bytes(models.cyclic())
    assert failure(url, model).code == "invalid_model"


def test_a_damaged_result_is_compiled_again(service, url, model, tmp_path_factory):
    with Client(url) as client:
        files = client.compile(model, tmp_path_factory.mktemp("ok") / "out").compilation.files
    stored = service.blob_path(files["model.onnx"])
    stored.write_bytes(stored.read_bytes()[::-1])
    with Client(url) as client:
        assert client.compile(model, model.parent / "out").compilation.cache == "miss"
    assert digest_of((model.parent / "out/model.onnx").read_bytes()) == files["model.onnx"]


def test_a_file_that_is_not_the_manifests_is_refused(model, tmp_path_factory):
    with (
        Service(tmp_path_factory.mktemp("swapped"), store="embedded") as service,
        Client(service.rest_url) as client,
    ):
        files = client.compile(model, tmp_path_factory.mktemp("ok") / "out").compilation.files
    (record,) = service.data_dir.glob("store/v1/*/results/*/*.json")
    result = json.loads(record.read_text())
    result["files"]["session/model.onnx"] = files["report.json"]
    record.write_text(json.dumps(result))
    with Service(service.data_dir, store="embedded") as service:
        error = failure(service.rest_url, model)
    assert error.code == "digest_mismatch"
    assert "'session/model.onnx' is not the file" in error.message


def test_ctrl_c_cancels_the_compile(service, url, model):
    model.write_bytes(models.endless())
    command = [*GRAPHKILN, "compile", model, "-o", model.parent / "out", "--server", url]
    with RestCaller(service) as api, interruptible(command) as process:
        try:
            eventually(lambda: [c for c in api.page(1).compilations if c.stage], "it is running")
            eventually(service.compile_processes, "it is in its child")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() != 0
        assert api.page(1).compilations[0].state == "cancelled"
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.parametrize("url", [None, "localhost:8000", "ftp://h", "http://", "grpc://h:port"])
def test_a_bad_url_is_explained(url, monkeypatch):
    monkeypatch.delenv("GRAPHKILN_SERVER", raising=False)
    with pytest.raises(GraphkilnError, match="http://HOST:PORT"):
        Client(url)


@pytest.mark.parametrize("scheme", ["http", "https", "grpc"])
def test_a_service_that_is_down_is_named(scheme, model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"
        error = failure(url, model)
    assert error.code == "unavailable"
    assert url in error.message


def finished(files, content=b""):
    return json.dumps(
        {
            "id": "1",
            "state": "succeeded",
            "cache": "hit",
            "created_at": "2030-01-01T00:00:00Z",
            "a_later_field": 1,
            "files": dict.fromkeys(files, digest_of(content)),
        }
    )


@pytest.mark.parametrize(
    ("answer", "code", "cause"),
    [
        (finished(["../escaped"]), "invalid_response", "unsafe to write"),
        (finished(["model.onnx"]), "invalid_response", "no readable report.json"),
        (finished(["model.onnx"], b"other"), "digest_mismatch", "arrived damaged"),
        ("<html>Welcome</html>", "invalid_response", "did not answer as a graphkiln service"),
    ],
)
def test_a_wrong_answer_is_refused(model, answer, code, cause):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()
            self.wfile.write(answer.encode())

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            error = failure(f"http://127.0.0.1:{server.server_port}", model)
        finally:
            server.shutdown()
    assert error.code == code
    assert cause in error.message


def test_one_call_gives_a_session_from_a_zip_and_tells_its_progress(url, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("m/net.onnx", models.external("w.bin"))
        archive.writestr(
            "m/w.bin", (weights := np.random.default_rng().random((4, 1024), "f")).tobytes()
        )
    told, x = [], np.ones((2, 4), "f")
    with Client(url) as client:
        session = client.session(tmp_path / "m.zip", on_progress=lambda *each: told.append(each))
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ weights, rtol=1e-5)
    for step in ("upload", "download"):
        _, done, total = [each for each in told if each[0] == step][-1]
        assert done == total > weights.nbytes
    bundle = Path(session._model_path).parents[1]
    del session
    gc.collect()
    assert not bundle.exists()


def test_the_async_client_has_the_same_methods():
    def methods(kind):
        public = (name for name in vars(kind) if name == "__init__" or not name.startswith("_"))
        return {name: inspect.signature(getattr(kind, name)) for name in public}

    assert methods(graphkiln.AsyncClient) == methods(Client)


def test_async_calls_run_together_and_can_be_cancelled(service, url, model, tmp_path):
    (endless := tmp_path / "endless.onnx").write_bytes(models.endless())

    async def scenario():
        async with graphkiln.AsyncClient(url) as client:
            running = asyncio.Event()

            def note(step, done, total):
                if step == "run original":
                    running.set()

            blocker = asyncio.create_task(
                client.compile(endless, tmp_path / "never", on_progress=note)
            )
            await running.wait()
            others = asyncio.gather(client.compile(model, tmp_path / "out"), client.session(model))
            assert await client.targets()
            blocker.cancel()
            report, session = await others
            with pytest.raises(asyncio.CancelledError):
                await blocker
            assert report.summary.verdict == "verified"
            assert session.run(None, {"x": -np.ones((1, 4), "f")})[0].tolist() == [[0] * 4]
            assert (await client.purge(model)).results == 1

    asyncio.run(scenario())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["endless.onnx", "m.onnx", "out"]


@pytest.mark.parametrize("step", ["upload", "download"])
def test_an_error_in_the_callback_reaches_the_caller(url, model, step):
    def tell(now, done, total):
        if now == step:
            raise BrokenPipeError("mine")

    with Client(url) as client, pytest.raises(BrokenPipeError, match="mine"):
        client.compile(model, model.parent / "out", on_progress=tell)
    assert list(model.parent.iterdir()) == [model]


def test_closing_waits_for_calls_that_wait_their_turn(url):
    async def scenario():
        async with graphkiln.AsyncClient(url) as client:
            calls = [asyncio.create_task(client.targets()) for _ in range(70)]
            await asyncio.sleep(0)
        assert all(call.result() for call in calls)

    asyncio.run(scenario())


def test_purging_a_zip_takes_it_however_it_was_sent(service, url, tmp_path):
    with zipfile.ZipFile(zipped := tmp_path / "m.zip", "w") as archive:
        archive.writestr("m.onnx", models.small())
    form = {"model": ("m.zip", zipped.read_bytes())}
    assert service.http.post("/v1/compilations?wait=100", files=form).json()["state"] == "succeeded"
    with Client(url) as client:
        client.compile(zipped, tmp_path / "out")
        assert client.purge(zipped).results == 2
    assert service.http.head(f"/v1/blobs/{digest_of(zipped.read_bytes())}").status_code == 404


def test_a_folder_of_graphs_becomes_one_bundle_and_is_cached(url, tmp_path):
    source, options = decoder.write_folder(tmp_path / "source"), {"native": False, "measure": False}
    (source / "notes.txt").write_text(url)
    with Client(url) as client:
        first, again = (client.compile(source, tmp_path / "out", **options) for _ in range(2))
        assert (first.compilation.cache, again.compilation.cache) == ("miss", "hit")
        assert list(first.models) == list(decoder.FEEDS)
        assert (tmp_path / "out/files/notes.txt").read_text() == url
        for name in decoder.FEEDS:
            session = graphkiln.load_session(tmp_path / "out", model=name)
            decoder.assert_like_original(session, source, name)
        with pytest.raises(GraphkilnError, match="has several graphs; to host one"):
            client.bind("both", first.compilation.id)
        with pytest.raises(GraphkilnError, match="has several graphs: use compile"):
            client.session(source)
        assert client.purge(source / "scorer.onnx").results == 1


def test_a_folder_with_one_graph_keeps_its_configuration_and_can_be_hosted(url, model, tmp_path):
    (tmp_path / "repo/onnx").mkdir(parents=True)
    model.rename(tmp_path / "repo/onnx/net.onnx")
    (tmp_path / "repo/config.json").write_text("{}")
    with Client(url) as client:
        report = client.compile(tmp_path / "repo", tmp_path / "out", native=False, measure=False)
        assert client.bind("net", report.compilation.id).summary.verdict == "verified"
    assert report.carried == ["config.json"]
    assert graphkiln.load_session(tmp_path / "out").get_inputs()


@pytest.mark.parametrize("path", ["../m.onnx", "/m.onnx", "a"])
def test_the_path_of_a_model_stays_in_its_folder(service, path):
    digest = "sha256:" + "0" * 64
    request = {"model": digest, "model_path": path, "files": {"a/b": digest}}
    answer = httpx.post(f"{service.rest_url}/v1/compilations", json=request, trust_env=False)
    assert (answer.status_code, "files: the path" in answer.text) == (400, True)
