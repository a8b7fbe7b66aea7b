"""The client's transport over gRPC."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import grpc

from graphkiln.client.transport import (
    LONG_SECONDS,
    PATIENCE_SECONDS,
    Link,
    authority,
    is_loopback,
    no_answer,
)
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.protocol import messages
from graphkiln.protocol.stubs import compiler_pb2 as pb
from graphkiln.protocol.stubs.compiler_pb2_grpc import CompilerStub
from graphkiln.protocol.wire import (
    CacheUsage,
    Compilation,
    CompileRequest,
    NamedModel,
    Pruned,
    PruneRequest,
    Target,
    Upload,
)

T = TypeVar("T")
_NO_ANSWER = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


def _stream(
    first: pb.UploadBlobRequest | pb.UploadPartRequest, chunks: Iterable[bytes]
) -> Iterator[object]:
    """gRPC reads these on a thread of its own, and would print an error that they raise."""
    yield first
    with contextlib.suppress(GraphkilnError):
        yield from (type(first)(data=chunk) for chunk in chunks)


class GrpcTransport:
    def __init__(
        self, host: str, port: int, link: Link | None = None, *, tls: bool = False
    ) -> None:
        link = self._link = link or Link()
        address = authority(host, port)
        self._name = f"{'grpcs' if tls else 'grpc'}://{address}"
        options = [
            ("grpc.enable_http_proxy", int(not is_loopback(host))),
            # By default a channel waits up to two minutes before it tries a service again.
            ("grpc.initial_reconnect_backoff_ms", 200),
            ("grpc.max_reconnect_backoff_ms", 2000),
            *messages.KEEPALIVE,
        ]
        if tls:
            trusted = Path(link.ca_file).read_bytes() if link.ca_file else None
            self._channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(trusted), options
            )
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._stub = CompilerStub(self._channel)

    def _terms(self, seconds: float = PATIENCE_SECONDS) -> dict[str, Any]:
        key = self._link.api_key
        metadata = (("authorization", f"Bearer {key}"),) if key else ()
        return {"timeout": self._link.seconds(seconds), "metadata": metadata}

    def _call(
        self, method: Callable[..., T], request: object, seconds: float = PATIENCE_SECONDS
    ) -> T:
        with self._errors():
            return method(request, **self._terms(seconds))

    def find_missing(self, digests: Sequence[str]) -> list[str]:
        request = pb.FindMissingBlobsRequest(digests=digests)
        return list(self._call(self._stub.FindMissingBlobs, request).digests)

    def upload(self, digest: str, chunks: Iterable[bytes]) -> None:
        first = pb.UploadBlobRequest(digest=digest)
        self._call(self._stub.UploadBlob, _stream(first, chunks), LONG_SECONDS)

    def upload_status(self, digest: str) -> Upload:
        found = self._call(self._stub.GetUpload, pb.GetUploadRequest(digest=digest))
        return Upload(parts=dict(found.parts))

    def upload_part(self, digest: str, part: int, size: int, chunks: Iterable[bytes]) -> None:
        first = pb.UploadPartRequest(digest=digest, part=part, size=size)
        self._call(self._stub.UploadPart, _stream(first, chunks), LONG_SECONDS)

    def finish_upload(self, digest: str, parts: int) -> None:
        request = pb.FinishUploadRequest(digest=digest, parts=parts)
        self._call(self._stub.FinishUpload, request, LONG_SECONDS)

    def download(self, digest: str, offset: int = 0) -> Iterator[bytes]:
        request = pb.DownloadBlobRequest(digest=digest, offset=offset)
        with self._errors():
            for response in self._stub.DownloadBlob(request, **self._terms(LONG_SECONDS)):
                yield response.data

    def submit(
        self, request: CompileRequest, wait: float = 0, idempotency_key: str | None = None
    ) -> Compilation:
        message = messages.encode_request(request)
        message.wait_seconds = wait
        message.idempotency_key = idempotency_key or ""
        return self._compilation(self._stub.Compile, message, wait)

    def get(self, id: str, wait: float = 0) -> Compilation:
        request = pb.GetCompilationRequest(id=id, wait_seconds=wait)
        return self._compilation(self._stub.GetCompilation, request, wait)

    def cancel(self, id: str) -> Compilation:
        return self._compilation(self._stub.CancelCompilation, pb.CancelCompilationRequest(id=id))

    def targets(self) -> list[Target]:
        listed = self._call(self._stub.ListTargets, pb.ListTargetsRequest())
        return [Target.model_validate(messages.fields_of(each)) for each in listed.targets]

    def cache(self) -> CacheUsage:
        usage = self._call(self._stub.GetCache, pb.GetCacheRequest(), LONG_SECONDS)
        return CacheUsage.model_validate(messages.fields_of(usage))

    def prune(self, request: PruneRequest) -> Pruned:
        message = pb.PruneCacheRequest(**request.model_dump(exclude_none=True))
        removed = self._call(self._stub.PruneCache, message, LONG_SECONDS)
        return Pruned.model_validate(messages.fields_of(removed))

    def bind(self, name: str, compilation: str) -> NamedModel:
        request = pb.BindModelRequest(name=name, compilation=compilation)
        return messages.decode_named(self._call(self._stub.BindModel, request))

    def close(self) -> None:
        self._channel.close()

    def _compilation(
        self, method: Callable[..., pb.Compilation], request: object, wait: float = 0
    ) -> Compilation:
        message = self._call(method, request, wait + PATIENCE_SECONDS)
        try:
            return messages.decode_compilation(message)
        except ValueError as error:
            raise self._foreign(one_line(error)) from None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
            self._link.has_answered = True
        except grpc.RpcError as error:
            details = error.details() or error.code().name
            metadata = dict(cast("Iterable[tuple[str, str]]", error.trailing_metadata() or ()))
            if messages.CODE_KEY in metadata:
                self._link.has_answered = True
                self._link.heed(metadata.get("retry-after", ""))
                self._link.seconds()  # An upload that was ended for lateness is refused as short.
                raise GraphkilnError(metadata[messages.CODE_KEY], details) from None
            if error.code() in _NO_ANSWER:
                raise no_answer(self._name, details) from None
            raise self._foreign(details) from None

    def _foreign(self, details: str) -> GraphkilnError:
        message = f"{self._name} did not answer as a graphkiln service does: {details}"
        return GraphkilnError(Code.INVALID_RESPONSE, message)
