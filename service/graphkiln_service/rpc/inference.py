"""The Open Inference Protocol over gRPC."""

from typing import Any

import grpc

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.stubs import inference_pb2 as pb
from graphkiln.protocol.stubs import inference_pb2_grpc
from graphkiln_service.core import hosted
from graphkiln_service.rpc.calls import Context, Servicer
from graphkiln_workers.backend import OUTAGES

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
NAME = _SERVICE.full_name
_WIRE_NAME = "inference.GRPCInferenceService"


class Inference(Servicer, inference_pb2_grpc.GRPCInferenceServiceServicer):
    async def ServerLive(
        self, request: pb.ServerRequest, context: Context
    ) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: pb.ServerRequest, context: Context) -> pb.ReadyResponse:
        try:
            await self._core.check_ready()
        except (GraphkilnError, *OUTAGES):
            return pb.ReadyResponse(ready=False)
        return pb.ReadyResponse(ready=True)

    async def ServerMetadata(
        self, request: pb.ServerRequest, context: Context
    ) -> pb.ServerMetadataResponse:
        return hosted.SERVER

    async def ModelReady(self, request: pb.ModelRequest, context: Context) -> pb.ReadyResponse:
        async with self._call(context) as tenant:
            try:
                await self._core.hosted.metadata(tenant, request.name, request.version)
            except GraphkilnError as error:
                if error.code == Code.INTERNAL:
                    raise
                return pb.ReadyResponse(ready=False)
            return pb.ReadyResponse(ready=True)

    async def ModelMetadata(
        self, request: pb.ModelRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        async with self._call(context) as tenant:
            return await self._core.hosted.metadata(tenant, request.name, request.version)

    async def ModelConfig(
        self, request: pb.ModelRequest, context: Context
    ) -> pb.ModelConfigResponse:
        async with self._call(context) as tenant:
            config = await self._core.hosted.config(tenant, request.name, request.version)
            return pb.ModelConfigResponse(config=config)

    async def ModelInfer(
        self, request: pb.ModelInferRequest, context: Context
    ) -> pb.ModelInferResponse:
        async with self._call(context) as tenant:
            return await self._core.hosted.infer(tenant, request)


def register(servicer: Inference, server: grpc.aio.Server) -> None:
    """Answer under our own name, which reflection describes, and under the protocol's."""
    methods: dict[str, Any] = {
        method.name: grpc.unary_unary_rpc_method_handler(
            getattr(servicer, method.name),
            getattr(pb, method.input_type.name).FromString,
            getattr(pb, method.output_type.name).SerializeToString,
        )
        for method in _SERVICE.methods
    }
    handlers = [grpc.method_handlers_generic_handler(name, methods) for name in (NAME, _WIRE_NAME)]
    server.add_generic_rpc_handlers(handlers)
