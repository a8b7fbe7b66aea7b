"""The worker's end of one runner: started on demand, and asked one thing at a time."""

import asyncio
import contextlib
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from graphkiln.errors import Code, GraphkilnError
from graphkiln.runtime.manifest import MANIFEST, Manifest
from graphkiln_workers.hosting import protocol
from graphkiln_workers.process import children
from graphkiln_workers.store.blobs import BlobStore


class Session:
    """A bundle is known by its tenant and the digest of its manifest."""

    def __init__(self, tenant: str, manifest: str) -> None:
        self.tenant, self.manifest = tenant, manifest
        self.used = time.monotonic()
        self.callers = 0
        self.turn = asyncio.Lock()
        self.description = b""
        self.has_crashed = False
        self._folder: Path | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._verdict: GraphkilnError | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @property
    def memory(self) -> int:
        """Mapped weights count, as a warm session keeps them in memory."""
        with contextlib.suppress(psutil.Error):
            if self._process is not None and self.is_running:
                return psutil.Process(self._process.pid).memory_info().rss
        return 0

    async def start(
        self, blobs: BlobStore, scratch: Path, fingerprints: list[dict[str, str]]
    ) -> None:
        """Fetch the files that this host needs, and open them."""
        self.description, self.has_crashed = b"", False
        await self.close()
        folder = self._folder = Path(tempfile.mkdtemp(dir=scratch))
        try:
            await blobs.get_file(self.tenant, self.manifest, folder / MANIFEST)
            manifest = Manifest.read(folder)
            for place in manifest.files_for(fingerprints):
                await blobs.get_file(self.tenant, manifest.files[place], folder / place)
        except GraphkilnError as error:
            if error.code != Code.MISSING_BLOB:
                raise
            message = "the bundle is no longer stored whole: compile the model again"
            raise GraphkilnError(Code.NOT_FOUND, message) from None
        self._verdict = None
        self._process = await children.start("graphkiln_workers.hosting.runner", folder)
        protocol.opened(reply := await self._reply())
        self.description = reply

    async def infer(self, request: bytes) -> bytes:
        assert self._process is not None
        assert self._process.stdin is not None
        self._process.stdin.write(protocol.LENGTH.pack(len(request)) + request)
        return await self._reply()

    def kill(self, verdict: GraphkilnError | None = None) -> None:
        """`verdict` is what a caller who is waiting for a reply is told."""
        self._verdict = verdict
        with contextlib.suppress(ProcessLookupError):
            if self._process is not None:
                self._process.kill()

    async def close(self) -> None:
        self.kill()
        process, self._process, folder, self._folder = self._process, None, self._folder, None
        if process is not None:
            await process.communicate()
        if folder is not None:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _reply(self) -> bytes:
        process = self._process
        assert process is not None
        assert process.stdout is not None
        try:
            (size,) = protocol.LENGTH.unpack(await process.stdout.readexactly(protocol.LENGTH.size))
            return await process.stdout.readexactly(size)
        except asyncio.IncompleteReadError:
            fate = children.describe_exit(await process.wait(), "")
            self.has_crashed = self._verdict is None
            message = f"the session's process {fate}; the next request starts another"
            raise self._verdict or GraphkilnError(Code.UNAVAILABLE, message) from None
