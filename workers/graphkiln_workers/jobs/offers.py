"""What workers have offered, kept in the store. It gives cache keys while no worker is known."""

from graphkiln_workers.jobs.registry import Announcement
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import EVERYONE, hashed, store_path

_FOLDER = store_path(EVERYONE, "offers")
_MOST = 32


async def remember(blobs: BlobStore, announcement: Announcement) -> None:
    name = hashed([offer.queue for offer in announcement.offers])
    await blobs.save(f"{_FOLDER}/{name}.json", announcement.model_copy(update={"endpoint": None}))


async def recall(blobs: BlobStore) -> list[Announcement]:
    """One for each of the latest kinds of worker, the newest first."""
    newest = sorted(await blobs.under(_FOLDER), key=lambda each: -each.modified)[:_MOST]
    found = [await blobs.load(each.path, Announcement) for each in newest]
    return [each for each in found if each is not None]
