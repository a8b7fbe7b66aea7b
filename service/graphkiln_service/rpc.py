"""The gRPC front end: `graphkiln.v1.Compiler`, with the standard health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc
from google.protobuf.empty_pb2 import Empty
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from graphkiln.errors import Code, GraphkilnError
from graphkiln.remote import messages
from graphkiln.remote.stubs import compiler_pb2 as pb
from graphkiln.remote.stubs import compiler_pb2_grpc
from graphkiln.remote.wire import PruneRequest
from graphkiln_service.core import DEFAULT_PAGE_SIZE, Core
from graphkiln_service.gate import begin_request
from graphkiln_service.status import RETRY_SECONDS, status_of

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Compiler"].full_name
# The details travel percent-encoded in a header, and clients refuse headers of over 8 KiB.
_MAX_DETAILS_BYTES = 2000
_HEALTH_SECONDS = 1.0


class Compiler(compiler_pb2_grpc.CompilerServicer):
    def __init__(self, core: Core) -> None:
        self._core = core

    @contextlib.asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[str]:
        """Yield the caller's tenant, and turn any exception into the call's status."""
        given = {key: str(value) for key, value in context.invocation_metadata() or ()}
        trailer = [("x-request-id", begin_request(given.get("x-request-id")))]
        context.set_trailing_metadata(tuple(trailer))
        try:
            yield await self._core.gate.admit(given.get("authorization"))
        except Exception as error:
            refusal = self._core.refuse(error)
            details = refusal.message.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")
            status = status_of(refusal.code).grpc
            trailer.append((messages.CODE_KEY, refusal.code))
            if refusal.code in RETRY_SECONDS:
                trailer.append(("retry-after", str(RETRY_SECONDS[refusal.code])))
            await context.abort(status, details, tuple(trailer))

    async def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, context: Context
    ) -> pb.FindMissingBlobsResponse:
        async with self._call(context) as tenant:
            missing = await self._core.storage.missing(tenant, request.digests)
            return pb.FindMissingBlobsResponse(digests=missing)

    async def UploadBlob(
        self, request_iterator: AsyncIterator[pb.UploadBlobRequest], context: Context
    ) -> pb.Blob:
        async with self._call(context) as tenant:
            first = await anext(request_iterator, None)
            # A cancelled stream looks like one that ended, so only a digest shows that it is whole.
            if first is None or not first.digest:
                message = "the first message of an upload must hold its digest"
                raise GraphkilnError(Code.INVALID_REQUEST, message)

            async def chunks() -> AsyncIterator[bytes]:
                yield first.data
                async for request in request_iterator:
                    yield request.data

            blob = await self._core.storage.put(tenant, chunks(), first.digest)
            return pb.Blob(digest=blob.digest, size=blob.size)

    async def GetUpload(self, request: pb.GetUploadRequest, context: Context) -> pb.Upload:
        async with self._call(context) as tenant:
            return pb.Upload(parts=(await self._core.storage.upload(tenant, request.digest)).parts)

    async def UploadPart(
        self, request_iterator: AsyncIterator[pb.UploadPartRequest], context: Context
    ) -> Empty:
        async with self._call(context) as tenant:
            first = await anext(request_iterator, None) or pb.UploadPartRequest()
            self._core.storage.check_size(first.size)

            async def chunks() -> AsyncIterator[bytes]:
                size = len(first.data)
                yield first.data
                async for request in request_iterator:
                    size += len(request.data)
                    yield request.data
                if size != first.size:
                    message = f"the part has {size} bytes, and its first message says {first.size}"
                    raise GraphkilnError(Code.INVALID_REQUEST, message)

            await self._core.storage.put_part(tenant, first.digest, first.part, chunks())
            return Empty()

    async def FinishUpload(self, request: pb.FinishUploadRequest, context: Context) -> pb.Blob:
        async with self._call(context) as tenant:
            blob = await self._core.storage.finish_upload(tenant, request.digest, request.parts)
            return pb.Blob(digest=blob.digest, size=blob.size)

    async def DownloadBlob(
        self, request: pb.DownloadBlobRequest, context: Context
    ) -> AsyncIterator[pb.DownloadBlobResponse]:
        async with self._call(context) as tenant:
            download = await self._core.storage.open(tenant, request.digest, request.offset)
            async for chunk in download.chunks:
                yield pb.DownloadBlobResponse(data=chunk)

    async def Compile(self, request: pb.CompileRequest, context: Context) -> pb.Compilation:
        async with self._call(context) as tenant:
            asked = messages.decode_request(request)
            wait, key = request.wait_seconds, request.idempotency_key
            return messages.encode_compilation(await self._core.submit(tenant, asked, wait, key))

    async def GetCompilation(
        self, request: pb.GetCompilationRequest, context: Context
    ) -> pb.Compilation:
        async with self._call(context) as tenant:
            compilation = await self._core.get(tenant, request.id, request.wait_seconds)
            return messages.encode_compilation(compilation)

    async def ListCompilations(
        self, request: pb.ListCompilationsRequest, context: Context
    ) -> pb.ListCompilationsResponse:
        async with self._call(context) as tenant:
            size = request.page_size or DEFAULT_PAGE_SIZE
            page = await self._core.page(tenant, size, request.page_token)
            return pb.ListCompilationsResponse(
                compilations=map(messages.encode_compilation, page.compilations),
                next_page_token=page.next_page_token,
            )

    async def WatchCompilation(
        self, request: pb.WatchCompilationRequest, context: Context
    ) -> AsyncIterator[pb.Compilation]:
        async with (
            self._call(context) as tenant,
            contextlib.aclosing(self._core.watch(tenant, request.id)) as readings,
        ):
            last = None
            async for now in readings:
                if now != last:
                    yield messages.encode_compilation(now)
                last = now

    async def CancelCompilation(
        self, request: pb.CancelCompilationRequest, context: Context
    ) -> pb.Compilation:
        async with self._call(context) as tenant:
            return messages.encode_compilation(await self._core.cancel(tenant, request.id))

    async def DeleteCompilation(
        self, request: pb.DeleteCompilationRequest, context: Context
    ) -> Empty:
        async with self._call(context) as tenant:
            await self._core.delete(tenant, request.id)
            return Empty()

    async def ListTargets(
        self, request: pb.ListTargetsRequest, context: Context
    ) -> pb.ListTargetsResponse:
        async with self._call(context):
            targets = await self._core.targets()
            return pb.ListTargetsResponse(targets=[pb.Target(**dict(t)) for t in targets])

    async def GetCache(self, request: pb.GetCacheRequest, context: Context) -> pb.CacheUsage:
        async with self._call(context) as tenant:
            return pb.CacheUsage(**dict(await self._core.storage.usage(tenant)))

    async def PruneCache(self, request: pb.PruneCacheRequest, context: Context) -> pb.Pruned:
        async with self._call(context) as tenant:
            asked = PruneRequest.parse(messages.fields_of(request))
            return pb.Pruned(**dict(await self._core.storage.prune(tenant, asked)))


def create_server() -> grpc.aio.Server:
    # By default gRPC would share a port with another server that has it, and split the calls.
    return grpc.aio.server(options=[("grpc.so_reuseport", 0)])


@contextlib.asynccontextmanager
async def serving(server: grpc.aio.Server, core: Core, grace: float) -> AsyncIterator[None]:
    """Answer calls. The health of the server follows /healthz, and that of Compiler /readyz."""
    checks = health.aio.HealthServicer()
    compiler_pb2_grpc.add_CompilerServicer_to_server(Compiler(core), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)

    async def check() -> None:
        status = health_pb2.HealthCheckResponse.NOT_SERVING
        with contextlib.suppress(Exception):
            await core.check_ready()
            status = health_pb2.HealthCheckResponse.SERVING
        await checks.set(SERVICE_NAME, status)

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
