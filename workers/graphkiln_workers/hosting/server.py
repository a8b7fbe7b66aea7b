"""The address at which a worker takes inference from API processes."""

import contextlib
import hmac
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Any

import grpc

from graphkiln.client.transport import authority
from graphkiln.errors import Code, GraphkilnError, explaining
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.pool import Pool
from graphkiln_workers.jobs.registry import Endpoint
from graphkiln_workers.process import logs
from graphkiln_workers.process.tasks import in_background, persistently
from graphkiln_workers.settings import Settings

_GRACE_SECONDS = 5
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", protocol.PING_MS // 2),
]
_EVERYWHERE = ("0.0.0.0", "::")


@contextlib.asynccontextmanager
async def hosting(pool: Pool, settings: Settings) -> AsyncIterator[Endpoint]:
    """Only who can read the announcement in Redis has the token."""
    token, host = secrets.token_hex(24), settings.session_host

    async def call(
        requests: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        given = {key: str(value) for key, value in context.invocation_metadata() or ()}
        if not hmac.compare_digest(given.get("token", "").encode(), token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is not this worker's")
        logs.request_id.set(given["x-request-id"])
        # As a stream, so that nothing is read from a caller without the token.
        if not (request := [piece async for piece in requests]):
            return
        try:
            reply = await pool.call(given["tenant"], given["manifest"], request)
        except GraphkilnError as error:
            reply = protocol.failure(error)
        del request
        for piece in reply:
            await context.write(piece)

    server = grpc.aio.server(options=[*_OPTIONS, *protocol.CHANNEL_OPTIONS])
    methods: dict[str, Any] = {protocol.METHOD: grpc.stream_stream_rpc_method_handler(call)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(protocol.SERVICE, methods)]
    )
    where = f"{authority(host, settings.session_port)} (GRAPHKILN_SESSION_HOST and _PORT)"
    with explaining(
        Code.INVALID_SETTINGS, f"cannot host sessions at {where}", RuntimeError, OSError
    ):
        port = server.add_insecure_port(authority(host, settings.session_port))
        reached = socket.gethostbyname(socket.gethostname()) if host in _EVERYWHERE else host
    async with in_background(map(persistently, (pool.supervise, pool.audit))):
        await server.start()
        try:
            yield Endpoint(address=authority(reached, port), token=token)
        finally:
            await server.stop(_GRACE_SECONDS)
