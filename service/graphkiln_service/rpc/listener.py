"""The gRPC server: our two services, with the standard health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from graphkiln.errors import GraphkilnError
from graphkiln.protocol.messages import KEEPALIVE
from graphkiln.protocol.stubs import compiler_pb2_grpc
from graphkiln_service.core.operations import Core
from graphkiln_service.rpc import compiler, inference
from graphkiln_workers.backend import OUTAGES

_HEALTH_SECONDS = 1.0
# By default a server hangs up on a caller who pings more often than every five minutes.
_PINGS = [("grpc.http2.max_ping_strikes", 0)]


def create_server(max_message: int) -> grpc.aio.Server:
    # By default gRPC would share a port with another server that has it, and split the calls.
    return grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", max_message),
            *KEEPALIVE,
            *_PINGS,
        ]
    )


@contextlib.asynccontextmanager
async def serving(
    server: grpc.aio.Server, port: int, core: Core, grace: float
) -> AsyncIterator[None]:
    """Answer calls. The health of the server follows /healthz, and that of Compiler /readyz."""
    checks = health.aio.HealthServicer()
    compiler_pb2_grpc.add_CompilerServicer_to_server(compiler.Compiler(core, port), server)
    inference.register(inference.Inference(core, port), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [compiler.NAME, inference.NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)

    async def check() -> None:
        status = health_pb2.HealthCheckResponse.NOT_SERVING
        with contextlib.suppress(GraphkilnError, *OUTAGES):
            await core.check_ready()
            status = health_pb2.HealthCheckResponse.SERVING
        await checks.set(compiler.NAME, status)

    async def keep_checking() -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            await check()

    await check()
    await server.start()
    checking = asyncio.create_task(keep_checking())
    try:
        yield
    finally:
        checking.cancel()
        await checks.enter_graceful_shutdown()
        await server.stop(grace)
