import json
import subprocess
import sys

import pytest

from tests.service import models
from tests.service.harness import environment


@pytest.mark.parametrize(
    ("model", "variable", "value", "code", "status"),
    [
        (models.endless, "GRAPHKILN_COMPILE_TIMEOUT", "3", "time_limit", 1),
        (models.hungry, "GRAPHKILN_COMPILE_MEMORY", "350MiB", "memory_limit", 1),
        (models.endless, "GRAPHKILN_COMPILE_MEMORY", "plenty", "invalid_settings", 2),
    ],
)
def test_a_local_compile_keeps_to_a_limit(model, variable, value, code, status, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model())
    done = subprocess.run(
        [sys.executable, "-m", "graphkiln_cli", "compile", "m.onnx", "-o", "out", "--json"],
        env=environment(**{variable: value}),
        cwd=tmp_path,
        capture_output=True,
        timeout=120,
        check=False,
    )
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["code"]) == (status, code)
    assert variable in error["message"]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
