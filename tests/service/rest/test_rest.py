"""What only REST has: forms, status codes, problem documents and downloads."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import zipfile
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import graphkiln
from tests.needs import missing
from tests.service import models
from tests.service.callers import GrpcCaller, RestCaller, digest_of
from tests.service.harness import STORES, Service, eventually

COMPILE = "/v1/compilations?wait=120"
DIGEST = digest_of(b"")


@pytest.fixture
def service(services):
    """Nothing here depends on the store, so the one that needs no program will do."""
    return services("embedded")


def curl(service, folder, *fields):
    program = shutil.which("curl") or missing("curl is not on PATH")
    form = [word for field in fields for word in ("-F", field)]
    command = [program, "-sS", "--noproxy", "*", *form, service.rest_url + COMPILE]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)


def test_curl_with_data_samples_and_options(service, tmp_path):
    model, sample = models.external("m.onnx.data"), models.sample(x=np.ones((3, 4), "f"))
    (tmp_path / "mon modèle.onnx").write_bytes(model)
    (tmp_path / "m.onnx.data").write_bytes(models.WEIGHTS.tobytes())
    (tmp_path / "a.npz").write_bytes(sample)
    (tmp_path / "options.json").write_bytes(b'\xef\xbb\xbf{"target": "cpu:generic"}\r\n')
    files = ["model=@mon modèle.onnx", "files=@m.onnx.data", "samples=@a.npz"]

    first = curl(service, tmp_path, *files, 'options={"target":"cpu:generic"}')
    assert (first["state"], first["summary"]["target"]) == ("succeeded", "cpu:generic")
    for options in ("options=@options.json", "options=<options.json"):
        assert curl(service, tmp_path, options, *files)["cache"] == "hit"

    with GrpcCaller(service) as api:
        data = {"m.onnx.data": models.WEIGHTS.tobytes()}
        again = api.compile(model, files=data, samples=[sample], target="cpu:generic")
    assert (again.cache, again.files) == ("hit", first["files"])


def test_curl_names_data_in_a_folder_by_its_file_name(service, tmp_path):
    (tmp_path / "model.onnx").write_bytes(models.external("poids/é.bin"))
    (tmp_path / "w").write_bytes(models.WEIGHTS.tobytes())
    answer = curl(service, tmp_path, "model=@model.onnx", "files=@w;filename=poids/é.bin")
    assert answer["summary"]["verdict"] == "verified"


@pytest.mark.parametrize(
    ("query", "cause"), [("target=cpu:generic", "'target'.*options"), ("wiat=60", "'wiat'.*wait")]
)
def test_an_unknown_query_parameter_is_refused_before_the_upload(service, query, cause):
    before = service.stored("blobs")
    form = {"model": ("m.onnx", models.small())}
    refusal = service.http.post(f"/v1/compilations?{query}", files=form)
    assert (refusal.status_code, refusal.json()["code"]) == (400, "invalid_request")
    assert re.search(cause, refusal.json()["detail"])
    assert service.stored("blobs") == before


def test_status_is_202_until_the_compile_has_finished(service):
    form = {"model": ("m.onnx", models.small())}
    with RestCaller(service) as api, api.busy():
        accepted = service.http.post("/v1/compilations?wait=0.05", files=form)
        location = accepted.headers["location"]
        assert (accepted.status_code, accepted.json()["state"]) == (202, "queued")
        assert service.http.get(f"{location}/bundle.zip").json()["code"] == "no_result"
    assert service.http.get(f"{location}?wait=120").json()["state"] == "succeeded"
    assert service.http.post("/v1/compilations", files=form).status_code == 200


def test_a_failed_compile_is_200_and_has_no_result(service):
    failed = service.http.post(COMPILE, files={"model": ("m.onnx", b"")})
    assert (failed.status_code, failed.json()["state"]) == (200, "failed")
    download = service.http.get(f"{failed.headers['location']}/files/model.onnx")
    assert download.status_code == 409
    assert failed.json()["error"]["message"] in download.json()["detail"]


def test_results_download_one_by_one_and_as_a_zip(service, tmp_path):
    form = {"model": ("m", models.external("w")), "files": ("w", models.WEIGHTS.tobytes())}
    done = service.http.post(COMPILE, files=form)
    location, files = done.headers["location"], done.json()["files"]

    for path, digest in files.items():
        response = service.http.get(f"{location}/files/{path}")
        assert digest_of(response.content) == digest == response.headers["etag"].strip('"')
        size = service.http.head(f"/v1/blobs/{digest}").headers["content-length"]
        assert int(size) == len(response.content)
    assert service.http.get(f"{location}/files/..%2Flock").status_code == 404

    with zipfile.ZipFile(io.BytesIO(service.http.get(f"{location}/bundle.zip").content)) as bundle:
        assert {name: digest_of(bundle.read(name)) for name in bundle.namelist()} == files
        bundle.extractall(tmp_path)
    x = np.ones((2, 4), "f")
    (y,) = graphkiln.load_session(tmp_path).run(None, {"x": x})
    np.testing.assert_allclose(y, x @ models.WEIGHTS, rtol=1e-5)

    service.blob_path(files["report.json"]).unlink()
    assert service.http.get(f"{location}/bundle.zip").status_code == 404


def raw(content, content_type="application/json"):
    return {"content": content, "headers": {"content-type": content_type}}


def form(*parts):
    return {"files": [(name, (filename, data)) for name, filename, data in parts]}


MODEL = ("model", "m.onnx", b"x")
FORM = "multipart/form-data; boundary=b"
PART = b'--b\r\nContent-Disposition: form-data; name="%s"; filename="%s"\r\n\r\ndata'

BAD_BODIES = [
    ({}, 415, "unsupported_media_type", "curl -F"),
    ({"data": {"model": "x"}}, 415, "unsupported_media_type", "urlencoded"),
    (raw(b"{"), 400, "invalid_request", "JSON"),
    (raw(b"\xff"), 400, "invalid_request", "JSON"),
    (raw(b"[" * 100_000), 400, "invalid_request", "JSON"),
    (raw(b'{"model": "\\ud800"}'), 400, "invalid_request", "JSON"),
    (raw(b" " * (5 << 20)), 413, "too_large", "4 MiB"),
    ({"json": []}, 400, "invalid_request", "JSON object"),
    ({"json": {}}, 400, "invalid_request", "'model'"),
    ({"json": {"model": "m.onnx"}}, 400, "invalid_request", "sha256:"),
    ({"json": {"model": DIGEST + "\n"}}, 400, "invalid_request", "sha256:"),
    ({"json": {"model": DIGEST, "target": "cpu"}}, 400, "invalid_request", "no such field"),
    ({"json": {"model": DIGEST, "options": 1}}, 400, "invalid_request", "'options'"),
    ({"json": {"model": DIGEST, "files": {"a\0": DIGEST}}}, 400, "invalid_request", "control"),
    (raw(b"", "multipart/form-data"), 400, "invalid_request", "no boundary"),
    (raw(b"--b\r\nbad header\r\n", FORM), 400, "invalid_request", "malformed"),
    (raw(b"--b\r\nA: b\r\n\r\n\r\n--b--", FORM), 400, "invalid_request", "Content-Disposition"),
    (raw(PART % (b"model", b"m"), FORM), 400, "invalid_request", "closing boundary"),
    (raw(PART % (b"files", b"\xff"), FORM), 400, "invalid_request", "not valid text"),
    (raw(PART % (b"\xff", b"m"), FORM), 400, "invalid_request", "unknown form field"),
    (form(("samples", "a.npz", b"x")), 400, "invalid_request", "no model"),
    (form(("model", None, b"m.onnx")), 400, "invalid_request", "model=@FILE"),
    (form(MODEL, MODEL), 400, "invalid_request", "more than 1"),
    (form(MODEL, ("file", "w", b"")), 400, "invalid_request", "unknown form field 'file'"),
    (form(MODEL, ("files", "../w", b"")), 400, "invalid_request", "leaves"),
    (form(MODEL, ("files", "w", b"1"), ("files", "w", b"2")), 400, "invalid_request", "twice"),
    (form(MODEL, ("options", None, b"{target: cpu}")), 400, "invalid_options", "JSON"),
    (form(MODEL, ("options", None, b"[]")), 400, "invalid_options", "JSON object"),
    (form(MODEL, ("options", None, b'{"fast": 1}')), 400, "invalid_options", "'fast'"),
]

BAD_ADDRESSES = [
    ("GET", "/v1/nothing", 404, "not_found", "/v1/nothing"),
    ("PATCH", "/v1/targets", 405, "method_not_allowed", "PATCH"),
    ("GET", "/v1/compilations?page_size=many", 400, "invalid_request", "page_size"),
    ("GET", "/v1/compilations/x?wait=soon", 400, "invalid_request", "wait"),
    ("GET", "/v1/compilations/x?wait=nan", 400, "invalid_request", "wait"),
    ("GET", "/v1/compilations/%ff%00%1b", 404, "not_found", "\\x1b"),
]


def check_problem(response, status, code, cause):
    problem = response.json()
    assert response.headers["content-type"] == "application/problem+json"
    assert problem.keys() == {"type", "title", "status", "detail", "code"}
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert cause in problem["detail"]


@pytest.mark.parametrize(("body", "status", "code", "cause"), BAD_BODIES)
def test_a_bad_body_gets_a_problem_document(service, body, status, code, cause):
    check_problem(service.http.post(COMPILE, **body), status, code, cause)
    assert not service.stored("incoming")


@pytest.mark.parametrize(("method", "path", "status", "code", "cause"), BAD_ADDRESSES)
def test_a_bad_address_gets_a_problem_document(service, method, path, status, code, cause):
    check_problem(service.http.request(method, path), status, code, cause)


def test_an_upload_goes_to_the_store_as_it_arrives_and_a_broken_one_leaves_nothing(service):
    address, blobs = urlsplit(service.rest_url), service.stored("blobs")
    head = (
        f"POST /v1/compilations HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Content-Type: {FORM}\r\nContent-Length: 100000000\r\n\r\n"
    )
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(head.encode() + PART % (b"model", b"m") + os.urandom(20_000_000))
        eventually(
            lambda: any(path.stat().st_size for path in service.stored("incoming")),
            "the start of the file is in the store",
        )
    eventually(lambda: not service.stored("incoming"), "the broken upload is gone")
    assert service.stored("blobs") == blobs


def test_health_readiness_metrics_and_docs(service):
    ready = eventually(lambda: (r := service.http.get("/readyz")).is_success and r, "it is ready")
    assert service.http.get("/healthz").json() == ready.json()
    assert service.http.get("/docs", follow_redirects=True).url.fragment == "/api"

    form = {"model": ("m.onnx", models.small())}
    service.http.post(COMPILE, files=form)
    hits = service.metric("graphkiln_compile_requests_total", cache="hit")
    service.http.post(COMPILE, files=form)
    assert service.metric("graphkiln_compile_requests_total", cache="hit") == hits + 1
    assert service.metric("graphkiln_workers", target="cpu:generic") == 1


@pytest.mark.skipif(not psutil.LINUX, reason="lists mapped files the Linux way")
@pytest.mark.parametrize("store", STORES)
def test_the_api_process_never_loads_onnx_for_a_model(store, tmp_path):
    # A service of its own, since checking another test's patterns takes onnx's schemas.
    with Service(tmp_path, store=store) as service:
        assert service.http.post(COMPILE, files={"model": ("m", models.small())}).status_code == 200
        mapped = [region.path for region in psutil.Process(service.process.pid).memory_maps()]
    assert any("/grpc/" in path for path in mapped)
    assert not [path for path in mapped if "/onnx/" in path or "/onnxruntime/" in path]


def test_a_refusal_names_the_methods_or_the_size_that_there_are(service):
    with RestCaller(service) as api:
        path = f"/v1/blobs/{api.put(b'12345')}"
    assert service.http.patch(path).headers["allow"] == "GET, HEAD, PUT"
    answer = service.http.get(path, headers={"Range": "bytes=9-"})
    assert (answer.status_code, answer.headers["content-range"]) == (416, "bytes */5")
