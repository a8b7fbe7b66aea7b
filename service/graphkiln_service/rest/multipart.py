"""A multipart form as a stream of parts, each a stream of bytes.

Starlette's form parser would spool every file to disk before the store could take it.
"""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from graphkiln.errors import Code, GraphkilnError, explaining, invalid_request

_MALFORMED = "the multipart form is malformed"


@dataclass(frozen=True)
class Part:
    """`chunks` must be read to its end before the next part is asked for."""

    name: str
    filename: str | None
    chunks: AsyncIterator[bytes]


async def parts(content_type: str, body: AsyncIterator[bytes]) -> AsyncIterator[Part]:
    with explaining(Code.INVALID_REQUEST, _MALFORMED, FormParserError):
        reader = _Reader(content_type, body)
    while disposition := await reader.take():
        fields = parse_options_header(disposition)[1]
        name, filename = fields.get(b"name", b""), fields.get(b"filename")
        yield Part(_text(name), None if filename is None else _text(filename), reader.chunks())


class _Reader:
    """Turns the parser's callbacks into a queue that is refilled only when it is empty.

    Each part puts there its Content-Disposition, its data and then None; one more None ends all.
    """

    def __init__(self, content_type: str, body: AsyncIterator[bytes]) -> None:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise _malformed("its Content-Type names no boundary")
        self._body = body
        self._queue: deque[bytes | None] = deque()
        self._field, self._value = bytearray(), bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._end_headers,
                "on_part_data": lambda data, start, end: self._queue.append(bytes(data[start:end])),
                "on_part_end": lambda: self._queue.append(None),
                "on_end": lambda: self._queue.append(None),
            },
        )

    async def chunks(self) -> AsyncIterator[bytes]:
        while (chunk := await self.take()) is not None:
            yield chunk

    async def take(self) -> bytes | None:
        while not self._queue:
            if (data := await anext(self._body, None)) is None:
                raise _malformed("it ends before its closing boundary")
            with explaining(Code.INVALID_REQUEST, _MALFORMED, FormParserError):
                self._parser.write(data)
        return self._queue.popleft()

    def _end_header(self) -> None:
        self._headers[bytes(self._field).lower()] = bytes(self._value)
        self._field.clear()
        self._value.clear()

    def _end_headers(self) -> None:
        if not (disposition := self._headers.get(b"content-disposition")):
            raise _malformed("a part has no Content-Disposition")
        self._queue.append(disposition)
        self._headers = {}


def _text(name: bytes) -> str:
    # Bytes that are not UTF-8 survive as surrogates, which the check on paths then refuses.
    return name.decode(errors="surrogateescape")


def _malformed(cause: str) -> GraphkilnError:
    return invalid_request(f"{_MALFORMED}: {cause}")
