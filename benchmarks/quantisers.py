"""Quantise a model with ONNX Runtime's own tools. It runs in the peers' environment.

python benchmarks/quantisers.py quantize_dynamic|quantize_static MODEL OUT [SAMPLE ...]
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

# DequantizeLinear has a scale for each channel from this opset on.
_PER_CHANNEL_OPSET = 13
_FEW_MATMULS = 8


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, paths: Sequence[str]) -> None:
        self._feeds = (dict(np.load(path)) for path in paths)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantise(tool: str, source: Path, out: Path, samples: Sequence[str]) -> None:
    """With the tool's own preparation, and a scale for each channel of the weights."""
    model, prepared = onnx.load(source), out.with_suffix(".prepared.onnx")
    if next(each.version for each in model.opset_import if not each.domain) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    onnx.save(model, prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    if tool == "quantize_dynamic":
        quantization.quantize_dynamic(prepared, out, per_channel=True)
    else:
        operators = [node.op_type for node in model.graph.node]
        # In a transformer, one scale for a mask's huge values would leave nothing of the scores.
        is_transformer = operators.count("MatMul") > max(operators.count("Conv"), _FEW_MATMULS)
        static = functools.partial(
            quantization.quantize_static,
            prepared,
            out,
            op_types_to_quantize=["Conv", "Gemm", "MatMul"] if is_transformer else None,
            activation_type=quantization.QuantType.QUInt8,  # It has the fastest kernels on x86.
        )
        try:
            static(_Samples(samples), per_channel=True)
        except ValueError:  # It fails so on a bias with more than one axis, as magika has.
            static(_Samples(samples), per_channel=False)
    prepared.unlink()


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    quantise(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
