"""The processes that run models: what they inherit, what they use, and how they end."""

import asyncio
import contextlib
import ctypes
import logging
import os
import signal
import sys
from pathlib import Path

import psutil

from graphkiln_workers.process import confinement
from graphkiln_workers.settings import Settings

_PR_SET_CHILD_SUBREAPER = 36
_MAX_LINE_BYTES = 64 << 20

log = logging.getLogger(__name__)


async def start(
    module: str, folder: Path, *arguments: str | Path, **variables: str
) -> asyncio.subprocess.Process:
    """Run one of our modules confined to `folder`, which is also its first argument."""
    return await start_unconfined(confinement.__name__, module, folder, *arguments, **variables)


async def start_unconfined(
    module: str, *arguments: str | Path, **variables: str
) -> asyncio.subprocess.Process:
    """Run one of our modules, with pipes for its standard input and output."""
    # What runs a model needs no credentials, and a model must not choose its session options.
    withheld = ("AWS_", "GRAPHKILN_", "ORT_LOAD_CONFIG_FROM_MODEL")
    inherited = {
        name: text
        for name, text in os.environ.items()
        if not name.startswith(withheld) or name == confinement.OFF_SWITCH
    }
    return await asyncio.create_subprocess_exec(
        # -P keeps a stray onnx.py in the working folder from being imported.
        *(sys.executable, "-P", "-m", module),
        *arguments,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        # Importing numpy would otherwise start threads, which a process that forks must not have.
        env={**inherited, "OPENBLAS_NUM_THREADS": "1", **variables},
        limit=_MAX_LINE_BYTES,
        # Ctrl-C in a terminal must reach only the worker, or it would pass for a crash.
        start_new_session=True,
    )


def usual_cache_home() -> Path:
    """That of the user's own compiles. Raises `RuntimeError` if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def cache_home(settings: Settings) -> Path:
    """Where a worker keeps compiled objects, in the folder `graphkiln`.

    A service's user often has no home that it can write to. The data folder then stands in.
    """
    with contextlib.suppress(OSError, RuntimeError):
        home = usual_cache_home()
        (home / "graphkiln").mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(home / "graphkiln", os.W_OK | os.X_OK):
            return home
    home = settings.folder("cache/graphkiln").parent
    log.warning("cannot write in XDG_CACHE_HOME or ~/.cache: using %s", home)
    return home


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, so that none gets away."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_family(child: int) -> int:
    """Kill `child` and every other descendant of a process that adopts orphans; give its status.

    A child that is already exiting keeps its own status.
    """
    os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    while orphans := psutil.Process().children():
        for orphan in orphans:
            os.kill(orphan.pid, signal.SIGKILL)
            os.waitpid(orphan.pid, 0)
    return status


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped the process."""
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except psutil.NoSuchProcess:
        return False


def has_stopped_member(pid: int) -> bool:
    """The same for the process and all its descendants."""
    try:
        family = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return False
    return any(map(is_stopped, [pid, *(each.pid for each in family)]))


def describe_exit(status: int, where: str) -> str:
    if status == -signal.SIGKILL:
        return f"was killed{where}, perhaps because the host ran out of memory"
    if status < 0:
        return f"crashed{where}: {signal.strsignal(-status)}"
    return f"exited{where} with status {status}"
