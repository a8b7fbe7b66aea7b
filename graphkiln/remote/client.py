"""Compile on a service, with the same call as a local compile."""

import contextlib
import functools
import math
import os
import posixpath
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from graphkiln import output
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.model.external import data_files
from graphkiln.remote import paths, transfers
from graphkiln.remote.connect import connect
from graphkiln.remote.retries import retrying
from graphkiln.remote.wire import (
    CacheUsage,
    Compilation,
    CompileRequest,
    Pruned,
    PruneRequest,
    State,
    Target,
)
from graphkiln.report import Report
from graphkiln.runtime.manifest import digest_of
from graphkiln.verification.samples import Sample, pack

T = TypeVar("T")

# Short enough that a gateway does not take the connection for idle.
_WAIT_SECONDS = 25
_CANCEL_SECONDS = 2
# With these, the service has lost something that a new request makes again.
_LOST = (Code.NOT_FOUND, Code.MISSING_BLOB, Code.UNAVAILABLE)
_MAX_SUBMISSIONS = 4


class RemoteReport(Report):
    """The report of a compile on a service, and the service's record of it."""

    compilation: Compilation


class Client:
    """A connection to a graphkiln service, for one call at a time.

    Args:
        url: `http://`, `https://`, `grpc://` or `grpcs://`; by default `GRAPHKILN_SERVER`.
        api_key: By default `GRAPHKILN_API_KEY`.
        ca_file: PEM certificates to trust in place of the system's; by default `GRAPHKILN_CA_FILE`.
        timeout: Seconds for each call, with its transfers and retries; by default
            `GRAPHKILN_TIMEOUT`, or else no limit.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._transport, self._link, self._timeout = connect(url, api_key, ca_file, timeout)

    def compile(
        self,
        model: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        samples: Sequence[Sample] = (),
        no_cache: bool = False,
        **options: Any,
    ) -> RemoteReport:
        """Compile `model` on the service and write the result to `out`, whole or not at all.

        Only files that the service lacks are uploaded. With `no_cache` it compiles even if it has
        the result, which it then replaces. Raises `GraphkilnError`.
        """
        source, destination = output.model_path(model), Path(out)
        parsed = output.options_for(destination, options)
        data = {posixpath.normpath(place): file for place, file in data_files(source).items()}
        with (
            self._timed(self._timeout),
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
                    "no_cache": no_cache,
                }
            )
            compilation = self._obtain(request, {d: f for f, d in digest.items()}, folder)
            return _read_report(folder, compilation)

    def targets(self) -> list[Target]:
        """The targets that the service's running workers offer."""
        return self._call(self._transport.targets)

    def cache(self) -> CacheUsage:
        """How much this caller's tenant has stored on the service."""
        return self._call(self._transport.cache)

    def prune(self, *, max_bytes: int | str | None = None, max_age: float | None = None) -> Pruned:
        """Remove the tenant's least recently used entries. With `max_bytes=0` that is all."""
        request = PruneRequest.parse({"max_bytes": max_bytes, "max_age": max_age})
        return self._call(lambda: self._transport.prune(request))

    def purge(self, model: str | os.PathLike[str]) -> Pruned:
        """Remove a model, given as a file or a digest, with its uploads, samples and results."""
        is_digest = isinstance(model, str) and model.startswith("sha256:")
        request = PruneRequest.parse({"model": model if is_digest else _digest(Path(model))})
        return self._call(lambda: self._transport.prune(request))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _timed(self, seconds: float | None) -> Iterator[None]:
        self._link.deadline = math.inf if seconds is None else time.monotonic() + seconds
        try:
            yield
        finally:
            self._link.deadline = math.inf

    def _call(self, action: Callable[[], T]) -> T:
        with self._timed(self._timeout):
            return retrying(self._link, action)

    def _obtain(
        self, request: CompileRequest, files: Mapping[str, Path], folder: Path
    ) -> Compilation:
        """Submit, wait and download; and start again if the service loses the job or a file."""
        for left in reversed(range(_MAX_SUBMISSIONS)):
            compilation = self._submit(request, files)
            try:
                compilation = self._finish(compilation)
                if compilation.error is None:
                    self._download(compilation.files, folder)
                    break
            except GraphkilnError as error:
                if error.code != Code.NOT_FOUND or not left:
                    raise
                shutil.rmtree(folder)
                folder.mkdir()
            else:
                if compilation.error.code not in _LOST or not left:
                    raise GraphkilnError(compilation.error.code, compilation.error.message)
        return compilation

    def _submit(self, request: CompileRequest, files: Mapping[str, Path]) -> Compilation:
        # With the key, a retry whose first answer was lost makes no second compilation.
        submit = functools.partial(self._transport.submit, request, 0, secrets.token_hex(16))
        # Asking first means that neither a cache hit nor a refused request costs an upload.
        for _ in range(_MAX_SUBMISSIONS - 1):
            try:
                return retrying(self._link, submit)
            except GraphkilnError as error:
                if error.code != Code.MISSING_BLOB:
                    raise
            missing = retrying(self._link, lambda: self._transport.find_missing(request.blobs()))
            for digest in filter(files.__contains__, missing):
                transfers.upload(self._transport, self._link, digest, files[digest])
        return retrying(self._link, submit)

    def _finish(self, compilation: Compilation) -> Compilation:
        id = compilation.id

        def news() -> Compilation:
            return self._transport.get(id, self._link.seconds(_WAIT_SECONDS))

        try:
            while not compilation.state.finished:
                compilation = retrying(self._link, news)
        except (KeyboardInterrupt, GraphkilnError) as error:
            if not isinstance(error, GraphkilnError) or error.code == Code.DEADLINE_EXCEEDED:
                with self._timed(_CANCEL_SECONDS), contextlib.suppress(GraphkilnError):
                    self._transport.cancel(id)
            raise
        if compilation.state is State.CANCELLED:
            raise GraphkilnError(Code.CANCELLED, f"compilation {id!r} was cancelled")
        return compilation

    def _download(self, files: Mapping[str, str], folder: Path) -> None:
        if fault := paths.find_fault(files):
            raise GraphkilnError(Code.INVALID_RESPONSE, f"the result is unsafe to write: {fault}")
        for place, digest in files.items():
            transfers.download(self._transport, self._link, digest, folder / place, place)


def _digest(path: Path) -> str:
    try:
        return digest_of(path)
    except OSError as error:
        message = f"cannot read {path.name!r}: {error.strerror}"
        raise GraphkilnError(Code.INVALID_MODEL, message) from None


def _read_report(folder: Path, compilation: Compilation) -> RemoteReport:
    try:
        fields = TypeAdapter(dict[str, Any]).validate_json((folder / "report.json").read_bytes())
        return RemoteReport.model_validate({**fields, "compilation": compilation})
    except (OSError, ValueError) as error:
        message = f"the result has no readable report.json: {one_line(error)}"
        raise GraphkilnError(Code.INVALID_RESPONSE, message) from None
