"""One hosted bundle at a worker: its files, and its process, which is started on demand."""

import asyncio
import shutil
import tempfile
import time
from pathlib import Path

from graphkiln.errors import Code, GraphkilnError
from graphkiln.runtime.manifest import MANIFEST, Manifest
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.child import Child
from graphkiln_workers.hosting.turns import Turns
from graphkiln_workers.process import children
from graphkiln_workers.store.blobs import BlobStore


class Session:
    """A bundle is known by its tenant and the digest of its manifest."""

    def __init__(self, tenant: str, manifest: str) -> None:
        self.tenant, self.manifest = tenant, manifest
        self.used = time.monotonic()
        self.callers = 0
        self.turns = Turns()
        self.is_serial = False
        """Whether there is memory for only one run at a time."""
        self.is_on_device = False
        self.description: protocol.Message = []
        self.child: Child | None = None
        self.opening: asyncio.Task[Child] | None = None
        self._folder: Path | None = None

    @property
    def is_running(self) -> bool:
        return self.child is not None and self.child.is_running

    async def start(
        self, blobs: BlobStore, scratch: Path, fingerprints: list[dict[str, str]]
    ) -> Child:
        """Fetch the files that this host needs, and open them."""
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
            raise protocol.lost_bundle() from None
        self.is_on_device = not manifest.is_for_cpu
        self.is_serial |= self.is_on_device  # Nothing watches a device's memory.
        child = self.child = Child(await children.start("graphkiln_workers.hosting.runner", folder))
        protocol.opened(reply := await child.opening)
        self.description = reply
        return child

    async def close(self) -> None:
        child, self.child, folder, self._folder = self.child, None, self._folder, None
        if child is not None:
            await child.close()
        if folder is not None:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
