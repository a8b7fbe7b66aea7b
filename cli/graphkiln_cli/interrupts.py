"""End a command at Ctrl-C, whatever it is doing, and all that it has started.

Python raises `KeyboardInterrupt` between its own steps, which some native calls never let it take:
ONNX Runtime 1.24 does not while it opens a session. The signal's number is still written to a pipe
at once. A small process waits at the other end. It ends the command's children, such as a C
compiler, and the command too if that does not answer.
"""

import contextlib
import math
import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

from graphkiln import scratch

STATUS = 130

_ANSWER = b"\0"
_ANSWER_SECONDS = 2
# It may have to reach a service, to cancel a compile there.
_CLEAN_UP_SECONDS = 30
# A wrapper such as `timeout` passes on a signal that the whole process group has already had.
_ECHO_SECONDS = 0.5
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Watch over the signals that the command handles. No thread may have been started."""
    if sys.platform == "win32":
        yield
        return
    numbers = {
        int(number): handler
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if callable(handler := signal.getsignal(number))
    }
    listening, told = os.pipe()
    command, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if (watcher := os.fork()) == 0:
        try:
            os.closerange(0, listening)
            os.close(told)
            _watch(command, listening, set(numbers))
        finally:
            os._exit(0)

    answered = -math.inf

    def answer(number: int, frame: FrameType | None) -> None:
        nonlocal answered
        if time.monotonic() - answered > _ECHO_SECONDS:
            answered = time.monotonic()
            with contextlib.suppress(OSError):
                os.write(told, _ANSWER)
            numbers[number](number, frame)

    os.close(listening)
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    for number in numbers:
        signal.signal(number, answer)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
    finally:
        for number, handler in numbers.items():
            signal.signal(number, handler if answered < 0 else signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        os.close(told)
        os.waitpid(watcher, 0)


def leave(status: int = STATUS) -> NoReturn:
    """Exit without waiting for the threads that are still in ONNX Runtime."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _watch(command: int, pipe: int, numbers: set[int]) -> None:
    import psutil

    process = psutil.Process(command)
    while not numbers & set(heard := os.read(pipe, 64)):
        if not heard:
            return
    started = time.monotonic()
    while True:
        for child in process.children(recursive=True):
            if child.pid != os.getpid():
                with contextlib.suppress(psutil.Error):
                    child.kill()
        allowed = _CLEAN_UP_SECONDS if _ANSWER in heard else _ANSWER_SECONDS
        if time.monotonic() - started > allowed:
            break
        if select.select([pipe], [], [], _POLL_SECONDS)[0]:
            if not (more := os.read(pipe, 64)):
                return
            heard += more
    # It holds a lock in each of its scratch folders.
    places = {Path(file.path).parent.parent for file in process.open_files()}
    process.kill()
    # The locks go with its last thread, which may end after the process is listed as dead.
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            time.sleep(_POLL_SECONDS)
    for place in places:
        scratch.sweep(place)
