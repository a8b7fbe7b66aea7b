"""Make a host busy for some processes alone."""

import contextlib
import os
import subprocess


@contextlib.contextmanager
def crowded(pids, rivals):
    """Hold these processes to one core, on which `rivals` others spin."""
    cores = os.sched_getaffinity(0)
    with contextlib.ExitStack() as held:
        spinning = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(rivals)]
        for rival in spinning:
            held.callback(held.enter_context(rival).kill)
        for pid in (*pids, *(rival.pid for rival in spinning)):
            os.sched_setaffinity(pid, [min(cores)])
            held.callback(os.sched_setaffinity, pid, cores)
        yield
