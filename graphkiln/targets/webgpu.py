"""WebGPU: any GPU with Vulkan, Direct3D 12 or Metal. Shaders are compiled as a session runs."""

import functools

from graphkiln.runtime.providers import WEBGPU_PROVIDER
from graphkiln.targets.accelerator import SWITCH, started
from graphkiln.targets.target import Target

_SETTABLE = {
    "enableInt64": SWITCH,
    "powerPreference": "high-performance|low-power",
    "preferredLayout": "NCHW|NHWC",
    "storageBufferCacheMode": "disabled|lazyRelease|simple|bucket",
    "validationMode": "disabled|wgpuOnly|basic|full",
}


@functools.cache
def variants() -> list[Target]:
    """The one variant. Its fingerprint names the adapters, whose drivers differ in their faults."""
    return [started("webgpu", WEBGPU_PROVIDER, precisions=("fp16",), settable=_SETTABLE)]
