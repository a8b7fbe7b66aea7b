"""API keys. The blob store holds their hashes, so every API process sees the same ones."""

import asyncio
import hashlib
import hmac
import logging
import re
import secrets
import time
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from graphkiln.errors import Code, GraphkilnError, invalid_options
from graphkiln_workers.store.blobs import BlobStore, Stored
from graphkiln_workers.store.names import EVERYONE, store_path

_FOLDER = store_path(EVERYONE, "keys")
_TENANT = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")
_KEY = re.compile(r"gk_([0-9a-f]{12})_[0-9a-f]{48}")
_FRESH_SECONDS = 1.0

log = logging.getLogger(__name__)


class Key(BaseModel):
    """A revoked key keeps its record, so that a service stays closed when its last key ends."""

    id: str
    tenant: str
    sha256: str
    created_at: datetime
    expires_at: datetime | None = None

    @property
    def is_valid(self) -> bool:
        return self.expires_at is None or datetime.now(UTC) < self.expires_at


def _hashed(text: str) -> str:
    """A key is 192 random bits, so a fast hash is enough."""
    return hashlib.sha256(text.encode()).hexdigest()


class Keys:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._records: dict[Stored, Key] = {}
        self._keys: dict[str, Key] = {}
        self._read_at = float("-inf")
        self._reading: asyncio.Task[None] | None = None

    async def all(self) -> dict[str, Key]:
        """By id, as they were at most a second ago."""
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read())
            await asyncio.shield(self._reading)  # Callers share one reading, and its failure.
        return self._keys

    async def _read(self) -> None:
        records = {}
        for place in await self._blobs.under(_FOLDER):
            records[place] = self._records.get(place) or await self._read_one(place)
        self._records, self._read_at = records, time.monotonic()
        self._keys = {key.id: key for key in sorted(records.values(), key=lambda k: k.created_at)}

    async def _read_one(self, place: Stored) -> Key:
        """A damaged record counts as a revoked key, so that the service stays closed."""
        if key := await self._blobs.load(place.path, Key):
            return key
        log.warning("the key record %s is damaged, and admits nobody", place.path)
        id = place.path.rpartition("/")[2].removesuffix(".json")
        when = datetime.fromtimestamp(0, UTC)
        return Key(id=id, tenant="(damaged)", sha256="", created_at=when, expires_at=when)

    async def tenant_of(self, text: str) -> str | None:
        """Whose key this is, if it is a valid one."""
        match = _KEY.fullmatch(text)
        key = (await self.all()).get(match[1]) if match else None
        is_right = key is not None and hmac.compare_digest(key.sha256, _hashed(text))
        return key.tenant if key is not None and is_right and key.is_valid else None

    async def add(self, tenant: str) -> tuple[Key, str]:
        """Make a key. Its text is not kept."""
        if not _TENANT.fullmatch(tenant):
            message = f"a tenant's name is lower-case letters, digits and '-', not {tenant!r}"
            raise invalid_options(message)
        id = secrets.token_hex(6)
        text = f"gk_{id}_{secrets.token_hex(24)}"
        key = Key(id=id, tenant=tenant, sha256=_hashed(text), created_at=datetime.now(UTC))
        await self._write(key)
        return key, text

    async def revoke(self, id: str, after: float = 0) -> Key:
        """End a key, now or in `after` seconds. That never makes it last longer."""
        if (key := (await self.all()).get(id)) is None:
            raise GraphkilnError(
                Code.NOT_FOUND, "no key has that id: `graphkiln keys list` has them"
            )
        end = datetime.now(UTC) + timedelta(seconds=after)
        key = key.model_copy(update={"expires_at": min(end, key.expires_at or end)})
        await self._write(key)
        return key

    async def _write(self, key: Key) -> None:
        await self._blobs.save(f"{_FOLDER}/{key.id}.json", key)
