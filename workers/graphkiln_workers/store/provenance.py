"""Whether a worker built a bundle. Its native library is code, so no other may be opened.

A compilation's files are listed in Redis, where an upload could be passed off as a result. The
evidence is therefore in the store, at paths that no request can write to.
"""

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol import digests
from graphkiln.runtime.manifest import MANIFEST
from graphkiln_workers.store import bindings
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.cache import RESULTS, Result
from graphkiln_workers.store.names import store_path

BUILT = "built"


async def vouch(blobs: BlobStore, tenant: str, manifest: str) -> None:
    await blobs.write_record(path(tenant, manifest), b"", overwrite=True)


async def check(blobs: BlobStore, tenant: str, manifest: str) -> None:
    """Raise `not_found` unless the bundle with this manifest is a result of the tenant's."""
    if await blobs.find(path(tenant, manifest)):
        return
    if not await _is_recorded(blobs, tenant, manifest):
        message = "the bundle is not among the stored results: compile the model again"
        raise GraphkilnError(Code.NOT_FOUND, message)
    await vouch(blobs, tenant, manifest)


async def _is_recorded(blobs: BlobStore, tenant: str, manifest: str) -> bool:
    """The mark expires, and a result or a name can outlive it."""
    if any(each.files.get(MANIFEST) == manifest for each in await bindings.read_all(blobs, tenant)):
        return True
    for place in await blobs.under(store_path(tenant, RESULTS)):
        result = await blobs.load(place.path, Result)
        if result is not None and result.files.get(MANIFEST) == manifest:
            return True
    return False


def path(tenant: str, manifest: str) -> str:
    return store_path(tenant, BUILT, digests.check(manifest).partition(":")[2])
