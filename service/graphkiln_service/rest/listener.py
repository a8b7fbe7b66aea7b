"""Serving the application with uvicorn, on a loop and a socket that belong to someone else."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from graphkiln_service.auth.tls import Certificate
from graphkiln_service.core.operations import Core
from graphkiln_service.rest.app import create_app
from graphkiln_service.rest.front import Front


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the service, which has more to stop than this."""
        yield


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket, core: Core, grace: int, certificate: Certificate | None
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        Front(create_app(core), core),
        ssl_certfile=certificate.chain if certificate else None,
        ssl_keyfile=certificate.key if certificate else None,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        log_config=None,
        # It would nearly halve the rate of cache hits.
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=grace,
        # Longer than clients keep an idle connection, so that they never reuse one as it closes.
        timeout_keep_alive=75,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started:
            if (await asyncio.wait([running], timeout=0.01))[0]:
                running.result()
        yield
    finally:
        server.should_exit = True
        await running
