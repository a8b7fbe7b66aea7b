"""Move tensor data out of, and into, a serialised model without parsing it.

Protobuf nests length-prefixed fields. Walking only that framing finds each tensor's bytes in
place, so a model's weights never have to pass through memory to be read or written.
"""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

Buffer = bytes | mmap.mmap

_LENGTH_PREFIXED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_DEPTH = 200

# For each message that can hold a tensor: the fields that lead to one, and their message types.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


class FramingError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(FramingError):
    """A field runs past the end of its message."""


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length


Piece = bytes | Span


class Field(NamedTuple):
    """One field: its tag is at `start`, and its payload is `body:end`."""

    number: int
    prefixed: bool
    start: int
    body: int
    end: int


def fields(buffer: Buffer, start: int, end: int) -> Iterator[Field]:
    """List the fields of the message at `start:end`."""
    while start < end:
        tag, body = _read_varint(buffer, start, end)
        kind = tag & 7
        if kind == _LENGTH_PREFIXED:
            length, body = _read_varint(buffer, body, end)
            stop = body + length
        elif kind == 0:
            stop = _read_varint(buffer, body, end)[1]
        elif kind in _FIXED_WIDTHS:
            stop = body + _FIXED_WIDTHS[kind]
        else:
            raise FramingError(f"unknown wire type at byte {start}")
        if stop > end:
            raise TruncatedError(f"a field needs {stop:,} bytes, but there are {end:,}")
        yield Field(tag >> 3, kind == _LENGTH_PREFIXED, start, body, stop)
        start = stop


def prefix(number: int, length: int) -> bytes:
    """Encode what precedes `length` bytes of field `number`."""
    return _varint(number << 3 | _LENGTH_PREFIXED) + _varint(length)


def replace_tensors(
    buffer: Buffer,
    worth_entering: Callable[[int, int], bool],
    replace: Callable[[int, int], list[Piece]],
) -> list[Piece]:
    """Copy a model, with `replace(start, end)` standing for each tensor message.

    Messages for which `worth_entering(start, end)` is false are copied as they are.
    """

    def copy(message: str, start: int, end: int, depth: int) -> list[Piece]:
        if message == "tensor":
            return replace(start, end)
        if depth > _MAX_DEPTH:
            raise FramingError("subgraphs are nested too deeply")
        pieces: list[Piece] = []
        routes, copied = _ROUTES[message], start
        for field in fields(buffer, start, end):
            if field.number in routes and field.prefixed and worth_entering(field.body, field.end):
                inner = copy(routes[field.number], field.body, field.end, depth + 1)
                length = sum(map(len, inner))
                pieces += [buffer[copied : field.start], prefix(field.number, length), *inner]
                copied = field.end
        pieces.append(buffer[copied:end])
        return pieces

    return copy("model", 0, len(buffer), 0)


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
        if shift > 63:
            raise FramingError(f"overlong number at byte {position}")
    raise TruncatedError("it ends in the middle of a field")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
