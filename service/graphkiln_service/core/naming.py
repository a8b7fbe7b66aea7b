"""Binding names to results, and finding them quickly."""

import secrets
import time
from datetime import UTC, datetime

from graphkiln.errors import Code, GraphkilnError, suggest
from graphkiln.protocol.identifiers import is_name
from graphkiln.protocol.wire import Compilation, NamedModel
from graphkiln.runtime.manifest import MANIFEST
from graphkiln_service.core.readiness import Dispensable
from graphkiln_workers.backend import Backend
from graphkiln_workers.store import bindings, notes, provenance
from graphkiln_workers.store.names import hashed, redis_key

# Only matters if a process dies between changing a name and saying so.
_TRUST_SECONDS = 5.0


class Names:
    """A change renews a token in Redis, so every API process sees it with its next request."""

    def __init__(self, backend: Backend) -> None:
        self._blobs, self._redis = backend.blobs, backend.redis
        self._known: dict[tuple[str, str], tuple[object, float, NamedModel]] = {}
        self._tokens = Dispensable()

    async def bind(
        self, tenant: str, name: str, compilation: Compilation, *, replace: bool
    ) -> NamedModel:
        """The compilation has succeeded, and its files are stored."""
        await provenance.check(self._blobs, tenant, compilation.files[MANIFEST])
        fields = compilation.model_dump(include={"model", "files", "summary", "label"})
        named = NamedModel(
            name=name, compilation=compilation.id, bound_at=datetime.now(UTC), **fields
        )
        if replace:
            await self._let_go(tenant, name)
        record = named.model_dump_json().encode()
        if not await self._blobs.write_record(
            bindings.path(tenant, name), record, overwrite=replace
        ):
            raise GraphkilnError(Code.IN_USE, f"the name {name!r} is in use, and was not moved")
        # A sweep that has listed the store by now does not know of the name.
        await notes.touch(self._redis, tenant, named.files.values())
        await self._changed(tenant)
        return named

    async def get(self, tenant: str, name: str) -> NamedModel:
        token: object = object()  # Without Redis it equals no other, so the store is read.
        if self._tokens.is_worth_trying:
            async with self._tokens.briefly():
                token = await self._redis.get(redis_key(tenant, "names"))
        known, now = self._known.get((tenant, name)), time.monotonic()
        if known and known[0] == token and now - known[1] < _TRUST_SECONDS:
            return known[2]
        if (named := await bindings.read(self._blobs, tenant, name)) is None:
            self._known.pop((tenant, name), None)
            raise await self._unknown(tenant, name)
        self._known[tenant, name] = token, now, named
        return named

    async def all(self, tenant: str) -> list[NamedModel]:
        return await bindings.read_all(self._blobs, tenant)

    async def delete(self, tenant: str, name: str) -> None:
        if not is_name(name) or not await self._blobs.find(bindings.path(tenant, name)):
            raise await self._unknown(tenant, name)
        await self._let_go(tenant, name)
        await self._blobs.delete(bindings.path(tenant, name))
        await self._changed(tenant)

    async def _let_go(self, tenant: str, name: str) -> None:
        """The name may be all that still ties its files to their model, which a purge needs."""
        if (old := await bindings.read(self._blobs, tenant, name)) and old.model:
            key = hashed(old.model)
            await notes.note(self._blobs, tenant, key, old.model, old.files.values())

    async def _changed(self, tenant: str) -> None:
        await self._redis.set(redis_key(tenant, "names"), secrets.token_hex(8))

    async def _unknown(self, tenant: str, name: str) -> GraphkilnError:
        names = await bindings.names(self._blobs, tenant)
        listed = f"the names are {', '.join(names[:20])}" if names else "no name is bound yet"
        hint = suggest(name[:200], names, f"{listed}; PUT /v1/models/NAME binds one")
        return GraphkilnError(Code.NOT_FOUND, f"no model is named {name[:200]!r}: {hint}")
