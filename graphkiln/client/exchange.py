"""One compile on a service: submit, upload what it lacks, wait, and download."""

import contextlib
import functools
import secrets
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from graphkiln import paths
from graphkiln.client import transfers
from graphkiln.client.transport import Link, Transport
from graphkiln.errors import Code, GraphkilnError
from graphkiln.options import OnProgress
from graphkiln.protocol.wire import Compilation, CompileRequest, State
from graphkiln.runtime.manifest import MANIFEST, Manifest, listed_files

# Short enough that a gateway does not take the connection for idle.
_WAIT_SECONDS = 25.0
_WATCH_SECONDS = 0.25
_CANCEL_SECONDS = 2
# With these, the service has lost something that a new request makes again.
_LOST = (Code.NOT_FOUND, Code.MISSING_BLOB, Code.UNAVAILABLE)
_MAX_SUBMISSIONS = 4


@dataclass
class Exchange:
    _transport: Transport
    _link: Link
    _on_progress: OnProgress | None
    _fault: Exception | None = None

    def run(self, request: CompileRequest, files: Mapping[str, Path], folder: Path) -> Compilation:
        """If `on_progress` raises, that ends the exchange, and is what the caller gets."""
        try:
            return self._obtain(request, files, folder)
        finally:
            if self._fault is not None:
                raise self._fault from None

    def _obtain(
        self, request: CompileRequest, files: Mapping[str, Path], folder: Path
    ) -> Compilation:
        """Submit, wait and download; and start again if the service loses the job or a file."""
        for left in reversed(range(_MAX_SUBMISSIONS)):
            compilation = self._submit(request, files)
            try:
                compilation = self._finish(compilation)
                if compilation.error is None:
                    self._download(compilation, folder)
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
                return self._link.retrying(submit)
            except GraphkilnError as error:
                if error.code != Code.MISSING_BLOB:
                    raise
            missing = self._link.retrying(lambda: self._transport.find_missing(request.blobs()))
            sizes = {digest: files[digest].stat().st_size for digest in missing if digest in files}
            done = 0
            for digest, size in sizes.items():
                tell = functools.partial(self._tell, "upload", sum(sizes.values()), done)
                transfers.upload(self._transport, self._link, digest, files[digest], tell)
                done += size
        return self._link.retrying(submit)

    def _finish(self, compilation: Compilation) -> Compilation:
        id = compilation.id

        def news() -> Compilation:
            wait = _WAIT_SECONDS if self._on_progress is None else _WATCH_SECONDS
            return self._transport.get(id, self._link.seconds(wait))

        try:
            while not compilation.state.finished:
                self._tell(compilation.stage or compilation.state.value)
                compilation = self._link.retrying(news)
        except BaseException as error:
            if not isinstance(error, GraphkilnError) or error.code == Code.DEADLINE_EXCEEDED:
                self._link.deadline = time.monotonic() + _CANCEL_SECONDS
                self._link.is_abandoned = False
                with contextlib.suppress(GraphkilnError):
                    self._transport.cancel(id)
            raise
        if compilation.state is State.CANCELLED:
            raise GraphkilnError(Code.CANCELLED, f"compilation {id!r} was cancelled")
        return compilation

    def _download(self, compilation: Compilation, folder: Path) -> None:
        if fault := paths.find_fault(compilation.files):
            raise GraphkilnError(Code.INVALID_RESPONSE, f"the result is unsafe to write: {fault}")
        done = 0
        for place, digest in compilation.files.items():
            tell = functools.partial(self._tell, "download", compilation.bytes, done)
            transfers.download(self._transport, self._link, digest, folder / place, place, tell)
            done += (folder / place).stat().st_size
        if MANIFEST in compilation.files:
            _check_manifest(folder, compilation.files)

    def _tell(self, step: str, total: int | None = None, before: int = 0, more: int = 0) -> None:
        try:
            if self._on_progress is not None and self._fault is None:
                self._on_progress(step, before + more, total)
        except Exception as error:  # On its way out it would pass for a fault of the transfer.
            self._fault = error
        if self._fault is not None:
            raise GraphkilnError(Code.DEADLINE_EXCEEDED, "the caller has given up")


def _check_manifest(folder: Path, received: Mapping[str, str]) -> None:
    """A bundle may hold code, and a program in another language trusts the manifest's digests."""
    listed = listed_files(Manifest.read_all(folder))
    for place in sorted((listed.keys() | received.keys()) - {MANIFEST}):
        if listed.get(place) != received.get(place):
            message = f"the service's {place!r} is not the file that the bundle's manifest lists"
            raise GraphkilnError(Code.DIGEST_MISMATCH, message)
