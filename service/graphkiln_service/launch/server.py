"""The whole system in one call: Redis, workers, and both front ends over one core."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from graphkiln.errors import Code, GraphkilnError
from graphkiln_service.auth.gate import Gate
from graphkiln_service.auth.keys import Keys
from graphkiln_service.auth.tls import Certificate
from graphkiln_service.core.operations import open_core
from graphkiln_service.launch import data_folder, ports, private_redis, watchdog
from graphkiln_service.launch.children import Child
from graphkiln_service.rest import listener
from graphkiln_service.rpc import listener as rpc
from graphkiln_service.settings import ServiceSettings
from graphkiln_workers import standalone
from graphkiln_workers.backend import Backend, open_backend
from graphkiln_workers.process.tasks import in_background, persistently
from graphkiln_workers.settings import EMBEDDED_URL
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.opening import explaining_store, open_store
from graphkiln_workers.worker import work

# How long a shutdown lets uploads and downloads go on.
_GRACE_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Ready:
    """Where a service that has started can be reached, and what it has."""

    host: str
    port: int
    grpc_port: int
    embedded: bool
    has_tls: bool
    needs_keys: bool
    targets: list[str]


async def serve(settings: ServiceSettings, on_ready: Callable[[Ready], None]) -> None:
    """Serve until cancelled. Each part starts after those it needs, and stops before them."""
    url = settings.redis_url
    program = private_redis.find_program() if url is None else None
    certificate = Certificate.of(settings)
    shared = url not in (None, EMBEDDED_URL)

    async with contextlib.AsyncExitStack() as parts:
        lock = parts.enter_context(data_folder.locked(settings, shared=shared))
        gate = Gate(settings, Keys(BlobStore(*open_store(settings))), ports.resolve(settings.host))
        with explaining_store():
            await gate.check_settings()
        socket = parts.enter_context(ports.listen(settings.host, settings.port, "--port"))
        grpc_server = rpc.create_server(int(settings.max_inference))
        grpc_port = ports.listen_grpc(grpc_server, settings.host, settings.grpc_port, certificate)

        if program:
            redis = private_redis.running(program, private_redis.folder_in(settings), lock)
            url = await parts.enter_async_context(redis)
        url = url or EMBEDDED_URL
        backend = await parts.enter_async_context(open_backend(settings, url))
        workers = await parts.enter_async_context(_workers(backend, settings))

        core = await parts.enter_async_context(open_core(backend, settings, gate))
        await parts.enter_async_context(rpc.serving(grpc_server, grpc_port, core, _GRACE_SECONDS))
        await parts.enter_async_context(
            listener.serving(socket, core, _GRACE_SECONDS, certificate, settings.stall_seconds)
        )
        parts.callback(core.stop_waiting)

        host, port = socket.getsockname()[:2]
        targets = [target.name for target in await core.targets()]
        on_ready(
            Ready(
                host=host,
                port=port,
                grpc_port=grpc_port,
                embedded=url == EMBEDDED_URL,
                has_tls=certificate is not None,
                needs_keys=await gate.needs_keys(),
                targets=targets,
            )
        )

        # A worker's task ends only by failing.
        never: asyncio.Future[None] = asyncio.Future()
        done, _ = await asyncio.wait([never, *workers], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()


@contextlib.asynccontextmanager
async def _workers(
    backend: Backend, settings: ServiceSettings
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Start the service's own workers, and wait until each has announced itself."""
    names = [standalone.new_name() for _ in range(settings.workers)]
    if backend.url != EMBEDDED_URL:
        variables = settings.model_copy(update={"redis_url": backend.url}).as_environment()
        command = [sys.executable, "-P", "-m", standalone.__name__]
        children = [
            Child(
                f"worker {name}", [*command, name], variables, drain_seconds=settings.drain_seconds
            )
            for name in names
        ]
        running = [child.keep_running() for child in children]
    elif names:
        # The embedded store lives in this process, so its workers must too.
        children = []
        running = [work(backend, settings, name) for name in names]
    else:
        message = "--workers 0 needs Redis: no other process can reach the embedded store"
        raise GraphkilnError(Code.INVALID_SETTINGS, message)

    async with in_background(running) as tasks:
        while set(names) - {m.announcement.worker for m in await backend.registry.members()}:
            for task in tasks:
                if task.done():
                    task.result()
            if any(child.exits for child in children):
                message = "a worker did not start: the cause is printed above"
                raise GraphkilnError(Code.UNAVAILABLE, message)
            await asyncio.sleep(0.02)
        pairs = zip(names, children, strict=False)
        duties = (functools.partial(watchdog.watch, backend.registry, *pair) for pair in pairs)
        async with in_background(map(persistently, duties)):
            yield tasks
