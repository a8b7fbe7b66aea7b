"""What this host offers to a session that was finished for particular hardware."""

import functools
import importlib
import platform
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime import providers

ANY_ISA = "generic"
VNNI = "vnni"

# The widest of these decides the block size of ONNX Runtime's convolution layout.
_X86_LEVELS = {"avx512f": "avx512", "avx2": "avx2", "avx": "avx"}


@dataclass(frozen=True)
class Fingerprint:
    """What a session graph depends on: the provider, the hardware and ONNX Runtime."""

    provider: str
    isa: str
    """The CPU's instruction set, or the GPU's architecture."""
    onnxruntime: str
    plugin: str = ""
    """The provider's own version, if it is installed apart from ONNX Runtime."""

    def differences(self) -> list[str]:
        """How this host differs from the fingerprint; nothing if it can run the session graph."""
        import onnxruntime

        found = []
        if (obstacle := providers.obstacle(self.provider)) is not None:
            found.append(obstacle)
        elif self.plugin != (plugin := providers.plugin_version(self.provider) or ""):
            found.append(f"it was built with {self.provider} {self.plugin} and this is {plugin}")
        if self.provider == providers.CUDA_PROVIDER:
            if self.isa not in (present := providers.cuda_architectures()):
                here = ", ".join(present) or "no NVIDIA GPU"
                found.append(f"it was built for {self.isa} and this host has {here}")
        elif self.isa not in (ANY_ISA, host_isa()):
            found.append(f"it was built for {self.isa} and this CPU is {host_isa()}")
        if self.onnxruntime != onnxruntime.__version__:
            versions = f"{self.onnxruntime} and this is {onnxruntime.__version__}"
            found.append(f"it was built with ONNX Runtime {versions}")
        return found


@functools.cache
def host_isa() -> str:
    """This CPU's widest vector instructions, or its architecture where that decides them."""
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return "neon"
    if machine not in ("x86_64", "amd64"):
        return machine
    flags = _x86_flags()
    return next((isa for flag, isa in _X86_LEVELS.items() if flag in flags), "sse2")


def has_feature(name: str) -> bool:
    """Whether this CPU has the instructions `name`, in its own vector width."""
    if host_isa() not in _X86_LEVELS.values():
        return False
    flags = {flag.replace("_", "") for flag in _x86_flags()}
    return ("avx512" if host_isa() == "avx512" else "avx") + name in flags


def _x86_flags() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return set(next(line for line in lines if line.startswith("flags")).split())
    except (OSError, StopIteration):
        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        return {name.lower() for name, present in features.items() if present}
