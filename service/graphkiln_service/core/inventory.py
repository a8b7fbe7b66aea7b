"""Every tenant's holdings, kept in step with the store through the feed of its changes."""

import asyncio
import math
import time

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
        self._files: dict[str, Stored] = {}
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
        listed = {
            each.path: each
            for tenant in await self._blobs.tenants()
            for kind in KINDS
            for each in await self._blobs.under(store_path(tenant, kind))
        }
        paths = listed.keys() | self._files.keys()
        changed = [path for path in paths if listed.get(path) != self._files.get(path)]
        await in_batches(self._set(path, listed.get(path)) for path in changed)
        for holdings in self.all():
            holdings.compact()
        self.listed_at = time.monotonic()

    async def _look_at(self, path: str) -> None:
        await self._set(path, await self._blobs.find(path))

    async def _set(self, path: str, stored: Stored | None) -> None:
        holdings, kind = self.of(tenant_of(path)), kind_of(path)
        if kind == BLOBS:
            holdings.set_blob(path, stored)
        elif kind not in _RECORDS:
            holdings.set_hint(path, stored)
        elif stored:
            holdings.set_claim(path, await self._claim(path), stored.modified)
        else:
            holdings.set_claim(path, None)
        self._files.pop(path, None)
        if stored:
            self._files[path] = stored
        if kind == bindings.FOLDER:
            names = self._names.setdefault(holdings.tenant, set())
            names.add(path) if stored else names.discard(path)

    async def _claim(self, path: str) -> Claim:
        """A damaged record claims nothing, and still goes with its entry."""
        kind, key = kind_of(path), notes.key_at(path)
        if kind == bindings.FOLDER:
            name = path.rpartition("/")[2]
            if (named := await self._blobs.load(path, NamedModel)) is None:
                return Claim(entry=name, is_name=True)
            graphs = (named.model,) if named.model else ()
            return Claim(entry=name, blobs=(*named.files.values(),), graphs=graphs, is_name=True)
        if kind == RESULTS and (result := await self._blobs.load(path, Result)):
            bulk = max(result.sizes, key=result.sizes.__getitem__, default=None)
            return Claim(entry=key, blobs=(*result.sizes,), bulk=bulk)
        if kind == notes.REQUESTS and (note := await self._blobs.load(path, notes.Note)):
            own = note.model, *note.graphs
            return Claim(entry=key, blobs=(*note.blobs,), graphs=own, hints=(*note.hints,))
        return Claim(entry=key)
