"""`graphkiln.v1.Compiler`."""

import contextlib
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from graphkiln.errors import Code, GraphkilnError, invalid_request
from graphkiln.protocol import messages
from graphkiln.protocol.stubs import compiler_pb2 as pb
from graphkiln.protocol.stubs import compiler_pb2_grpc
from graphkiln.protocol.wire import MAX_REQUEST_BYTES, PruneRequest
from graphkiln_service.core.operations import DEFAULT_PAGE_SIZE
from graphkiln_service.rpc.calls import Context, Servicer

NAME = pb.DESCRIPTOR.services_by_name["Compiler"].full_name


class Compiler(Servicer, compiler_pb2_grpc.CompilerServicer):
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
                raise invalid_request("the first message of an upload must hold its digest")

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
                    raise invalid_request(message)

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
            if request.ByteSize() > MAX_REQUEST_BYTES:
                raise GraphkilnError(
                    Code.TOO_LARGE, f"the request is over {MAX_REQUEST_BYTES >> 20} MiB"
                )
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

    async def BindModel(self, request: pb.BindModelRequest, context: Context) -> pb.NamedModel:
        async with self._call(context) as tenant:
            named = await self._core.hosted.bind(
                tenant, request.name, request.compilation, replace=not request.only_if_free
            )
            return messages.encode_named(named)

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.NamedModel:
        async with self._call(context) as tenant:
            return messages.encode_named(await self._core.hosted.get(tenant, request.name))

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        async with self._call(context) as tenant:
            named = await self._core.hosted.all(tenant)
            return pb.ListModelsResponse(models=map(messages.encode_named, named))

    async def DeleteModel(self, request: pb.DeleteModelRequest, context: Context) -> Empty:
        async with self._call(context) as tenant:
            await self._core.names.delete(tenant, request.name)
            return Empty()
