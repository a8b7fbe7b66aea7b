"""Make an execution provider usable in this process, and say what it runs on."""

import contextlib
import ctypes
import functools
import importlib
import re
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
# By CUDA's major version: the oldest release of the driver, and the oldest GPU, that it runs on.
_CUDA_NEEDS = {12: (525, 50), 13: (580, 75)}
_LIBRARY_FAILURE = re.compile(r"\bCU[A-Z]+ failure -?\d+: [^;]*[^; ]")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|_ALLOC(ATION)?_FAILED|Failed to allocate memory|smaller than requested bytes"
)
_CAUSE_LENGTH = 400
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
    if provider != CUDA_PROVIDER:
        return None
    cuda = getattr(onnxruntime, "cuda_version", None)
    if (fault := _cuda_fault(onnxruntime.__version__, cuda)) is None:
        # It prints what it misses, and standard output is for the caller's results.
        with contextlib.redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()  # It finds CUDA's libraries where pip has put them.
    return fault


def _cuda_fault(version: str, cuda: str | None) -> str | None:
    """Why this host's driver or first GPU is no good for an ONNX Runtime built with `cuda`."""
    driver, found = _cuda_driver(), cuda_architectures()
    if driver is None or not found:
        return "NVIDIA's driver is missing or shows no GPU"
    major = next((each for each in _CUDA_NEEDS if (cuda or "").startswith(f"{each}.")), None)
    if major is None:
        return None
    release, oldest = _CUDA_NEEDS[major]
    built = f"onnxruntime-gpu {version} is built with CUDA {major}, which needs"
    older = "an onnxruntime-gpu for an older CUDA"
    if int(found[0].removeprefix("sm_")) < oldest:
        return f"{built} sm_{oldest} or later, and the first GPU is {found[0]}; install {older}"
    number = ctypes.c_int()
    if (
        not driver.cuDriverGetVersion(ctypes.byref(number))
        and (has := number.value // 1000) < major
    ):
        fault = f"driver {release} or later, and this one is for CUDA {has}"
        return f"{built} {fault}; upgrade it, or install {older}"
    return None


def cause_of(error: BaseException) -> str:
    """What a provider's error says. That comes last, after the C++ signatures of its callers."""
    text = " ".join(str(error).split())
    if failure := _LIBRARY_FAILURE.search(text):
        return failure[0]
    return text if len(text) <= _CAUSE_LENGTH else "..." + text[3 - _CAUSE_LENGTH :]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed. ONNX Runtime has no code for that, so its words decide."""
    return _OUT_OF_MEMORY.search(str(error)) is not None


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


def _cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def cuda_architectures() -> list[str]:
    """The architecture of each GPU that NVIDIA's driver shows, such as `sm_90`."""
    if (driver := _cuda_driver()) is None:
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
