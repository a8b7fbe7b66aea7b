"""What tuning chose for a graph, kept in the blob store for the same graph with new weights."""

from pydantic import BaseModel, ValidationError

from graphkiln.report import Tuning
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import store_path


class _Record(BaseModel):
    tuning: Tuning
    seconds: float


async def recall(blobs: BlobStore, tenant: str, key: str, seconds: float) -> Tuning | None:
    """The earlier tuning, unless it ran out of a budget that was smaller than `seconds`."""
    try:
        record = _Record.model_validate_json(await blobs.read_record(path(tenant, key)) or b"")
    except ValidationError:
        return None
    return None if record.tuning.untried and record.seconds < seconds else record.tuning


async def remember(blobs: BlobStore, tenant: str, key: str, seconds: float, tuning: Tuning) -> None:
    record = _Record(tuning=tuning, seconds=seconds).model_dump_json().encode()
    await blobs.write_record(path(tenant, key), record, overwrite=True)


def path(tenant: str, key: str) -> str:
    return store_path(tenant, "tunings", key[:2], f"{key}.json")
