"""Running as a program: the event loop, and stopping on a signal."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

from graphkiln_workers.process.logs import start_logging
from graphkiln_workers.settings import Settings

# Each subscriber of the embedded store keeps a thread busy, which would starve the default few.
_THREADS = 256
_received: set[int] = set()


def is_draining() -> bool:
    """Whether the process is stopping on SIGTERM, which gives running work time to finish."""
    return signal.SIGTERM in _received


def run_until_signalled(main: Coroutine[Any, Any, None], settings: Settings) -> None:
    """Run `main`. A signal to stop cancels it, and a second one ends the process at once."""
    start_logging(settings.log_format)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)

    async def supervised() -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        task = asyncio.create_task(main)

        def stop(received: int) -> None:
            _received.add(received)
            for number in numbers:
                loop.remove_signal_handler(number)
                # A terminal that closes sends SIGHUP twice: through its shell, and itself.
                signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
            task.cancel()

        for number in numbers:
            loop.add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervised())
