"""Bundles and a data folder that release 0.1.0 wrote still open. See fixtures/README.md."""

import contextlib
import hashlib
import io
import json
import subprocess
import tarfile
import warnings
import zipfile
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import pytest

import graphkiln
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run
from tests.service.harness import GRAPHKILN, STORES, Service, environment

ARCHIVE = Path(__file__).with_name("fixtures") / "release-0.1.0.tar.xz"
BUNDLES = ("default", "generic", "segments", "budget", "int8")
INT8_MAX_ERROR = 0.05
CENTURY = 100 * 365 * 24 * 3600


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def stored(tmp_path):
    return unpack(tmp_path)


def suits_this_host(bundle):
    """Decided apart from graphkiln, so that a fallback with no cause cannot pass."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    built, needs = manifest["fingerprint"], manifest["session"]["needs"]
    flags = {"avx512": {"avx512f"}, "generic": set()}[built["isa"]] | {f"avx512_{n}" for n in needs}
    cpu = Path("/proc/cpuinfo")
    has_flags = flags <= set(cpu.read_text().split() if cpu.exists() else ())
    return has_flags and built["onnxruntime"] == onnxruntime.__version__


@contextlib.contextmanager
def expecting_fallback(is_expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert any(each.category is graphkiln.HostMismatchWarning for each in caught) == is_expected


def assert_runs_like_the_original(stored, session, *, is_int8=False):
    for feed in (dict(np.load(stored / "b.npz")), {"x": normal(1, 16, 8, 8) / 8}):
        expected, actual = run(stored / "tiny.onnx", feed), session.run(None, feed)
        if is_int8:
            for want, have in zip(expected, actual, strict=True):
                assert 1e-4 < np.linalg.norm(have - want) / np.linalg.norm(want) < INT8_MAX_ERROR
        else:
            assert_same_values(expected, actual)


def command(*arguments):
    line = [*GRAPHKILN, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("mode", ["whole", "segments", "operators"])
@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_gives_the_originals_values(stored, name, mode):
    suits = suits_this_host(stored / name)
    with expecting_fallback(not suits):
        session = graphkiln.load_session(stored / name, mode=mode, threads=1)
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert [each.name for each in session.get_outputs()] == ["features", "scores"]
    assert_runs_like_the_original(stored, session, is_int8=suits and name == "int8")


@pytest.mark.parametrize("mode", ["whole", "segments", "operators"])
@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_falls_back_under_an_older_onnx_runtime(stored, name, mode):
    path = stored / name / "manifest.json"
    path.write_text(path.read_text().replace('"onnxruntime": "1.32.0"', '"onnxruntime": "9.0.0"'))
    with expecting_fallback(True):
        session = graphkiln.load_session(stored / name, mode=mode, threads=1)
    assert_runs_like_the_original(stored, session)
    with pytest.raises(graphkiln.GraphkilnError, match=r"9\.0\.0") as refusal:
        graphkiln.load_session(stored / name, mode=mode, fallback=False)
    assert refusal.value.code == "host_mismatch"


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_is_verified_again(stored, name):
    suits = suits_this_host(stored / name)
    with expecting_fallback(not suits):
        result = graphkiln.verify(stored / "tiny.onnx", stored / name, samples=[stored / "a.npz"])
    assert result.verdict == ("different" if suits and name == "int8" else "verified")


def assert_holds(new, old, where="answer"):
    """Every field of the JSON `old` is in `new` with the same value. `new` may have more."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} has lost {key!r}"
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert new == old, where


@pytest.mark.parametrize("name", BUNDLES)
def test_inspect_shows_the_whole_report(stored, name):
    shown = json.loads(command("inspect", stored / name, "--json"))
    report = json.loads((stored / name / "report.json").read_text())
    del report["drawing"]  # It is only for the page.
    assert_holds(shown["report"], report)
    assert shown["model"]["outputs"] == {"features": "float[n, 64, 32]", "scores": "float[n, 32]"}


def test_inspect_writes_text_and_a_page(stored):
    assert "approximate" in command("inspect", stored / "int8", "--html", stored / "page.html")
    assert "LayerNormalization" in (stored / "page.html").read_text()


def test_bench_races_a_bundle_against_its_original(stored):
    flags = ["--original", stored / "tiny.onnx", "--seconds", 0, "--json"]
    assert json.loads(command("bench", stored / "default", *flags))["relative_error"] < 1e-5


@pytest.mark.parametrize(
    ("name", "flags", "exported"),
    [("default", [], "model.onnx"), ("generic", ["--session"], "session/model.onnx")],
)
def test_a_bundle_is_exported(stored, name, flags, exported):
    command("export", stored / name, "--triton", stored / "models", *flags)
    model = stored / "models" / name / "1/model.onnx"
    assert model.read_bytes() == (stored / name / exported).read_bytes()
    assert 'name: "scores"' in (stored / "models" / name / "config.pbtxt").read_text()
    assert_runs_like_the_original(stored, onnxruntime.InferenceSession(model))


