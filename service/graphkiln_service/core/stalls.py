"""Giving up on a caller who has fallen silent in the middle of a request."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from graphkiln.errors import Code, GraphkilnError

T = TypeVar("T")


async def unless_stalled(piece: Awaitable[T], seconds: float) -> T:
    """Wait for the next piece of a request's body."""
    try:
        async with asyncio.timeout(seconds):
            return await piece
    except TimeoutError:
        message = f"the upload was silent for {seconds:g} s (GRAPHKILN_STALL_SECONDS)"
        raise GraphkilnError(Code.UNAVAILABLE, message) from None
