"""The memory of a process that opens one session and runs it: `footprint.py PATH SAMPLE`."""

import ctypes
import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from graphkiln import load_session

_RUNS = 3


class Footprint(NamedTuple):
    """Sizes are in MB of resident memory."""

    run: float
    """What the runs add at their peak, without the pages of mapped weights."""
    process: float
    """What opening and running add at their peak, with those."""
    faults: int
    """The page faults of one more run. A race hides them: its candidates share an allocator."""


def measure(path: Path, sample: Path) -> Footprint:
    """That of a bundle, or of a model in a default session, on one thread."""
    command = [sys.executable, "-P", __file__, path, sample]
    return Footprint(*json.loads(subprocess.check_output(command)))


def _status(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _own(path: Path, sample: Path) -> Footprint:
    feed, start = dict(np.load(sample)), _status("VmRSS")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = (
        load_session(path, threads=1) if path.is_dir() else ort.InferenceSession(path, options)
    )
    opening = _status("VmHWM")
    # Memory that opening has freed would otherwise hide what a run takes.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    opened = _status("RssAnon")
    for _ in range(_RUNS):
        session.run(None, feed)
    peak = _status("VmHWM")
    run, faults = peak - _status("RssFile") - opened, _faults()
    session.run(None, feed)
    return Footprint(run, max(opening, peak) - start, _faults() - faults)


if __name__ == "__main__":
    print(json.dumps(_own(*map(Path, sys.argv[1:]))))
