"""Intel's OpenVINO, through onnxruntime-openvino. It compiles the graph as a session opens."""

import functools

from graphkiln.ort.kernels import openvino_devices
from graphkiln.runtime.providers import OPENVINO_PROVIDER
from graphkiln.targets.accelerator import require, started
from graphkiln.targets.target import Target

_SETTABLE = {"num_of_threads": "[1-9][0-9]{0,2}", "num_streams": "[1-9][0-9]?"}
# An NPU computes in float16 alone, so it could not be verified.
_DEVICES = ("CPU", "GPU")
# It keeps to the branch of the first run for as long as shapes stay, which few samples would show.
_WRONG = frozenset({"If"})


@functools.cache
def variants() -> list[Target]:
    """A variant for each kind of device that OpenVINO finds, the CPU first."""
    require(OPENVINO_PROVIDER)
    found = {name.partition(".")[0] for name in openvino_devices()}
    return [
        started(
            f"openvino:{device.lower()}",
            OPENVINO_PROVIDER,
            precisions=(),
            provider_options={"device_type": device, "precision": "FP32"},
            settable=_SETTABLE,
            compiles=True,
            wrong_kernels=_WRONG,
        )
        for device in _DEVICES
        if device in found
    ]
