"""Every tenant's holdings, kept in step with the store through the feed of its changes."""

import asyncio
import functools
import math
import sys
import time
from collections.abc import Iterable

from graphkiln.protocol.wire import NamedModel
from graphkiln_service.core.holdings import Claim, Holdings
from graphkiln_workers.process.tasks import in_batches
from graphkiln_workers.store import bindings, notes
from graphkiln_workers.store.blobs import BLOBS, BlobStore, Stored
from graphkiln_workers.store.cache import RESULTS, Result
from graphkiln_workers.store.feed import KINDS, Cursor, Feed
from graphkiln_workers.store.names import is_own_path, kind_of, store_path, tenant_of

_RECORDS = notes.REQUESTS, RESULTS, bindings.FOLDER


class Inventory:
    def __init__(self, blobs: BlobStore, feed: Feed) -> None:
        self._blobs, self._feed = blobs, feed
        self._holdings: dict[str, Holdings] = {}
        self._names: dict[str, set[str]] = {}
        self._cursor: Cursor | None = None
        self._reading = asyncio.Lock()
        self.listed_at = -math.inf

    def of(self, tenant: str) -> Holdings:
        if tenant not in self._holdings:
            self._holdings[tenant] = Holdings(tenant)
        return self._holdings[tenant]

    def all(self) -> list[Holdings]:
        return list(self._holdings.values())

    async def catch_up(self, *, by_listing: bool = False) -> None:
        """A listing also finds what the feed lacks, such as the last write of a killed process."""
        async with self._reading:
            cursor, changed = await self._feed.since(self._cursor)
            if changed is None or by_listing:
                await self._list()
            else:
                own = (path for path in changed if is_own_path(path) and kind_of(path) in KINDS)
                await in_batches(map(self._look_at, own))
            self._cursor = cursor

    async def reread_names(self, tenant: str) -> None:
        """A name's files cannot be compiled again, so the feed is not trusted with them."""
        async with self._reading:
            listed = await self._blobs.under(store_path(tenant, bindings.FOLDER))
            paths = {each.path for each in listed} | self._names.get(tenant, set())
            await in_batches(map(self._look_at, paths))

    async def delete(self, path: str) -> None:
        await self._blobs.delete(path)
        if kind_of(path) in KINDS:
            await self._set(path, None)

    async def _list(self) -> None:
        for tenant in {*await self._blobs.tenants(), *self._holdings}:
            known = dict(self.of(tenant).files())
            for kind in KINDS:
                listed = await self._blobs.under(store_path(tenant, kind))
                changed = [each for each in listed if known.pop(each.path, None) != each.modified]
                await in_batches(self._set(each.path, each) for each in changed)
            await in_batches(map(self._look_at, known))
            self.of(tenant).compact()
        self.listed_at = time.monotonic()

    async def _look_at(self, path: str) -> None:
        await self._set(path, await self._blobs.find(path))

    async def _set(self, path: str, stored: Stored | None) -> None:
        holdings, kind = self.of(tenant_of(path)), kind_of(path)
        if kind == BLOBS:
            holdings.set_blob(path, stored)
        elif kind not in _RECORDS:
            holdings.set_hint(sys.intern(path), stored)
        elif stored:
            holdings.set_claim(path, await self._claim(stored))
        else:
            holdings.set_claim(path, None)
        if kind == bindings.FOLDER:
            names = self._names.setdefault(holdings.tenant, set())
            names.add(path) if stored else names.discard(path)

    async def _claim(self, stored: Stored) -> Claim:
        """A damaged record claims nothing, and still goes with its entry."""
        path, kind = stored.path, kind_of(stored.path)
        is_name = kind == bindings.FOLDER
        entry = sys.intern(path.rpartition("/")[2] if is_name else notes.key_at(path))
        claim = functools.partial(Claim, entry=entry, written=stored.modified, is_name=is_name)
        if is_name and (named := await self._blobs.load(path, NamedModel)):
            return claim(blobs=_once(named.files.values()), graphs=_once([named.model]))
        if kind == RESULTS and (result := await self._blobs.load(path, Result)):
            blobs = _once(result.sizes)
            return claim(blobs=blobs, bulk=max(blobs, key=result.sizes.__getitem__, default=None))
        if kind == notes.REQUESTS and (note := await self._blobs.load(path, notes.Note)):
            graphs = _once([note.model, *note.graphs])
            return claim(blobs=_once(note.blobs), graphs=graphs, hints=_once(note.hints))
        return claim()


def _once(texts: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(map(sys.intern, filter(None, texts)))
