"""The client's transport over gRPC."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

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

_NO_ANSWER = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


def _until_late(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """gRPC reads these on a thread of its own, and would print an error that they raise."""
    with contextlib.suppress(GraphkilnError):
        yield from chunks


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

    def find_missing(self, digests: Sequence[str]) -> list[str]:
        request = pb.FindMissingBlobsRequest(digests=digests)
        with self._errors():
            return list(self._stub.FindMissingBlobs(request, **self._terms()).digests)

    def upload(self, digest: str, chunks: Iterable[bytes]) -> None:
        first = pb.UploadBlobRequest(digest=digest)
        rest = (pb.UploadBlobRequest(data=chunk) for chunk in _until_late(chunks))
        with self._errors():
            self._stub.UploadBlob(itertools.chain([first], rest), **self._terms(LONG_SECONDS))

    def upload_status(self, digest: str) -> Upload:
        with self._errors():
            found = self._stub.GetUpload(pb.GetUploadRequest(digest=digest), **self._terms())
        return Upload(parts=dict(found.parts))

    def upload_part(self, digest: str, part: int, size: int, chunks: Iterable[bytes]) -> None:
        first = pb.UploadPartRequest(digest=digest, part=part, size=size)
        rest = (pb.UploadPartRequest(data=chunk) for chunk in _until_late(chunks))
        with self._errors():
            self._stub.UploadPart(itertools.chain([first], rest), **self._terms(LONG_SECONDS))

    def finish_upload(self, digest: str, parts: int) -> None:
        request = pb.FinishUploadRequest(digest=digest, parts=parts)
        with self._errors():
            self._stub.FinishUpload(request, **self._terms(LONG_SECONDS))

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
        with self._errors():
            return self._decode(self._stub.Compile(message, **self._terms(wait + PATIENCE_SECONDS)))

    def get(self, id: str, wait: float = 0) -> Compilation:
        request = pb.GetCompilationRequest(id=id, wait_seconds=wait)
        with self._errors():
            return self._decode(
                self._stub.GetCompilation(request, **self._terms(wait + PATIENCE_SECONDS))
            )

    def cancel(self, id: str) -> Compilation:
        request = pb.CancelCompilationRequest(id=id)
        with self._errors():
            return self._decode(self._stub.CancelCompilation(request, **self._terms()))

    def targets(self) -> list[Target]:
        with self._errors():
            listed = self._stub.ListTargets(pb.ListTargetsRequest(), **self._terms())
        return [Target.model_validate(messages.fields_of(each)) for each in listed.targets]

    def cache(self) -> CacheUsage:
        with self._errors():
            usage = self._stub.GetCache(pb.GetCacheRequest(), **self._terms(LONG_SECONDS))
        return CacheUsage.model_validate(messages.fields_of(usage))

    def prune(self, request: PruneRequest) -> Pruned:
        message = pb.PruneCacheRequest(**request.model_dump(exclude_none=True))
        with self._errors():
            removed = self._stub.PruneCache(message, **self._terms(LONG_SECONDS))
        return Pruned.model_validate(messages.fields_of(removed))

    def bind(self, name: str, compilation: str) -> NamedModel:
        request = pb.BindModelRequest(name=name, compilation=compilation)
        with self._errors():
            return messages.decode_named(self._stub.BindModel(request, **self._terms()))

    def close(self) -> None:
        self._channel.close()

    def _decode(self, message: pb.Compilation) -> Compilation:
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
                self._link.seconds()  # An upload that was ended for lateness is refused as short.
                raise GraphkilnError(metadata[messages.CODE_KEY], details) from None
            if error.code() in _NO_ANSWER:
                raise no_answer(self._name, details) from None
            raise self._foreign(details) from None

    def _foreign(self, details: str) -> GraphkilnError:
        message = f"{self._name} did not answer as a graphkiln service does: {details}"
        return GraphkilnError(Code.INVALID_RESPONSE, message)
