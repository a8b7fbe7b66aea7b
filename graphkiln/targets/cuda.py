"""NVIDIA's GPUs, through onnxruntime-gpu."""

import functools

from graphkiln.ort.session import OrtError
from graphkiln.runtime.providers import CUDA_PROVIDER, cause_of, cuda_architectures
from graphkiln.targets import support
from graphkiln.targets.accelerator import NUMBER, SWITCH, require, started
from graphkiln.targets.target import InexactOption, Target, UnavailableError

_SETTABLE = {
    "arena_extend_strategy": "kNextPowerOfTwo|kSameAsRequested",
    "cudnn_conv_algo_search": "EXHAUSTIVE|HEURISTIC|DEFAULT",
    "cudnn_conv_use_max_workspace": SWITCH,
    "gpu_mem_limit": NUMBER,
    "prefer_nhwc": SWITCH,
    "use_tf32": SWITCH,
}
# TensorFloat-32 keeps ten bits of each operand, which is lower precision that nobody asked for.
EXACT = {"use_tf32": "0"}
_TF32 = InexactOption("use_tf32", "1", precision="tf32")


@functools.cache
def variants() -> list[Target]:
    """The first GPU that the driver shows. `CUDA_VISIBLE_DEVICES` chooses which that is."""
    require(CUDA_PROVIDER)
    first = cuda_architectures()[0]
    target = started(
        f"cuda:{first}",
        CUDA_PROVIDER,
        first,
        precisions=("fp16",),
        provider_options=EXACT,
        settable=_SETTABLE,
        inexact_option=_TF32,
    )
    try:
        support.try_convolution(target)
    except OrtError as error:  # Or else every model's convolutions would back off as wrong.
        advice = "they need cuDNN, which comes with onnxruntime-gpu[cuda,cudnn]"
        raise UnavailableError(f"convolutions fail: {cause_of(error)}; {advice}") from None
    return [target]
