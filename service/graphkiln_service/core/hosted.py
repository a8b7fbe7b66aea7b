"""The operations of the Open Inference Protocol, on finished compilations."""

import time
from collections.abc import Awaitable, Callable

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.identifiers import check_name, is_id
from graphkiln.protocol.stubs import inference_pb2 as pb
from graphkiln.protocol.wire import Compilation, NamedModel
from graphkiln.report import UNVERIFIED
from graphkiln.runtime.manifest import MANIFEST, PORTABLE, SESSION_FOLDER
from graphkiln.version import __version__
from graphkiln_service.core.forwarding import Forwarder
from graphkiln_service.core.metrics import Metrics
from graphkiln_service.core.naming import Names
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.protocol import HttpHead, Message

VERSION = "1"
SERVER = pb.ServerMetadataResponse(
    name="graphkiln", version=__version__, extensions=["binary_tensor_data", "model_configuration"]
)

Succeeded = Callable[[str, str], Awaitable[Compilation]]
"""Reads a tenant's compilation by its id, and raises unless it has a result that is stored."""


class Hosted:
    """A `model` is a name, or the id of a compilation."""

    def __init__(
        self, names: Names, succeeded: Succeeded, forwarder: Forwarder, metrics: Metrics, limit: int
    ) -> None:
        self._names, self._succeeded, self._forwarder = names, succeeded, forwarder
        self._metrics = metrics
        self.max_bytes = limit

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            limit = f"{self.max_bytes:,} bytes (GRAPHKILN_MAX_INFERENCE)"
            raise GraphkilnError(Code.TOO_LARGE, f"the request is over the limit of {limit}")

    async def bind(self, tenant: str, name: str, id: str, *, replace: bool = True) -> NamedModel:
        check_name(name)
        compilation = await self._with_bundle(tenant, id)
        named = await self._names.bind(tenant, name, compilation, replace=replace)
        return await self._as_hosted(tenant, named)

    async def get(self, tenant: str, name: str) -> NamedModel:
        return await self._as_hosted(tenant, await self._names.get(tenant, name))

    async def all(self, tenant: str) -> list[NamedModel]:
        return [await self._as_hosted(tenant, each) for each in await self._names.all(tenant)]

    async def _as_hosted(self, tenant: str, named: NamedModel) -> NamedModel:
        """A verdict is about the session that was checked, which an upgraded worker passes over."""
        try:
            reason = await self._forwarder.mismatch(tenant, named.files[MANIFEST])
        except (GraphkilnError, ValueError, KeyError):  # A name with a lost manifest stays listed.
            reason = "its manifest cannot be read"
        if reason is None:
            return named
        doubt = {"verdict": UNVERIFIED, "reason": f"{reason}: compile it again", "speed_up": None}
        return named.model_copy(update={"summary": named.summary.model_copy(update=doubt)})

    async def metadata(self, tenant: str, model: str, version: str) -> pb.ModelMetadataResponse:
        """This opens the session, if it is not warm."""
        reply = await self._call(tenant, model, version, [protocol.DESCRIBE])
        found = pb.ModelMetadataResponse.FromString(b"".join(reply))
        found.name, found.versions[:] = model, [VERSION]
        return found

    async def config(self, tenant: str, model: str, version: str) -> pb.ModelConfigResponse.Config:
        found = await self.metadata(tenant, model, version)
        config = pb.ModelConfigResponse.Config(name=model, platform=found.platform)
        for add, tensors in ((config.input.add, found.inputs), (config.output.add, found.outputs)):
            for each in tensors:
                data_type = "TYPE_" + each.datatype.replace("BYTES", "STRING")
                add(name=each.name, data_type=data_type, dims=each.shape)
        return config

    async def infer(self, tenant: str, request: pb.ModelInferRequest) -> pb.ModelInferResponse:
        started, model = time.perf_counter(), request.model_name
        sent = protocol.in_pieces(protocol.INFER + request.SerializeToString())
        reply = await self._call(tenant, model, request.model_version, sent)
        response = pb.ModelInferResponse.FromString(b"".join(reply))
        response.model_name, response.model_version = model, VERSION
        self._metrics.inference.observe(time.perf_counter() - started)
        return response

    async def infer_http(
        self, tenant: str, head: HttpHead, body: Message
    ) -> tuple[HttpHead, Message]:
        """The same for a REST body, which only the session reads."""
        started = time.perf_counter()
        first = protocol.INFER_HTTP + head._replace(version=VERSION).line() + b"".join(body[:1])
        reply = await self._call(tenant, head.model, head.version, [first, *body[1:]])
        head, reply[0] = HttpHead.split(reply[0])
        self._metrics.inference.observe(time.perf_counter() - started)
        return head, reply

    async def _call(self, tenant: str, model: str, version: str, request: Message) -> Message:
        found = await (self._with_bundle if is_id(model) else self._names.get)(tenant, model)
        if version not in ("", VERSION):
            message = f"{model!r} has no version {version[:50]!r}; its only one is {VERSION!r}"
            raise GraphkilnError(Code.NOT_FOUND, message)
        try:
            return await self._forwarder.call(tenant, found.files[MANIFEST], request)
        except GraphkilnError as error:
            if error.code != Code.NOT_FOUND:
                raise
            raise GraphkilnError(error.code, f"{error.message}{_way_back(model)}") from None

    async def _with_bundle(self, tenant: str, id: str) -> Compilation:
        compilation = await self._succeeded(tenant, id)
        if not any(path.startswith(SESSION_FOLDER) for path in compilation.files):
            is_graph, summary = MANIFEST not in compilation.files, compilation.summary
            cause = "it is a graph alone" if is_graph or not summary else summary.reason
            message = f"compilation {id} has no session: {cause}"
            raise GraphkilnError(Code.NO_RESULT, message)
        if PORTABLE not in compilation.files:
            message = f"compilation {id} has several graphs; to host one, compile its file alone"
            raise GraphkilnError(Code.NO_RESULT, message)
        return compilation


def _way_back(model: str) -> str:
    """A new compile may make other files, which neither the name nor the id refers to."""
    if is_id(model):
        return ", and use the new compilation's id"
    return f", and bind the name to the result (--name {model}, or PUT /v1/models/{model})"
