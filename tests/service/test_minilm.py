"""A real model, the way a user would send it."""

import json
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime

import graphkiln
from graphkiln.protocol.wire import CompileRequest
from graphkiln.runtime.manifest import digest_of
from tests.needs import missing
from tests.service.callers import GrpcCaller
from tests.service.harness import Service

IDS = np.array([[101, 7592, 2088, 102], [101, 2742, 102, 0]])
INPUTS = {"input_ids": IDS, "attention_mask": np.sign(IDS), "token_type_ids": 0 * IDS}


def minilm():
    try:
        found = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        missing(f"MiniLM cannot be downloaded: {error}")
    return Path(found)


def test_minilm_is_compiled_once(tmp_path):
    curl, model = shutil.which("curl") or missing("curl is not on PATH"), minilm()

    with Service(tmp_path / "data") as service, GrpcCaller(service) as api:
        url = f"{service.rest_url}/v1/compilations?wait=280"
        command = [curl, "-sS", "--noproxy", "*", "-F", f"model=@{model}", url]
        first = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert (first["state"], first["cache"]) == ("succeeded", "miss"), first
        assert first["summary"]["verdict"] == "verified"
        assert first["summary"]["nodes_after"] < first["summary"]["nodes_before"]

        again = api.submit(CompileRequest(model=digest_of(model)))
        assert (again.cache, again.files) == ("hit", first["files"])

    with Service(tmp_path / "data") as service, graphkiln.Client(service.grpc_url) as client:
        restarted = client.compile(model, tmp_path / "bundle").compilation
        assert (restarted.cache, restarted.files) == ("hit", first["files"])
        assert service.metric("graphkiln_uploaded_bytes_total") == 0

    (expected,) = onnxruntime.InferenceSession(model).run(None, INPUTS)
    (actual,) = graphkiln.load_session(tmp_path / "bundle").run(None, INPUTS)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
