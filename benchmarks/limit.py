"""The least time that a model's multiplications can take: their number, over the core's peak."""

import functools
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from graphkiln.runtime.host import VNNI, has_feature

Shape = Sequence[int]

# How many products are summed into each element of the output, from the shapes of the operands.
_DEPTH = {
    "MatMul": lambda a, b, out: a[-1],
    "Gemm": lambda a, b, out: math.prod(a) // out[0],
    "Conv": lambda a, b, out: math.prod(b[1:]),
    "ConvTranspose": lambda a, b, out: math.prod(a) * math.prod(b[1:]) / math.prod(out),
    # Four gates, each from the input and from the state.
    "LSTM": lambda a, b, out: 4 * (a[-1] + out[-1]),
    # A core multiplies bytes twice as fast as floats, or with VNNI four times.
    "MatMulInteger": lambda a, b, out: a[-1] / (4 if has_feature(VNNI) else 2),
}


@functools.cache
def peak_rate() -> float:
    """Measure one core's float32 operations a second."""
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("peak.c"), Path(scratch, "peak")
        flags = ["-O2", "-mcpu=native", "-ffp-contract=fast", "-o", program]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", source, *flags], check=True)
        return float(subprocess.check_output([program]))


def count_operations(model: Path, sample: Path) -> int:
    """The multiplications and additions of the matmuls and convolutions that run on `sample`."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
        # The profile has no shape for a weight that was packed.
        options.add_session_config_entry("session.disable_prepacking", "1")
        session = ort.InferenceSession(model, options)
        session.run(None, dict(np.load(sample)))
        events = json.loads(Path(session.end_profiling()).read_text())
    total = 0
    for node in (event["args"] for event in events if event["name"].endswith("_kernel_time")):
        if depth := _DEPTH.get(node["op_name"]):
            (a, b, *_), (out, *_) = (
                _shapes(node["input_type_shape"]),
                _shapes(node["output_type_shape"]),
            )
            total += round(2 * math.prod(out) * depth(a, b, out))
    return total


def _shapes(operands: list[dict[str, Shape]]) -> list[Shape]:
    return [shape for operand in operands for shape in operand.values()]
