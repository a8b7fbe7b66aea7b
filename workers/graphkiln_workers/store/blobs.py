"""The blob store: every file by its SHA-256, and small records by name."""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import obstore
from obstore.exceptions import AlreadyExistsError
from obstore.exceptions import BaseError as StoreError
from obstore.store import ObjectStore
from pydantic import BaseModel, ValidationError

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol import digests
from graphkiln.protocol.wire import Blob
from graphkiln_workers.store.names import EVERYONE, FORMAT, is_own_path, store_path

# Uploads stay in this folder of a tenant until their digest is known.
INCOMING = "incoming"
BLOBS = "blobs"
# S3 takes 10,000 pieces for one object.
_PIECE_BYTES = 8 << 20
# For all but streams, which the store's own timeouts end.
_PATIENCE_SECONDS = 10
_PROBE = store_path(EVERYONE, "probe")

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    size: int
    """Of the whole blob."""
    chunks: AsyncIterator[bytes]


class Stored(NamedTuple):
    path: str
    size: int
    modified: float


class Disk(NamedTuple):
    folder: Path
    total: int
    free: int


class BlobStore:
    """`folder` is where the store is, if it is on this host. `for_uploads` has more patience."""

    def __init__(
        self, store: ObjectStore, folder: Path | None = None, for_uploads: ObjectStore | None = None
    ) -> None:
        self._store, self._folder, self._for_uploads = store, folder, for_uploads or store
        self.is_local = folder is not None
        self.on_change: Callable[[str], Awaitable[None]] = _ignore
        """It is told each path that has been written or deleted."""

    async def size(self, tenant: str, digest: str) -> int | None:
        """The size of a blob, or None if it is not stored."""
        found = await self.find(blob_path(tenant, digest))
        return None if found is None else found.size

    async def find(self, path: str) -> Stored | None:
        try:
            if self._folder is not None:  # Every hit does this: a thread or a Path would slow it.
                status = os.stat(f"{self._folder}/{path}")  # noqa: PTH116
                return Stored(path, status.st_size, status.st_mtime)
            meta = await _promptly(obstore.head_async(self._store, path))
        except FileNotFoundError:
            return None
        return Stored(path, meta["size"], meta["last_modified"].timestamp())

    async def sizes(self, tenant: str, wanted: Iterable[str]) -> dict[str, int | None]:
        names = list(dict.fromkeys(map(digests.check, wanted)))
        if self._folder is not None:
            return {digest: await self.size(tenant, digest) for digest in names}
        found: list[int | None] = []
        for start in range(0, len(names), 32):
            found += await asyncio.gather(
                *(self.size(tenant, d) for d in names[start : start + 32])
            )
        return dict(zip(names, found, strict=True))

    async def missing(self, tenant: str, wanted: Iterable[str]) -> list[str]:
        return [d for d, size in (await self.sizes(tenant, wanted)).items() if size is None]

    async def put(
        self, tenant: str, chunks: AsyncIterable[bytes], expected: str | None = None
    ) -> Blob:
        """Store a stream in constant memory. Unless all of it arrives intact, nothing is left."""
        hasher = digests.Hasher()
        blocks = _checked(chunks, hasher, None if expected is None else digests.check(expected))
        if expected is not None and self._folder is None:
            await self.write(blob_path(tenant, expected), blocks)
            return Blob(digest=expected, size=hasher.size)
        incoming = store_path(tenant, INCOMING, secrets.token_hex(16))
        try:
            await self.write(incoming, blocks)
            final = blob_path(tenant, hasher.digest)
            if self._folder is not None:
                await obstore.rename_async(self._store, incoming, final)
                await self.on_change(final)
            else:  # S3 cannot rename, and copies no more than 5 GB at once.
                await self.write(final, (await self.read(incoming)).chunks)
        finally:
            with contextlib.suppress(OSError, StoreError):
                await self.delete(incoming)
        return Blob(digest=hasher.digest, size=hasher.size)

    async def write(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        """Store a stream under a name. If the stream raises, the name stays as it was."""
        deadline = asyncio.timeout(None)
        watching = asyncio.create_task(self._end_on_silence(deadline))
        try:
            async with deadline:
                await obstore.put_async(
                    self._for_uploads, path, chunks, chunk_size=_PIECE_BYTES, max_concurrency=2
                )
        except TimeoutError as error:
            raise TimeoutError("the store fell silent during an upload") from error
        finally:
            watching.cancel()
        await self.on_change(path)

    async def _end_on_silence(self, deadline: asyncio.Timeout) -> None:
        """obstore does not say how far a piece has got, so the store is asked if it is there."""
        while not deadline.expired():
            deadline.reschedule(asyncio.get_running_loop().time() + 3 * _PATIENCE_SECONDS)
            await asyncio.sleep(_PATIENCE_SECONDS / 2)
            while not await self._answers():  # noqa: ASYNC110
                await asyncio.sleep(_PATIENCE_SECONDS / 10)

    async def _answers(self) -> bool:
        try:
            await self.look()
        except (OSError, StoreError):
            return False
        return True

    async def read(self, path: str, offset: int = 0) -> Download:
        found = await obstore.get_async(
            self._store, path, options={"range": {"offset": offset}} if offset else None
        )
        size = found.meta["size"]

        async def chunks() -> AsyncIterator[bytes]:
            async for block in found.stream(min_chunk_size=digests.CHUNK_SIZE):
                view = memoryview(block)
                for start in range(0, len(view), digests.CHUNK_SIZE):
                    yield bytes(view[start : start + digests.CHUNK_SIZE])

        return Download(size, chunks())

    async def open(self, tenant: str, digest: str, offset: int = 0) -> Download:
        """Read a blob. From its start it is checked, and if damaged it is dropped and cut short."""
        path = blob_path(tenant, digest)
        try:
            if offset and (found := await self.find(path)) and not 0 < offset < found.size:
                message = f"the offset {offset} is outside the blob, which has {found.size} bytes"
                raise GraphkilnError(Code.INVALID_RANGE, message)
            download = await self.read(path, offset)
        except FileNotFoundError:
            raise GraphkilnError(Code.NOT_FOUND, f"no blob {digest} is stored") from None
        if offset:
            return download
        chunks = self._unless_damaged(path, _checked(download.chunks, digests.Hasher(), digest))
        # A small blob is then known to be whole before an answer begins.
        first = await anext(chunks, b"")

        async def all_of_it() -> AsyncIterator[bytes]:
            yield first
            async for chunk in chunks:
                yield chunk

        return Download(download.size, all_of_it())

    async def _unless_damaged(
        self, path: str, chunks: AsyncIterator[bytes]
    ) -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                yield chunk
        except GraphkilnError:
            log.warning("dropping the damaged blob %s", path)
            await self.delete(path)
            message = f"the blob {digest_at(path)} was damaged, and is dropped: submit again"
            raise GraphkilnError(Code.NOT_FOUND, message) from None

    async def put_file(self, tenant: str, path: Path, digest: str) -> Blob:
        async def chunks() -> AsyncIterator[bytes]:
            with path.open("rb") as file:
                while chunk := await asyncio.to_thread(file.read, digests.CHUNK_SIZE):
                    yield chunk

        return await self.put(tenant, chunks(), digest)

    async def get_file(self, tenant: str, digest: str, path: Path) -> None:
        """Copy a blob to a new file. A damaged blob is dropped, so that it is uploaded again."""
        try:
            download = await self.open(tenant, digest)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                async for chunk in download.chunks:
                    await asyncio.to_thread(file.write, chunk)
        except GraphkilnError:
            message = f"the blob {digest} is missing from the store or damaged: upload it again"
            raise GraphkilnError(Code.MISSING_BLOB, message) from None

    async def read_record(self, path: str) -> bytes | None:
        try:
            found = await _promptly(obstore.get_async(self._store, path))
            return bytes(await _promptly(found.bytes_async()))
        except FileNotFoundError:
            return None

    async def write_record(self, path: str, record: bytes, *, overwrite: bool) -> bool:
        """Write a record atomically, and say whether it was written."""
        try:
            mode: obstore.PutMode = "overwrite" if overwrite else "create"
            await _promptly(obstore.put_async(self._store, path, record, mode=mode))
        except AlreadyExistsError:
            return False
        await self.on_change(path)
        return True

    async def load(self, path: str, kind: type[M]) -> M | None:
        """The record at `path`; None if it is missing or damaged."""
        try:
            return kind.model_validate_json(await self.read_record(path) or b"")
        except ValidationError:
            return None

    async def save(self, path: str, record: BaseModel) -> None:
        await self.write_record(path, record.model_dump_json().encode(), overwrite=True)

    async def under(self, prefix: str) -> list[Stored]:
        """The files below `prefix` that are ours."""
        batches, found = aiter(obstore.list(self._store, prefix, chunk_size=1000)), list[Stored]()
        while batch := await _promptly(anext(batches, None)):
            found += (Stored(m["path"], m["size"], m["last_modified"].timestamp()) for m in batch)
        return [each for each in found if is_own_path(each.path)]

    async def tenants(self) -> list[str]:
        listed = await _promptly(obstore.list_with_delimiter_async(self._store, FORMAT))
        names = (prefix.rpartition("/")[2] for prefix in listed["common_prefixes"])
        return [name for name in names if name != EVERYONE]

    async def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await _promptly(obstore.delete_async(self._store, path))
        await self.on_change(path)

    async def probe(self) -> None:
        """Raise an error unless the store can be written to."""
        await self.write_record(_PROBE, b"ok", overwrite=True)

    async def look(self) -> None:
        """Raise an error unless the store answers."""
        await self.find(_PROBE)

    async def check_conditional_writes(self) -> None:
        """After `probe`. Without them, two workers could each replace the other's result."""
        if await self.write_record(_PROBE, b"ok", overwrite=False):
            message = "the store ignores conditional writes (If-None-Match), which are needed"
            raise GraphkilnError(Code.INVALID_SETTINGS, message)

    def disk(self) -> Disk | None:
        """The bytes of the disk that a folder is on."""
        if self._folder is None:
            return None
        usage = shutil.disk_usage(self._folder)
        return Disk(self._folder, usage.total, usage.free)

    def leftovers(self, tenant: str) -> list[Path]:
        """A folder's files of writes that are under way or were cut off. No list shows them."""
        if (folder := self._folder) is None:
            return []
        found = (folder / store_path(tenant)).rglob("*#*")
        return [path for path in found if is_own_path(path.relative_to(folder).as_posix())]


async def _ignore(path: str) -> None:
    pass


async def _promptly(call: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await call
    except TimeoutError:
        raise TimeoutError(f"the store gave no answer in {_PATIENCE_SECONDS} s") from None


def blob_path(tenant: str, digest: str) -> str:
    algorithm, _, digits = digests.check(digest).partition(":")
    return store_path(tenant, BLOBS, algorithm, digits[:2], digits)


def digest_at(path: str) -> str:
    return "sha256:" + path.rpartition("/")[2]


async def _checked(
    chunks: AsyncIterable[bytes], hasher: digests.Hasher, expected: str | None
) -> AsyncIterator[bytes]:
    """Pass a stream on in large pieces, hashing them off the event loop.

    The last piece comes only if the whole has the `expected` digest.
    """
    pieces: list[bytes] = []
    size = 0
    async for chunk in chunks:
        if size >= digests.CHUNK_SIZE:
            block = b"".join(pieces)
            pieces, size = [], 0
            await asyncio.to_thread(hasher.update, block)
            yield block
        pieces.append(chunk)
        size += len(chunk)
    hasher.update(block := b"".join(pieces))
    if expected not in (None, hasher.digest):
        message = f"the content has the digest {hasher.digest}, not {expected}"
        raise GraphkilnError(Code.DIGEST_MISMATCH, message)
    if block:
        yield block
