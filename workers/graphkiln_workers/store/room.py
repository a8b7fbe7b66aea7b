"""Getting room on a full disk. An API process evicts, and anyone can ask it to."""

import asyncio
import contextlib
import errno
import os
from pathlib import Path

from redis.exceptions import RedisError

from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import EVERYONE, redis_key, store_path
from graphkiln_workers.store.redis_client import Redis

WANTED = redis_key(EVERYONE, "room")
_ANSWER_SECONDS = 30
# Enough for a service to start on, and so to sweep.
_BALLAST_BYTES = 2 << 20


def is_lacking(error: BaseException) -> bool:
    """obstore's errors have their cause only as text."""
    return os.strerror(errno.ENOSPC) in str(error)


async def ask(redis: Redis) -> None:
    with contextlib.suppress(RedisError):  # Then its disk is so full that a sweep sees it.
        await redis.set(WANTED, "1", ex=_ANSWER_SECONDS)


async def make(redis: Redis, blobs: BlobStore) -> bool:
    """Ask, wait for the sweep, and say whether that has freed any."""
    if (before := blobs.disk()) is None:
        return False
    await ask(redis)
    with contextlib.suppress(RedisError):
        while await redis.exists(WANTED):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return (blobs.disk() or before).free > before.free


def drop_ballast(folder: Path) -> None:
    """Give up the room that the store in `folder` has held for a start on a full disk."""
    with contextlib.suppress(OSError):
        _ballast(folder).unlink()


def keep_ballast(folder: Path) -> None:
    """Call it while there is room."""
    if not _ballast(folder).exists():
        with contextlib.suppress(OSError):
            _ballast(folder).write_bytes(os.urandom(_BALLAST_BYTES))  # A disk may compress zeros.


def _ballast(folder: Path) -> Path:
    return folder / store_path(EVERYONE, "ballast")
