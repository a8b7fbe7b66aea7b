"""A compilation's id: the time of its request, the start of its cache key, and random digits.

So an id is a place in the list of compilations, and leads to its result without any record.
"""

import secrets
import time
from datetime import UTC, datetime, timedelta

_TIME, _KEY = slice(14), slice(14, 26)
_EPOCH = datetime.fromtimestamp(0, UTC)


def new(cache_key: str) -> str:
    start = cache_key[: _KEY.stop - _KEY.start]
    return f"{time.time_ns() // 1000:014x}{start}{secrets.token_hex(3)}"


def microseconds(id: str) -> int:
    return int(id[_TIME], 16)


def created_at(id: str) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds(id))


def age(id: str) -> float:
    """In seconds."""
    return time.time() - microseconds(id) / 1e6


def start_of_key(id: str) -> str:
    return id[_KEY]
