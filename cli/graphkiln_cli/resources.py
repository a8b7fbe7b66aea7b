"""Hold a local compile to the time and the memory that a worker allows its own."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from graphkiln.errors import GraphkilnError

# Finding the children takes a millisecond, during which a race against the default is held up.
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """Raise `time_limit` or `memory_limit`. The compile is ended as SIGTERM ends it."""
    import psutil

    from graphkiln.driver.resources import Limits, memory_below, memory_of

    limits, process, started = Limits.of_environment(), psutil.Process(), time.monotonic()
    done = threading.Event()
    overruns: list[GraphkilnError] = []

    def watch() -> None:
        try:
            while not done.wait(_POLL_SECONDS):
                memory = memory_of([process]) + memory_below(process.pid)
                limits.enforce(time.monotonic() - started, memory)
        except GraphkilnError as overrun:
            overruns.append(overrun)
            os.kill(process.pid, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        if overruns:
            raise overruns[0] from None
        raise
    finally:
        done.set()
