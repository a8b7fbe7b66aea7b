"""Passing an inference's REST body to its session, for as long as the caller waits."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator

from fastapi import Request, Response

from graphkiln.errors import Code, GraphkilnError, explaining
from graphkiln_service.core.hosted import Hosted
from graphkiln_service.rest.streaming import Transfer
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.protocol import JSON_LENGTH, HttpHead, Message

# nginx's status for a caller who has gone. Nobody reads it.
_HUNG_UP = 499


async def answer(
    hosted: Hosted, tenant: str, model: str, version: str, request: Request
) -> Response:
    body = await _body(hosted, request)
    head = HttpHead(model, version, request.headers.get(JSON_LENGTH))
    async with _until_hang_up(request):
        return _response(*await hosted.infer_http(tenant, head, body))
    return Response(status_code=_HUNG_UP)


async def _body(hosted: Hosted, request: Request) -> Message:
    pieces, size = list[bytes](), 0
    async for piece in request.stream():
        hosted.check_size(size := size + len(piece))
        if pieces and len(pieces[-1]) < protocol.PIECE_BYTES // 16:
            pieces[-1] += piece  # Each piece costs a message.
        elif piece:
            pieces.append(piece)
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding in ("", "identity"):
        return pieces
    if encoding not in ("gzip", "deflate"):
        message = f"the Content-Encoding is {encoding[:50]!r}: use gzip, deflate or none"
        raise GraphkilnError(Code.UNSUPPORTED_MEDIA_TYPE, message)
    with explaining(Code.INVALID_REQUEST, f"the body is not {encoding}", zlib.error):
        return await asyncio.to_thread(_decompressed, hosted, pieces)


def _decompressed(hosted: Hosted, packed: Message) -> Message:
    inflater, pieces, size = zlib.decompressobj(32 + zlib.MAX_WBITS), [], 0
    for rest in packed:
        while not inflater.eof and (piece := inflater.decompress(rest, protocol.PIECE_BYTES)):
            hosted.check_size(size := size + len(piece))
            pieces.append(piece)
            rest = inflater.unconsumed_tail
    return pieces


@contextlib.asynccontextmanager
async def _until_hang_up(request: Request) -> AsyncIterator[None]:
    """Once the body is read: leave the block if the caller goes. The server would let it run on."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    scope, watching = asyncio.timeout(None), asyncio.create_task(watch())
    try:
        async with scope:
            yield
    except TimeoutError:
        if not scope.expired():
            raise
    finally:
        watching.cancel()


def _response(head: HttpHead, body: Message) -> Response:
    headers, media_type = {"Content-Length": str(sum(map(len, body)))}, "application/json"
    if head.json_length is not None:
        headers[JSON_LENGTH], media_type = head.json_length, "application/octet-stream"
    if len(body) == 1:
        return Response(body[0], 200, headers, media_type)

    async def pieces() -> AsyncIterator[bytes]:
        while body:
            yield body.pop(0)

    return Transfer(pieces(), 200, headers, media_type)
