"""Running as a program: the log, the event loop, and stopping on a signal."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

from graphkiln_workers.queue import tidy_log

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Each subscriber of the embedded store keeps a thread busy, which would starve the default few.
_THREADS = 256


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Run `main`. SIGINT or SIGTERM cancels it, and a second signal ends the process at once."""
    handler = logging.StreamHandler()
    handler.addFilter(tidy_log)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    for package in ("graphkiln_workers", "graphkiln_service"):
        logging.getLogger(package).setLevel(logging.INFO)

    async def supervised() -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        task = asyncio.create_task(main)

        def stop() -> None:
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            task.cancel()

        for number in _SIGNALS:
            loop.add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervised())
