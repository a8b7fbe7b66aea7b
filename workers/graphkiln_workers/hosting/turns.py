"""Which of a session's requests may run now."""

import asyncio
from collections.abc import Callable

from graphkiln_workers.hosting.protocol import MAX_RUNS


class Turns:
    """Requests run in the order of their coming, several at once."""

    def __init__(self) -> None:
        self._line = asyncio.Lock()
        self._places = asyncio.Semaphore(MAX_RUNS)

    async def take(self, *, alone: bool) -> Callable[[], None]:
        """Wait for a turn, and return what ends it."""
        taken = 0

        def end() -> None:
            for _ in range(taken):
                self._places.release()

        try:
            async with self._line:
                while taken < (MAX_RUNS if alone else 1):
                    await self._places.acquire()
                    taken += 1
        except asyncio.CancelledError:
            end()
            raise
        return end
