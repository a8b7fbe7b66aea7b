"""How long this process's threads are kept from a core by other work on the host.

On a busy host the wall clock counts other programs' time too, and is off by ten times or more.
Linux records how long each thread has waited for a core. Other systems do not, and seem quiet here.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_THREADS = Path("/proc/self/task")
# Waking a thread takes some microseconds on a quiet host too. Waiting for a core takes far longer.
_WAKING_SECONDS = 1e-4
_BUSY_SHARE, _IDLE_SHARE = 0.15, 0.05
_PROBE_SECONDS = 0.05


class _Account(NamedTuple):
    """A thread's seconds on a core and in the queue for one, and how often it got one."""

    ran: float = 0
    waited: float = 0
    turns: int = 0


def _account(thread: str) -> _Account:
    with contextlib.suppress(OSError):  # The thread may have ended.
        ran, waited, turns = map(int, (_THREADS / thread / "schedstat").read_bytes().split())
        return _Account(ran / 1e9, waited / 1e9, turns)
    return _Account()


def _accounts() -> dict[str, _Account]:
    return {path.name: _account(path.name) for path in _THREADS.glob("*")}


def _own_thread() -> str:
    return str(threading.get_native_id())


def _waited() -> float:
    """The seconds that the calling thread has waited for a core so far."""
    return _account(_own_thread()).waited


def seconds_of(run: Callable[[], object], repeats: int) -> float:
    """The time of `repeats` calls, less what the calling thread has waited for a core in them."""
    before, worked, started = _waited(), time.thread_time(), time.perf_counter()
    for _ in range(repeats):
        run()
    seconds, worked = time.perf_counter() - started, time.thread_time() - worked
    # A wait just outside the clock's readings is taken off too, but no run is faster than its work.
    return min(seconds, max(seconds - (_waited() - before), worked))


class Watch:
    """Watches the process's threads from now on."""

    def __init__(self) -> None:
        self._before, self._started = _accounts(), time.perf_counter()

    @property
    def is_disturbed(self) -> bool:
        """Whether the caller's times mean nothing, even without what it has waited itself.

        That is so where threads share work, since one that waits for a core holds up the others.
        """
        seconds, spent = time.perf_counter() - self._started, {}
        for thread, now in _accounts().items():
            then = self._before.get(thread, _Account())
            queued = now.waited - then.waited - _WAKING_SECONDS * (now.turns - then.turns)
            spent[thread] = _Account(now.ran - then.ran, max(queued, 0))
        own = spent.get(_own_thread(), _Account())
        is_alone = sum(each.ran for each in spent.values()) <= (1 + _IDLE_SHARE) * own.ran
        return not is_alone and max(each.waited for each in spent.values()) > _BUSY_SHARE * seconds


def is_busy() -> bool:
    """Whether a thread that wants a core now has to share it."""
    before, started = _waited(), time.perf_counter()
    while (seconds := time.perf_counter() - started) < _PROBE_SECONDS:
        pass
    return _waited() - before > _BUSY_SHARE * seconds
