"""How much work the kernels offer to more cores than this machine has, from their tasks' times."""

import ctypes
import heapq
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from benchmarks.compiling import try_compile
from benchmarks.measure import print_table
from benchmarks.workspace import Workspace
from graphkiln.backend.native import toolchain
from graphkiln.runtime.host import host_isa

_CORES = 16, 64
_RUNS = 7
# What starting and joining a parallel loop costs.
_FORK_SECONDS = 3e-6

Loop = NDArray[np.float64]
"""The seconds of each task."""


def _logged_loops(bundle: Path, sample: Path) -> dict[int, list[Loop]]:
    """The loops of a run, by the number of cores that they are cut for.

    A task has the least of its times, since one interruption would otherwise hold up a whole loop.
    """
    code = (bundle / "ir/session/kernels.c").read_text()
    code += Path(__file__).with_name("tasks.c").read_text()
    wraps = "-Wl,--wrap=run_tasks", "-Wl,--wrap=thread_count"
    (folder := bundle / "logging").mkdir()
    path = toolchain.build_library(code, toolchain.for_host(host_isa()), folder, wraps)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(str(path))
    graph = json.loads((bundle / "manifest.json").read_text())["faster"][0]["session"]["model"]
    session, feed = ort.InferenceSession(bundle / graph, options), dict(np.load(sample))
    library = ctypes.CDLL(path)
    threads, count = (ctypes.c_int64.in_dll(library, name) for name in ("THREADS", "ENTRY_COUNT"))

    def log(cores: int) -> NDArray[np.float64]:
        library.log_serial_work()
        threads.value, count.value = cores, 0
        session.run(None, feed)
        library.log_serial_work()
        return np.array((ctypes.c_double * 2 * count.value).in_dll(library, "ENTRIES"))

    rounds = [{cores: log(cores) for cores in (1, *_CORES)} for _ in range(_RUNS)]
    return {
        cores: np.split(
            np.min([each[cores][:, 1] for each in rounds], axis=0),
            np.flatnonzero(np.diff(first[:, 0])) + 1,
        )
        for cores, first in rounds[0].items()
    }


def _seconds_on(cores: int, loop: Loop) -> float:
    """Each task goes to the first core that is free."""
    busy = [0.0] * cores
    for seconds in loop:
        heapq.heapreplace(busy, busy[0] + seconds)
    return max(busy) + (_FORK_SECONDS if len(loop) > 1 else 0)


def _cells(cores: int, loops: Sequence[Loop], alone: float) -> list[str]:
    """The tasks, the speed-up over `alone`, and the share of the time in which one core works."""
    seconds = sum(_seconds_on(cores, loop) for loop in loops)
    tasks = sum(len(loop) for loop in loops if len(loop) > 1)
    serial = sum(loop[0] for loop in loops if len(loop) == 1)
    return [str(tasks), f"{alone / seconds:.1f}", f"{serial / seconds:.0%}"]


def _rows(workspace: Workspace) -> Iterator[list[str]]:
    for name in workspace.names:
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            bundle, sample = Path(scratch, "out"), workspace.samples(name)[0]
            try_compile(workspace, name, bundle, "--no-verify", "--no-measure", "--dump-ir")
            loops = _logged_loops(bundle, sample)
        alone = sum(loop.sum() for loop in loops[1])
        yield [name, *(cell for cores in _CORES for cell in _cells(cores, loops[cores], alone))]


def run(workspace: Workspace) -> None:
    """Print the table."""
    header = (cell for n in _CORES for cell in (f"Tasks for {n} cores", "Speed-up", "Serial"))
    print_table("Parallel work", ["Model", *header], _rows(workspace))
