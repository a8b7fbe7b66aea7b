"""Find out which of ONNX Runtime's optimisers change a model.

No API lists them. Their names are only logged, from native code to standard error, so the model is
opened in a child process: redirecting this one's would swallow the output of its other threads.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime as ort

from graphkiln.ort.session import open_session
from graphkiln.runtime.manifest import SessionSpec

_LOGGED = re.compile(r"GraphTransformer (\S+) modified: (\d)")

# Small rules are logged only as their group, but can be disabled one by one.
_GROUPED = {
    "Level1_RuleBasedTransformer": (
        *("CastChainElimination", "CastElimination", "ConvAddFusion", "ConvBNFusion"),
        *("ConvMulFusion", "DivMulFusion", "EliminateDropout", "EliminateIdentity"),
        *("EliminateSlice", "ExpandElimination", "FuseReluClip", "GemmSumFusion"),
        *("GemmTransposeFusion", "LabelEncoderFusion", "MatMul_BatchNormalization_Fusion"),
        *("NoopElimination", "NotWhereFusion", "Pad_Fusion", "PreShapeNodeElimination"),
        "UnsqueezeElimination",
    ),
    "Level2_RuleBasedTransformer": ("ClipQuantRewrite", "ReluQuantRewrite"),
}

UNSOUND = frozenset({"DoubleQDQPairsRemover", "GatherToSliceFusion"})
"""These gain next to nothing, and go wrong only on inputs that verification may well not try."""


def suspects(folder: Path, spec: SessionSpec) -> list[str]:
    """Optimisers that could be behind a wrong session: those that changed the graph come first."""
    paths = str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, folder, json.dumps(vars(spec))],
        env=os.environ
        | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    logged = _LOGGED.findall(child.stderr.decode(errors="replace"))
    changed = [name for name, modified in logged if modified == "1"]
    # One that fails may not get as far as its log line, so the others are suspects too.
    names = changed + [name for name, _ in logged] if child.returncode else changed
    return list(dict.fromkeys(each for name in names for each in (*_GROUPED.get(name, ()), name)))


if __name__ == "__main__":
    ort.set_default_logger_severity(1)
    _spec = SessionSpec(**json.loads(sys.argv[2]))
    open_session(Path(sys.argv[1]), _spec, log_severity_level=1, intra_op_num_threads=1)
