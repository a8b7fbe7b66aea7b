"""What tuning chose for a graph, kept in the blob store for the same graph with new weights."""

from pydantic import BaseModel

from graphkiln.report import Tuning
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import store_path


class _Record(BaseModel):
    tuning: Tuning
    seconds: float


async def recall(blobs: BlobStore, tenant: str, key: str, seconds: float) -> Tuning | None:
    """The earlier tuning, unless it ran out of a budget that was smaller than `seconds`."""
    if (record := await blobs.load(path(tenant, key), _Record)) is None:
        return None
    return None if record.tuning.untried and record.seconds < seconds else record.tuning


async def remember(blobs: BlobStore, tenant: str, key: str, seconds: float, tuning: Tuning) -> None:
    await blobs.save(path(tenant, key), _Record(tuning=tuning, seconds=seconds))


def path(tenant: str, key: str) -> str:
    return store_path(tenant, "tunings", key[:2], f"{key}.json")
