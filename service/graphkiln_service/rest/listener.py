"""The application, served with uvicorn on a loop and a socket that belong to someone else."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI

from graphkiln.version import __version__
from graphkiln_service.auth.tls import Certificate
from graphkiln_service.core.operations import Core
from graphkiln_service.rest import hosted, problems, routes, schema, storage
from graphkiln_service.rest.front import Front
from graphkiln_service.web import routes as web


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the service, which has more to stop than this."""
        yield


def _create_app(core: Core) -> FastAPI:
    app = FastAPI(
        title="graphkiln",
        summary="Compile ONNX models into verified graphs and ONNX Runtime sessions.",
        version=__version__,
        # FastAPI's own pages load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.core = core
    for router in (routes.router, storage.router, hosted.names, hosted.server, web.router):
        app.include_router(router)
    problems.install(app, core)
    schema.complete(app)
    return app


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    core: Core,
    grace: int,
    certificate: Certificate | None,
    stall_seconds: float,
) -> AsyncIterator[None]:
    if sys.platform == "linux":
        # Connections inherit it. The system then ends one whose caller has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * stall_seconds))
    config = uvicorn.Config(
        Front(_create_app(core), core, stall_seconds),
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
