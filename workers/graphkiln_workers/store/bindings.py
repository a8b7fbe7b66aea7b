"""Names for results. The blob store holds them, so they outlive Redis."""

import logging

from pydantic import ValidationError

from graphkiln.protocol.identifiers import is_name
from graphkiln.protocol.wire import NamedModel
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import store_path

FOLDER = "models"

log = logging.getLogger(__name__)


def path(tenant: str, name: str) -> str:
    return store_path(tenant, FOLDER, f"{name}.json")


async def read(blobs: BlobStore, tenant: str, name: str) -> NamedModel | None:
    record = await blobs.read_record(path(tenant, name)) if is_name(name) else None
    try:
        return None if record is None else NamedModel.model_validate_json(record)
    except ValidationError:
        log.warning("the record %s is damaged: bind the name again", path(tenant, name))
        return None


async def names(blobs: BlobStore, tenant: str) -> list[str]:
    listed = await blobs.under(store_path(tenant, FOLDER))
    return sorted(each.path.rpartition("/")[2].removesuffix(".json") for each in listed)


async def read_all(blobs: BlobStore, tenant: str) -> list[NamedModel]:
    found = [await read(blobs, tenant, name) for name in await names(blobs, tenant)]
    return [each for each in found if each is not None]
