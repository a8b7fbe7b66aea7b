"""Find out which of ONNX Runtime's optimisers change a model.

No API lists them. Their names are only logged, from native code to standard error, so the model is
opened in a child process: redirecting this one's would swallow the output of its other threads.
"""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from graphkiln.runtime.providers import plugin_library

_SCRIPT = """
import sys, onnxruntime
options = onnxruntime.SessionOptions()
options.log_severity_level = 1
options.intra_op_num_threads = 1
onnxruntime.set_default_logger_severity(1)
_, model, provider, plugin, *disabled = sys.argv
if plugin:
    onnxruntime.register_execution_provider_library("plugin", plugin)
onnxruntime.InferenceSession(model, options, providers=[provider], disabled_optimizers=disabled)
"""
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


def suspects(model: Path, provider: str, disabled: Sequence[str]) -> list[str]:
    """Optimisers that could be behind a wrong session: those that changed `model` come first."""
    plugin = plugin_library(provider) or ""
    child = subprocess.run(
        [sys.executable, "-P", "-c", _SCRIPT, str(model), provider, plugin, *disabled],
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    logged = _LOGGED.findall(child.stderr.decode(errors="replace"))
    changed = [name for name, modified in logged if modified == "1"]
    # One that fails may not get as far as its log line, so the others are suspects too.
    names = changed + [name for name, _ in logged] if child.returncode else changed
    return list(dict.fromkeys(each for name in names for each in (*_GROUPED.get(name, ()), name)))
