"""Compile on a service, with the same call as a local compile."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import TypeAdapter

from graphkiln import output
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.model.external import data_files
from graphkiln.remote import digests, paths
from graphkiln.remote.transport import Transport
from graphkiln.remote.wire import Compilation, CompileRequest, State, Target
from graphkiln.report import Report
from graphkiln.runtime.manifest import digest_of
from graphkiln.verification.samples import Sample, pack

_DEFAULT_GRPC_PORT = 50051
# Short enough that a gateway does not take the connection for idle.
_WAIT_SECONDS = 25


class RemoteReport(Report):
    """The report of a compile on a service, and the service's record of it."""

    compilation: Compilation


class Client:
    """A connection to a graphkiln service.

    `url` is `http://`, `https://` or `grpc://`, and defaults to `GRAPHKILN_SERVER`.
    """

    def __init__(self, url: str | None = None) -> None:
        self._transport = _connect(url or os.environ.get("GRAPHKILN_SERVER", ""))

    def compile(
        self,
        model: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        samples: Sequence[Sample] = (),
        **options: Any,
    ) -> RemoteReport:
        """Compile `model` on the service and write the result to `out`, whole or not at all.

        Only files that the service lacks are uploaded. Raises `GraphkilnError`.
        """
        source, destination = output.model_path(model), Path(out)
        parsed = output.options_for(destination, options)
        data = {posixpath.normpath(place): file for place, file in data_files(source).items()}
        with (
            tempfile.TemporaryDirectory(prefix="graphkiln-") as scratch,
            output.staged(destination, parsed, source) as folder,
        ):
            packed = pack(samples, Path(scratch))
            digest = {file: _digest(file) for file in [source, *data.values(), *packed]}
            request = CompileRequest.parse(
                {
                    "model": digest[source],
                    "files": {place: digest[file] for place, file in data.items()},
                    "samples": [digest[file] for file in packed],
                    "options": parsed.model_dump(mode="json", exclude_defaults=True),
                }
            )
            compilation = self._finish(self._submit(request, {d: f for f, d in digest.items()}))
            self._download(compilation.files, folder)
            return _read_report(folder, compilation)

    def targets(self) -> list[Target]:
        """The targets that the service's running workers offer."""
        return self._transport.targets()

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, request: CompileRequest, files: Mapping[str, Path]) -> Compilation:
        # Asking first means that neither a cache hit nor a refused request costs an upload.
        try:
            return self._transport.submit(request)
        except GraphkilnError as error:
            if error.code != Code.MISSING_BLOB:
                raise
        missing = set(self._transport.find_missing(request.blobs()))
        for digest, file in files.items():
            if digest in missing:
                self._transport.upload(digest, _chunks(file))
        return self._transport.submit(request)

    def _finish(self, compilation: Compilation) -> Compilation:
        try:
            while not compilation.state.finished:
                compilation = self._transport.get(compilation.id, _WAIT_SECONDS)
        except KeyboardInterrupt:
            with contextlib.suppress(GraphkilnError):
                self._transport.cancel(compilation.id)
            raise
        if compilation.error:
            raise GraphkilnError(compilation.error.code, compilation.error.message)
        if compilation.state is State.CANCELLED:
            raise GraphkilnError(Code.CANCELLED, f"compilation {compilation.id!r} was cancelled")
        return compilation

    def _download(self, files: Mapping[str, str], folder: Path) -> None:
        if fault := paths.find_fault(files):
            raise GraphkilnError(Code.INVALID_RESPONSE, f"the result is unsafe to write: {fault}")
        for place, digest in files.items():
            hasher = digests.Hasher()
            try:
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                with (folder / place).open("xb") as file:
                    for chunk in self._transport.download(digest):
                        hasher.update(chunk)
                        file.write(chunk)
            except OSError as error:
                message = f"cannot write {place!r}: {error.strerror}"
                raise GraphkilnError(Code.INVALID_OUTPUT, message) from None
            if hasher.digest != digest:
                message = f"{place!r} arrived damaged: its digest is {hasher.digest}, not {digest}"
                raise GraphkilnError(Code.DIGEST_MISMATCH, message)


def _connect(url: str) -> Transport:
    """Choose the transport. Each imports its library only when it is chosen."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if host and url.isprintable() and " " not in url:
        if parts.scheme in ("http", "https"):
            from graphkiln.remote.rest import RestTransport

            return RestTransport(url)
        if parts.scheme == "grpc":
            from graphkiln.remote.rpc import GrpcTransport

            return GrpcTransport(host, port or _DEFAULT_GRPC_PORT)
    cause = f"{url!r} is not a server URL" if url else "no server is given or in GRAPHKILN_SERVER"
    message = f"{cause}: write http://HOST:PORT, https://HOST:PORT or grpc://HOST:PORT"
    raise GraphkilnError(Code.INVALID_OPTIONS, message)


def _digest(path: Path) -> str:
    try:
        return digest_of(path)
    except OSError as error:
        message = f"cannot read {path.name!r}: {error.strerror}"
        raise GraphkilnError(Code.INVALID_MODEL, message) from None


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(digests.CHUNK_SIZE):
            yield chunk


def _read_report(folder: Path, compilation: Compilation) -> RemoteReport:
    try:
        fields = TypeAdapter(dict[str, Any]).validate_json((folder / "report.json").read_bytes())
        return RemoteReport.model_validate({**fields, "compilation": compilation})
    except (OSError, ValueError) as error:
        message = f"the result has no readable report.json: {one_line(error)}"
        raise GraphkilnError(Code.INVALID_RESPONSE, message) from None
