"""Make an execution provider usable in this process, and say what it runs on."""

import ctypes
import functools
import importlib
import sys
import threading
from importlib import metadata

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
OPENVINO_PROVIDER = "OpenVINOExecutionProvider"
WEBGPU_PROVIDER = "WebGpuExecutionProvider"

MEMORY_KINDS = {CUDA_PROVIDER: "cuda", WEBGPU_PROVIDER: "webgpu"}
"""The providers whose tensors can stay on the device, and what I/O binding calls their memory."""

_PACKAGES = {
    CUDA_PROVIDER: "onnxruntime-gpu",
    OPENVINO_PROVIDER: "onnxruntime-openvino",
    WEBGPU_PROVIDER: "onnxruntime-ep-webgpu",
}
_PLUGINS = frozenset({WEBGPU_PROVIDER})
_COMPUTE_CAPABILITY = (75, 76)  # The driver's numbers for its major and minor part.
_starting = threading.Lock()


def obstacle(provider: str) -> str | None:
    """Load `provider` if that is needed. If it cannot be used here, say why."""
    with _starting:
        return None if provider == CPU_PROVIDER else _start(provider)


@functools.cache
def _start(provider: str) -> str | None:
    import onnxruntime

    def has_device() -> bool:
        return any(device.ep_name == provider for device in onnxruntime.get_ep_devices())

    if (library := plugin_library(provider)) is not None:
        try:
            if not has_device():  # The host program may have registered it.
                onnxruntime.register_execution_provider_library(f"graphkiln.{provider}", library)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            return f"{provider} does not load: {' '.join(str(error).split())}"
        return None if has_device() else f"{provider} finds no GPU"
    if provider not in onnxruntime.get_available_providers():
        hint = f"; it comes with {_PACKAGES[provider]}" if provider in _PACKAGES else ""
        return f"{provider} is not available here{hint}"
    if provider == CUDA_PROVIDER:
        onnxruntime.preload_dlls()  # It finds CUDA's libraries where pip has put them.
    return None


def plugin_library(provider: str) -> str | None:
    """The shared library of a provider that is installed beside ONNX Runtime."""
    if plugin_version(provider) is None:
        return None
    return str(importlib.import_module(_PACKAGES[provider].replace("-", "_")).get_library_path())


def plugin_version(provider: str) -> str | None:
    """The version of such a provider."""
    try:
        return metadata.version(_PACKAGES[provider]) if provider in _PLUGINS else None
    except metadata.PackageNotFoundError:
        return None


def graphics_cards(provider: str) -> list[str]:
    """The vendor's and the model's number of each GPU that a provider, once loaded, finds."""
    import onnxruntime

    found = (each.device for each in onnxruntime.get_ep_devices() if each.ep_name == provider)
    gpus = (each for each in found if each.type == onnxruntime.OrtHardwareDeviceType.GPU)
    return sorted({f"GPU {each.vendor_id:04x}:{each.device_id:04x}" for each in gpus})


def cuda_architectures() -> list[str]:
    """The architecture of each GPU that NVIDIA's driver shows, such as `sm_90`."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, number = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []

    def attribute(name: int, device: int) -> str:
        driver.cuDeviceGetAttribute(ctypes.byref(number), name, device)
        return str(number.value)

    return [
        "sm_" + "".join(attribute(part, device) for part in _COMPUTE_CAPABILITY)
        for device in range(count.value)
    ]
