"""Running tasks: in the background of a `with` block, for good, or many at a time."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any

_AGAIN_SECONDS = 5
AT_ONCE = 32
_CANCEL_SECONDS = 1

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def in_background(
    work: Iterable[Coroutine[Any, Any, None]],
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Start tasks; on leaving, cancel them and wait until they have cleaned up.

    A TaskGroup would cancel the block when a task fails, and wrap the error in a group.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def persistently(duty: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a duty that nobody waits for, and start it again if it fails.

    It is cancelled until it ends, as a call to Redis can swallow a cancellation.
    """
    while True:
        task = asyncio.create_task(duty())
        try:
            await asyncio.wait([task])
        finally:
            while task.cancel():
                await asyncio.wait([task], timeout=_CANCEL_SECONDS)
        if task.cancelled() or task.exception() is None:
            return
        log.error("a background duty has failed, and starts again", exc_info=task.exception())
        await asyncio.sleep(_AGAIN_SECONDS)


async def in_batches(steps: Iterable[Awaitable[None]]) -> None:
    """A bucket answers slowly, but many at once."""
    waiting = iter(steps)
    while batch := list(itertools.islice(waiting, AT_ONCE)):
        for error in filter(None, await asyncio.gather(*batch, return_exceptions=True)):
            raise error
