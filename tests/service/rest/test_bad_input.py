"""Bad input through the service: one message that names the cause, and nothing cached."""

import re

import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.protocol.wire import CompileRequest
from tests.service import models

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 90387606\n" % (
    b"7" * 64
)

# The model, its samples, the error's code, and a pattern for the cause.
BAD_FILES = {
    "empty": (b"", [], "invalid_model", "empty"),
    "truncated": (models.small()[:-12], [], "invalid_model", "truncated|cut"),
    "not ONNX": (b"<html>404</html>\n", [], "invalid_model", "not an ONNX"),
    "LFS pointer": (LFS_POINTER, [], "invalid_model", "LFS"),
    "missing data": (models.external("w.bin"), [], "invalid_model", "w.bin"),
    "data above": (models.external("../w.bin"), [], "invalid_model", "folder"),
    "data absolute": (models.external("/nowhere/w.bin"), [], "invalid_model", "folder"),
    "cyclic": (models.cyclic(), [], "invalid_model", "cycl"),
    "opset": (models.small(opset=999), [], "unsupported_model", "opset 999"),
    "sample shape": (
        models.small(),
        [models.sample(x=np.ones((2, 5), "f"))],
        "invalid_sample",
        "sample 1.*'x'",
    ),
    "sample name": (
        models.small(),
        [models.sample(z=np.ones((2, 4), "f"))],
        "invalid_sample",
        "sample 1.*'[xz]'",
    ),
    "sample format": (models.small(), [b"1,2,3,4"], "invalid_sample", "sample 1"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_fails_its_compilation(api, service, case):
    model, samples, code, cause = BAD_FILES[case]
    request = api.request(model, samples=samples)
    before = service.stored("blobs") | service.stored("results")

    for _ in range(2):
        failed = api.submit(request, 120)
        assert (failed.state, failed.cache, failed.error.code) == ("failed", "miss", code)
        assert (failed.files, failed.summary) == ({}, None)
        assert re.search(cause, failed.error.message), failed.error.message
        assert "\n" not in failed.error.message
        assert str(service.data_dir) not in failed.error.message
    assert service.stored("blobs") | service.stored("results") == before
    assert not list(service.data_dir.glob("scratch/*/files/*"))


@pytest.mark.parametrize(
    ("details", "code", "cause"),
    [
        ({"options": {"verfy": False}}, "invalid_options", "'verfy'.*'verify'"),
        ({"options": {"emit": 3}}, "invalid_options", "'emit'"),
        ({"options": {"é" * 9000: 1}}, "invalid_options", "unknown option"),
        ({"options": {"target": "tpu"}}, "unknown_target", "'tpu'.*cpu:generic"),
        ({"options": {"target": "cpu:z80"}}, "unknown_target", "'cpu:z80'.*cpu:generic"),
        ({"files": ["../w.bin"]}, "invalid_request", "leaves the model's folder"),
        ({"files": ["model.onnx"]}, "invalid_request", "kept for the model"),
        ({"files": ["model.onnx/w"]}, "invalid_request", "kept for the model"),
        ({"files": ["w", "w/a"]}, "invalid_request", "both a file and a folder"),
    ],
)
def test_a_bad_request_is_refused_at_once(api, details, code, cause):
    model = api.put(models.small())
    files = dict.fromkeys(details.get("files", []), model)
    request = CompileRequest(model=model, files=files, options=details.get("options", {}))
    newest = [found.id for found in api.page(1).compilations]
    with pytest.raises(GraphkilnError, match=cause) as caught:
        api.submit(request)
    assert caught.value.code == code
    assert [found.id for found in api.page(1).compilations] == newest
