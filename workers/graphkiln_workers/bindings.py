"""Names for results. The blob store holds them, so they outlive Redis."""

import logging
import re

from pydantic import ValidationError

from graphkiln.errors import Code, GraphkilnError
from graphkiln.remote.wire import NamedModel
from graphkiln_workers.blobs import BlobStore
from graphkiln_workers.jobs import is_id
from graphkiln_workers.names import store_path

_FOLDER = "models"

log = logging.getLogger(__name__)


def is_name(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,127}", text, re.ASCII) is not None and not is_id(text)


def check_name(text: str) -> None:
    if not is_name(text):
        rule = "up to 128 letters, digits, '_', '.' and '-', and not like a compilation's id"
        raise GraphkilnError(Code.INVALID_REQUEST, f"a name is {rule}; not {text[:200]!r}")


def path(tenant: str, name: str) -> str:
    return store_path(tenant, _FOLDER, f"{name}.json")


async def read(blobs: BlobStore, tenant: str, name: str) -> NamedModel | None:
    record = await blobs.read_record(path(tenant, name)) if is_name(name) else None
    try:
        return None if record is None else NamedModel.model_validate_json(record)
    except ValidationError:
        log.warning("the record %s is damaged: bind the name again", path(tenant, name))
        return None


async def names(blobs: BlobStore, tenant: str) -> list[str]:
    listed = await blobs.under(store_path(tenant, _FOLDER))
    return sorted(each.path.rpartition("/")[2].removesuffix(".json") for each in listed)


async def read_all(blobs: BlobStore, tenant: str) -> list[NamedModel]:
    found = [await read(blobs, tenant, name) for name in await names(blobs, tenant)]
    return [each for each in found if each is not None]
