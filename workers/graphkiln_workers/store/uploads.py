"""Uploads in parts, so that one that breaks can go on, through any API process."""

from collections.abc import AsyncIterable, AsyncIterator

from graphkiln.errors import Code, GraphkilnError, invalid_request
from graphkiln.protocol import digests
from graphkiln.protocol.wire import Blob, Upload
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import store_path

PARTS = "parts"
MAX_PARTS = 10_000


def folder_of(tenant: str, digest: str) -> str:
    return store_path(tenant, PARTS, digests.check(digest).partition(":")[2])


async def status(blobs: BlobStore, tenant: str, digest: str) -> Upload:
    stored = await blobs.under(folder_of(tenant, digest))
    return Upload(parts={int(each.path.rpartition("/")[2]): each.size for each in stored})


async def put_part(
    blobs: BlobStore, tenant: str, digest: str, index: int, chunks: AsyncIterable[bytes]
) -> None:
    _check_index(index, MAX_PARTS - 1)
    await blobs.write(f"{folder_of(tenant, digest)}/{index}", chunks)


async def finish(blobs: BlobStore, tenant: str, digest: str, count: int) -> Blob:
    """Join the first `count` parts. They go whether or not they make the blob `digest`."""
    _check_index(count, MAX_PARTS)
    parts, folder = (await status(blobs, tenant, digest)).parts, folder_of(tenant, digest)
    if (gap := next((index for index in range(count) if index not in parts), None)) is not None:
        if (size := await blobs.size(tenant, digest)) is not None:  # A repeat, or another caller.
            await discard(blobs, tenant, digest)
            return Blob(digest=digest, size=size)
        raise GraphkilnError(Code.MISSING_BLOB, f"upload part {gap} of {digest} first")

    async def chunks() -> AsyncIterator[bytes]:
        for index in range(count):
            async for chunk in (await blobs.read(f"{folder}/{index}")).chunks:
                yield chunk

    try:
        blob = await blobs.put(tenant, chunks(), digest)
    except GraphkilnError:
        await discard(blobs, tenant, digest)
        raise
    await discard(blobs, tenant, digest)
    return blob


async def discard(blobs: BlobStore, tenant: str, digest: str) -> None:
    for each in await blobs.under(folder_of(tenant, digest)):
        await blobs.delete(each.path)


def _check_index(number: int, most: int) -> None:
    if not 0 <= number <= most:
        message = f"an upload has up to {MAX_PARTS} parts, numbered from 0; not {number}"
        raise invalid_request(message)
