"""What this host offers to a session that was finished for particular hardware."""

import functools
import importlib
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime import providers

ANY_ISA = "generic"
AVX2, AVX512, NEON = "avx2", "avx512", "neon"
VNNI, BF16 = "vnni", "bf16"

# The widest of these decides the block size of ONNX Runtime's convolution layout.
_X86_LEVELS = {"avx512f": AVX512, "avx2": AVX2, "avx": "avx"}
_NUMPY_SETTINGS = {"NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES"}


@dataclass(frozen=True)
class Fingerprint:
    """What a session graph depends on: the provider, the hardware and ONNX Runtime."""

    provider: str
    isa: str
    """The CPU's instruction set, or the GPU's architecture."""
    onnxruntime: str
    plugin: str = ""
    """The provider's own version, if it is installed apart from ONNX Runtime."""
    adapter: str = ""
    """The hardware that the provider's kernels were checked on, where `isa` does not name it."""

    def differences(self, oldest: str | None = None) -> list[str]:
        """How this host differs from the fingerprint; nothing if it can run the session graph.

        Any ONNX Runtime from the `oldest` on will do. Without one, it must be the same.
        """
        import onnxruntime

        found = []
        if (obstacle := providers.obstacle(self.provider)) is not None:
            found.append(obstacle)
        elif self.plugin != (plugin := providers.plugin_version(self.provider) or ""):
            found.append(f"it was built with {self.provider} {self.plugin} and this is {plugin}")
        elif self.adapter and self.adapter != (present := adapter(self.provider)):
            found.append(f"it was checked on {self.adapter} and this host has {present}")
        if self.provider == providers.CUDA_PROVIDER:
            here = next(iter(providers.cuda_architectures()), "no NVIDIA GPU")
            if self.isa != here:  # A session uses the first.
                found.append(f"it was built for {self.isa} and this host has {here}")
        elif self.isa not in (ANY_ISA, host_isa()):
            found.append(f"it was built for {self.isa} and this CPU is {host_isa()}")
        if not suits_version(self.onnxruntime, oldest, here := onnxruntime.__version__):
            need = f"needs ONNX Runtime {oldest} or later"
            need = need if oldest else f"was built with ONNX Runtime {self.onnxruntime}"
            found.append(f"it {need} and this is {here}")
        return found


def version_of(text: str) -> tuple[int, ...]:
    """The first two numbers of a version."""
    return tuple(map(int, re.findall(r"\d{1,9}", text)[:2]))


def suits_version(built_with: str, oldest: str | None, version: str) -> bool:
    """Whether this `version` of ONNX Runtime may open a session."""
    return version_of(version) >= version_of(oldest) if oldest else version == built_with


def adapter(provider: str) -> str:
    """The hardware for which a provider compiles its kernels on this host."""
    cards = providers.graphics_cards(provider)
    # OpenVINO has kernels for the CPU too, and so has a Vulkan driver that finds no GPU.
    uses_cpu = not cards or provider == providers.OPENVINO_PROVIDER
    return " and ".join([*cards, *[f"CPU {host_isa()}"] * uses_cpu])


@functools.cache
def host_isa() -> str:
    """This CPU's widest vector instructions, or its architecture where that decides them."""
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return NEON
    if not is_x86():
        return machine
    flags = _x86_flags()
    return next((isa for flag, isa in _X86_LEVELS.items() if flag in flags), "sse2")


def is_x86() -> bool:
    """Whether this CPU is Intel's or AMD's."""
    return platform.machine().lower() in ("x86_64", "amd64")


def loads_libraries() -> bool:
    """Whether this is the kind of system that native libraries are built for."""
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def has_feature(name: str) -> bool:
    """Whether this CPU has the instructions `name`, in its own vector width."""
    if host_isa() not in _X86_LEVELS.values():
        return False
    flags = {flag.replace("_", "") for flag in _x86_flags()}
    return ("avx512" if host_isa() == "avx512" else "avx") + name in flags


def saturates() -> bool:
    """Whether this CPU adds products of uint8 and int8 in 16 bits, where they do not fit."""
    return is_x86() and not has_feature(VNNI)


def lacks(need: str) -> bool:
    """Whether this CPU lacks what a session needs. Only x86 needs VNNI for exact results."""
    return saturates() if need == VNNI else not has_feature(need)


def _x86_flags() -> set[str]:
    """numpy asks the CPU itself, as ONNX Runtime does, but Linux knows more flags."""
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    asked = {name.lower() for name, present in features.items() if present}
    try:
        with Path("/proc/cpuinfo").open() as lines:
            listed = set(next(line for line in lines if line.startswith("flags")).split())
    except (OSError, StopIteration):
        return asked
    # Under an emulator, Linux describes the real CPU. numpy hides what its settings switch off.
    is_emulated = bool(listed & _X86_LEVELS.keys() - asked) and not _NUMPY_SETTINGS & set(
        os.environ
    )
    return asked if is_emulated else listed
