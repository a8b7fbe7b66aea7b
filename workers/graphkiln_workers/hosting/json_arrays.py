"""Reading a request's long arrays of numbers piece by piece.

Parsed whole, they would take twenty times their size as Python objects, and keep the interpreter's
lock from the session's other requests for seconds. So they are cut out of the text, and each piece
is given the brackets that make it JSON:

    [[1,2,3],[4,5,6]]   ->   [[1,2]]   [[3],[4]]   [[5,6]]
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import pydantic_core

from graphkiln.errors import Code, explaining, invalid_request

_PIECE_BYTES = 1 << 16
# Within a string a quote has a backslash before it, so this can only be the end of a key.
_START = re.compile(rb'"data"\s*:\s*(?=\[)')
_NOT_FINITE = re.compile(rb'"(?:NaN|-?Infinity)"')
_MAX_RANK = 64


class LongArrays:
    """`rest` is the text with a placeholder for each."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._spans: dict[str, tuple[int, int]] = {}
        kept, done, at = [], 0, 0
        while found := _START.search(text, at):
            start = found.end()
            at, is_numbers = self._extent(start)
            if is_numbers and at - start > _PIECE_BYTES:
                self._spans[mark := secrets.token_hex(16)] = start, at
                kept += [text[done:start], f'"{mark}"'.encode()]
                done = at
        self.rest = b"".join([*kept, text[done:]])

    def flat_lists(self, data: Any) -> Iterator[list[Any]]:
        """The elements of a `data` of `rest`, in one list or more."""
        if not isinstance(data, str) or data not in self._spans:
            yield list(_flat(data))
            return
        (at, end), depth = self._spans[data], 0
        while at < end:
            comma = self._text.find(b",", at + _PIECE_BYTES, end)
            piece = self._text[at : end if comma < 0 else comma].strip()
            after = depth + piece.count(b"[") - piece.count(b"]")
            is_whole = not (piece.startswith(b"]") or piece.endswith(b"[") or not piece)
            if not (is_whole and (comma < 0 or 0 < after <= _MAX_RANK)):
                raise invalid_request(f"the array near byte {at:,} is not JSON")
            with explaining(
                Code.INVALID_REQUEST, f"the array after byte {at:,} is not JSON", ValueError
            ):
                values = pydantic_core.from_json(b"[" * depth + piece + b"]" * after)
            yield list(_flat(values))
            at, depth = end if comma < 0 else comma + 1, after

    def _extent(self, start: int) -> tuple[int, bool]:
        """Where the array at `start` ends, and whether it has done so before any other string."""
        text, at = self._text, start
        while (quote := text.find(b'"', at)) >= 0 and (word := _NOT_FINITE.match(text, quote)):
            at = word.end()
        stop = len(text) if quote < 0 else quote
        if (brace := text.find(b"}", start, stop)) >= 0:
            stop = brace
        end = max(text.rfind(b"]", start, stop) + 1, start)
        return end, text.count(b"[", start, stop) == text.count(b"]", start, stop)


def _flat(data: Any) -> Iterator[Any]:
    if not isinstance(data, list):
        yield data
    elif data and isinstance(data[0], list):
        for each in data:
            yield from _flat(each)
    else:
        yield from data