@pytest.mark.parametrize("flag", ["--slim", "--pretrained"])
def test_a_bundle_is_exported_for_a_deployment(stored, flag):
    command("export", stored / "generic", flag, stored / "e")
    assert json.loads((stored / "e/manifest.json").read_text())["format_version"] == 2
    assert_runs_like_the_original(stored, graphkiln.load_session(stored / "e"))


@contextlib.contextmanager
def serving(stored, store="redis"):
    """Yield a client with the old key, and the release's answers. Nothing is too old to keep."""
    answers = json.loads((stored / "answers.json").read_text())
    ages = {"GRAPHKILN_RECORD_TTL": CENTURY, "GRAPHKILN_CACHE_AGE": CENTURY}
    with Service(stored / "data", store=store, GRAPHKILN_WORKER_GRACE=1, **ages) as service:
        service.http.headers["Authorization"] = f"Bearer {answers['key']}"
        yield service.http, answers
        assert service.stop() == 0
        assert "Traceback" not in service.output


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    stored = unpack(tmp_path_factory.mktemp("release"))
    with serving(stored) as (http, answers):
        yield stored, http, answers


def get(http, path):
    return http.get(path).raise_for_status()


def assert_infers(stored, http, model):
    x = normal(2, 16, 8, 8) / 8
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    answer = http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]}).raise_for_status()
    outputs = [np.array(o["data"], "f").reshape(o["shape"]) for o in answer.json()["outputs"]]
    assert_same_values(run(stored / "tiny.onnx", {"x": x}), outputs)


def test_the_old_key_and_no_other_is_accepted(served):
    stored, http, answers = served
    assert http.get("/v1/compilations").status_code == 200
    for headers in ({}, {"Authorization": f"Bearer {answers['key'][:-8]}{'0' * 8}"}):
        url = http.base_url.join("/v1/compilations")
        assert httpx.get(url, headers=headers, trust_env=False).status_code == 401
    assert "team" in command("keys", "list", "--data-dir", stored / "data")


def test_old_compilations_are_listed_and_downloaded(served, tmp_path):
    stored, http, answers = served
    finished = answers["finished"]
    listed = {each["id"]: each for each in get(http, "/v1/compilations").json()["compilations"]}
    assert answers["queued"]["id"] in listed
    assert_holds(listed[finished["id"]], finished)

    url = f"/v1/compilations/{finished['id']}"
    for path, digest in finished["files"].items():
        content = get(http, f"{url}/files/{path}").content
        assert f"sha256:{hashlib.sha256(content).hexdigest()}" == digest
    zipfile.ZipFile(io.BytesIO(get(http, f"{url}/bundle.zip").content)).extractall(tmp_path)
    with expecting_fallback(not suits_this_host(tmp_path)):
        session = graphkiln.load_session(tmp_path)
    assert_runs_like_the_original(stored, session)


def test_an_old_result_is_hosted_by_name_and_by_id(served):
    stored, http, answers = served
    named, old = get(http, "/v1/models/tiny").json(), answers["name"]
    if not suits_this_host(stored / "default"):  # Its portable graph runs, which was not checked.
        reason = named["summary"]["reason"]
        assert "compile it again" in reason
        doubt = {"verdict": "unverified", "reason": reason, "speed_up": None}
        old = old | {"summary": old["summary"] | doubt}
    assert_holds(named, old)
    assert_infers(stored, http, "tiny")
    assert_infers(stored, http, answers["finished"]["id"])


def test_a_job_queued_for_the_old_compiler_runs_on_the_new(served):
    stored, http, answers = served
    done = get(http, f"/v1/compilations/{answers['queued']['id']}?wait=120").json()
    assert (done["state"], done["summary"]["verdict"]) == ("succeeded", "verified")
    assert_infers(stored, http, done["id"])


@pytest.mark.parametrize("store", STORES)
def test_the_old_cache_is_counted_hosted_and_purged(stored, store):
    def records():
        return {path.parts[-3] for path in (stored / "data/store/v1/team").glob("*/*/*.json")}

    assert records() == {"graphs", "requests", "results", "tunings"}
    with serving(stored, store) as (http, answers):
        assert_holds(get(http, "/v1/cache").json(), answers["cache"] | {"max_age": CENTURY})
        assert_infers(stored, http, "tiny")
        http.delete("/v1/models/tiny").raise_for_status()
        purge = {"model": answers["finished"]["model"]}
        http.post("/v1/cache/prune", json=purge).raise_for_status()
        assert get(http, "/v1/cache").json()["bytes"] == 0
    assert records() == set()
