"""The blob store: every file by its SHA-256, and small records by name.

It uses only operations that obstore offers on a folder and on an object store alike.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path

import obstore
from obstore.exceptions import AlreadyExistsError
from obstore.exceptions import BaseError as StoreError
from obstore.store import ObjectStore

from graphkiln.errors import Code, GraphkilnError
from graphkiln.remote import digests
from graphkiln.remote.wire import Blob
from graphkiln_workers.names import store_path

# Uploads stay in this folder of a tenant until their digest is known.
INCOMING = "incoming"


@dataclass(frozen=True)
class Download:
    size: int
    chunks: AsyncIterator[bytes]


class BlobStore:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    async def size(self, tenant: str, digest: str) -> int | None:
        """The size of a blob, or None if it is not stored."""
        try:
            return (await obstore.head_async(self._store, _blob_path(tenant, digest)))["size"]
        except FileNotFoundError:
            return None

    async def missing(self, tenant: str, wanted: Iterable[str]) -> list[str]:
        return [d for d in dict.fromkeys(wanted) if await self.size(tenant, d) is None]

    async def put(
        self, tenant: str, chunks: AsyncIterable[bytes], expected: str | None = None
    ) -> Blob:
        """Store a stream in constant memory. Unless all of it arrives intact, nothing is left."""
        if expected is not None:
            digests.check(expected)
        hasher = digests.Hasher()
        incoming = store_path(tenant, INCOMING, secrets.token_hex(16))
        try:
            await obstore.put_async(
                self._store, incoming, _hashed(chunks, hasher), max_concurrency=2
            )
            if expected not in (None, hasher.digest):
                message = f"the content has the digest {hasher.digest}, not {expected}"
                raise GraphkilnError(Code.DIGEST_MISMATCH, message)
            await obstore.rename_async(self._store, incoming, _blob_path(tenant, hasher.digest))
        except BaseException:
            with contextlib.suppress(OSError, StoreError):
                await obstore.delete_async(self._store, incoming)
            raise
        return Blob(digest=hasher.digest, size=hasher.size)

    async def open(self, tenant: str, digest: str) -> Download:
        try:
            found = await obstore.get_async(self._store, _blob_path(tenant, digest))
        except FileNotFoundError:
            raise GraphkilnError(Code.NOT_FOUND, f"no blob {digest} is stored") from None
        size = found.meta["size"]

        async def chunks() -> AsyncIterator[bytes]:
            async for block in found.stream(min_chunk_size=digests.CHUNK_SIZE):
                view = memoryview(block)
                for start in range(0, len(view), digests.CHUNK_SIZE):
                    yield bytes(view[start : start + digests.CHUNK_SIZE])

        return Download(size, chunks())

    async def put_file(self, tenant: str, path: Path) -> Blob:
        async def chunks() -> AsyncIterator[bytes]:
            with path.open("rb") as file:
                while chunk := await asyncio.to_thread(file.read, digests.CHUNK_SIZE):
                    yield chunk

        return await self.put(tenant, chunks())

    async def get_file(self, tenant: str, digest: str, path: Path) -> None:
        """Copy a blob to a new file. A damaged blob is dropped, so that it is uploaded again."""
        hasher = digests.Hasher()
        if await self.size(tenant, digest) is not None:
            download = await self.open(tenant, digest)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                async for chunk in _hashed(download.chunks, hasher):
                    await asyncio.to_thread(file.write, chunk)
            if hasher.digest == digest:
                return
            with contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._store, _blob_path(tenant, digest))
        message = f"the blob {digest} is missing from the store or damaged: upload it again"
        raise GraphkilnError(Code.MISSING_BLOB, message)

    async def read_record(self, path: str) -> bytes | None:
        try:
            return bytes(await (await obstore.get_async(self._store, path)).bytes_async())
        except FileNotFoundError:
            return None

    async def write_record(self, path: str, record: bytes, *, overwrite: bool) -> bool:
        """Write a record atomically, and say whether it was written."""
        try:
            mode: obstore.PutMode = "overwrite" if overwrite else "create"
            await obstore.put_async(self._store, path, record, mode=mode)
        except AlreadyExistsError:
            return False
        return True


def _blob_path(tenant: str, digest: str) -> str:
    algorithm, _, digits = digests.check(digest).partition(":")
    return store_path(tenant, "blobs", algorithm, digits[:2], digits)


async def _hashed(chunks: AsyncIterable[bytes], hasher: digests.Hasher) -> AsyncIterator[bytes]:
    """Pass a stream on in large pieces, hashing them off the event loop."""
    pieces: list[bytes] = []
    size = 0
    async for chunk in chunks:
        pieces.append(chunk)
        size += len(chunk)
        if size >= digests.CHUNK_SIZE:
            block = b"".join(pieces)
            pieces, size = [], 0
            await asyncio.to_thread(hasher.update, block)
            yield block
    if block := b"".join(pieces):
        hasher.update(block)
        yield block
