"""Name what decides the outcome of tuning, so that new weights need no new races."""

import hashlib
import json
import platform
from collections.abc import Sequence
from pathlib import Path

import onnx

from graphkiln import targets
from graphkiln.ir.digest import structure_digest
from graphkiln.options import Options
from graphkiln.runtime import capacity
from graphkiln.verification.samples import read_npz
from graphkiln.version import compiler_version

_IRRELEVANT = {
    "dump_ir",
    "error_metric",
    "max_error",
    "precision",
    "require_verified",
    "tune_seconds",
}
# Tensors of these types are sizes, axes and conditions: a part of the graph, not weights.
_STRUCTURAL = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)


def tuning_key(model: Path, samples: Sequence[Path], options: Options) -> str:
    """Equal for the same graph, shapes of samples, options, threads, CPU model and versions."""
    parts = [
        structure_digest(model, lambda tensor: tensor.data_type in _STRUCTURAL),
        [_shapes(sample) for sample in samples],
        options.model_dump(mode="json", exclude=_IRRELEVANT),
        options.threads or capacity.cores(),
        cpu_model(),
        repr(targets.resolve(options.target).fingerprint),
        compiler_version(),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def cpu_model() -> list[str]:
    """What the first processor is. Virtual machines give many models the same name."""
    fields = ("model name", "cpu family", "model", "cache size", "CPU implementer", "CPU part")
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return [platform.machine(), platform.processor()]
    return [line for line in first.splitlines() if line.partition(":")[0].strip() in fields]


def _shapes(sample: Path) -> dict[str, object]:
    return {name: array.shape for name, array in read_npz(sample, 1).items()}
