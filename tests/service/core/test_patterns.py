import json
from pathlib import Path

import onnx
import pytest

import graphkiln
from tests.outlines import calls
from tests.service import models

EXAMPLE = Path(__file__).parents[3] / "examples/patterns.yaml"


def test_a_file_of_patterns_is_one_request_over_curl_and_grpc(service, digits, tmp_path):
    files = {"model": digits.read_bytes(), "patterns": EXAMPLE.read_bytes()}
    options = {"options": json.dumps({"fuse_groups": True})}
    first = service.http.post("/v1/compilations?wait=120", files=files, data=options).json()
    assert (first["state"], first["summary"]["verdict"]) == ("succeeded", "verified")
    with graphkiln.Client(service.grpc_url) as client:
        report = client.compile(digits, tmp_path / "out", patterns=EXAMPLE, fuse_groups=True)
    assert report.compilation.cache == "hit"
    assert [len(pattern.matches) for pattern in report.patterns] == [1, 1]
    found = calls(onnx.load(tmp_path / "out/model.onnx"))
    assert {"Conv BatchNormalization Relu", "MatMul Add"} < set(found)


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        ([{"name": "p", "nodes": {"a": {"op": "Rleu"}}}], r"patterns\[0\].nodes.a.op: there is no"),
        (str(EXAMPLE), "patterns: expected a list"),
    ],
)
def test_a_bad_pattern_is_refused_at_once(api, patterns, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        api.compile(models.small(), patterns=patterns)
    assert caught.value.code == "invalid_options"


def test_a_bad_file_of_patterns_is_refused_with_its_line(service):
    files = {"patterns": b"name: p\nnodes:\n  a: {op: Rleu}", "model": models.small()}
    answer = service.http.post("/v1/compilations", files=files)
    assert (answer.is_client_error, "line 3" in answer.json()["detail"]) == (True, True)
