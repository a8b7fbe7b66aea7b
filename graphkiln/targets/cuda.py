"""NVIDIA's GPUs, through onnxruntime-gpu."""

import functools

from graphkiln.runtime.providers import CUDA_PROVIDER, cuda_architectures
from graphkiln.targets.accelerator import NUMBER, SWITCH, require, started
from graphkiln.targets.target import Target, UnavailableError

_SETTABLE = {
    "arena_extend_strategy": "kNextPowerOfTwo|kSameAsRequested",
    "cudnn_conv_algo_search": "EXHAUSTIVE|HEURISTIC|DEFAULT",
    "cudnn_conv_use_max_workspace": SWITCH,
    "gpu_mem_limit": NUMBER,
    "prefer_nhwc": SWITCH,
    "use_tf32": SWITCH,
}
# TensorFloat-32 keeps ten bits of each operand, which is lower precision that nobody asked for.
_DEFAULTS = {"use_tf32": "0"}


@functools.cache
def variants() -> list[Target]:
    """The first GPU that the driver shows. `CUDA_VISIBLE_DEVICES` chooses which that is."""
    require(CUDA_PROVIDER)
    if not (found := cuda_architectures()):
        raise UnavailableError("NVIDIA's driver is missing or shows no GPU")
    return [
        started(
            f"cuda:{found[0]}",
            CUDA_PROVIDER,
            found[0],
            precisions=("fp16",),
            provider_options=_DEFAULTS,
            settable=_SETTABLE,
        )
    ]
