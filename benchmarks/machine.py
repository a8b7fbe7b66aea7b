"""What the figures of a run were measured on."""

import os
import platform
from pathlib import Path

import onnxruntime as ort

from benchmarks.limit import peak_rate
from benchmarks.measure import print_table
from benchmarks.workspace import Workspace

_FEATURES = {
    "AVX2": {"avx2"},
    "AVX-512": {"avx512f"},
    "NEON": {"asimd"},
    "VNNI": {"avx512_vnni", "avx_vnni"},
    "bf16": {"avx512_bf16", "bf16"},
}


def _cpu() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def features() -> list[str]:
    """Those of the CPU's instruction sets that the figures depend on."""
    flags = set(" ".join(_cpu().values()).split())
    return [name for name, spellings in _FEATURES.items() if flags & spellings]


def run(_: Workspace) -> None:
    """Print the table."""
    cpu = _cpu()
    name = [cpu.get("model name", platform.machine())]
    name += [f"{key} {cpu[key]}" for key in ("cpu family", "model", "CPU part") if key in cpu]
    header = "CPU", "Cores", "Instructions", "A core's peak, GFLOP/s", "Python", "ONNX Runtime"
    hardware = ", ".join(name), len(os.sched_getaffinity(0)), ", ".join(features())
    row = *hardware, round(peak_rate() / 1e9), platform.python_version(), ort.__version__
    print_table("Machine", header, [row])
