"""The client's transport over gRPC."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import grpc

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.remote import messages
from graphkiln.remote.stubs import compiler_pb2 as pb
from graphkiln.remote.stubs.compiler_pb2_grpc import CompilerStub
from graphkiln.remote.transport import PATIENCE_SECONDS, is_loopback
from graphkiln.remote.wire import Compilation, CompileRequest, Target

_NO_ANSWER = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


class GrpcTransport:
    def __init__(self, host: str, port: int) -> None:
        self._address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        options = [("grpc.enable_http_proxy", int(not is_loopback(host)))]
        self._channel = grpc.insecure_channel(self._address, options)
        self._stub = CompilerStub(self._channel)

    def find_missing(self, digests: Sequence[str]) -> list[str]:
        request = pb.FindMissingBlobsRequest(digests=digests)
        with self._errors():
            return list(self._stub.FindMissingBlobs(request, timeout=PATIENCE_SECONDS).digests)

    def upload(self, digest: str, chunks: Iterable[bytes]) -> None:
        def requests() -> Iterator[pb.UploadBlobRequest]:
            yield pb.UploadBlobRequest(digest=digest)
            for chunk in chunks:
                yield pb.UploadBlobRequest(data=chunk)

        with self._errors():
            self._stub.UploadBlob(requests())

    def download(self, digest: str) -> Iterator[bytes]:
        with self._errors():
            for response in self._stub.DownloadBlob(pb.DownloadBlobRequest(digest=digest)):
                yield response.data

    def submit(
        self, request: CompileRequest, wait: float = 0, idempotency_key: str | None = None
    ) -> Compilation:
        message = messages.encode_request(request)
        message.wait_seconds = wait
        message.idempotency_key = idempotency_key or ""
        with self._errors():
            return self._decode(self._stub.Compile(message, timeout=wait + PATIENCE_SECONDS))

    def get(self, id: str, wait: float = 0) -> Compilation:
        request = pb.GetCompilationRequest(id=id, wait_seconds=wait)
        with self._errors():
            return self._decode(self._stub.GetCompilation(request, timeout=wait + PATIENCE_SECONDS))

    def cancel(self, id: str) -> Compilation:
        request = pb.CancelCompilationRequest(id=id)
        with self._errors():
            return self._decode(self._stub.CancelCompilation(request, timeout=PATIENCE_SECONDS))

    def targets(self) -> list[Target]:
        with self._errors():
            listed = self._stub.ListTargets(pb.ListTargetsRequest(), timeout=PATIENCE_SECONDS)
        return [
            Target(
                name=each.name,
                compiler_version=each.compiler_version,
                fingerprint=dict(each.fingerprint),
                workers=each.workers,
            )
            for each in listed.targets
        ]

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
        except grpc.RpcError as error:
            details = error.details() or error.code().name
            metadata = dict(cast("Iterable[tuple[str, str]]", error.trailing_metadata() or ()))
            if messages.CODE_KEY in metadata:
                raise GraphkilnError(metadata[messages.CODE_KEY], details) from None
            if error.code() in _NO_ANSWER:
                message = f"no answer from the service at grpc://{self._address}: {details}"
                raise GraphkilnError(Code.UNAVAILABLE, message) from None
            raise self._foreign(details) from None

    def _foreign(self, details: str) -> GraphkilnError:
        message = f"grpc://{self._address} did not answer as a graphkiln service does: {details}"
        return GraphkilnError(Code.INVALID_RESPONSE, message)
