"""Taking a compile request: as a hit, as one more that waits for a job, or with a new job."""

import asyncio
import contextlib
import time

from redis.exceptions import RedisError

from graphkiln.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.protocol.wire import Cache, CompileRequest
from graphkiln_service.core.catalogue import Catalogue, meant
from graphkiln_service.core.journal import Accepted
from graphkiln_service.core.readiness import hedged
from graphkiln_service.core.recovery import Recovery
from graphkiln_service.core.requests import check_data_paths, idempotency, spec_for
from graphkiln_service.core.storage import Storage
from graphkiln_workers.backend import Backend
from graphkiln_workers.jobs import ids, offers
from graphkiln_workers.jobs.records import Idempotency, Outcome, Record, Spec
from graphkiln_workers.jobs.registry import HEARTBEAT_SECONDS
from graphkiln_workers.store import notes
from graphkiln_workers.store.cache import Result


class Admission:
    def __init__(
        self, backend: Backend, catalogue: Catalogue, storage: Storage, recovery: Recovery
    ) -> None:
        self._backend, self._blobs, self._jobs = backend, backend.blobs, backend.jobs
        self._catalogue, self._storage, self._recovery = catalogue, storage, recovery

    async def admit(self, tenant: str, request: CompileRequest, key: str | None) -> Record:
        """`key` is the caller's idempotency key."""
        options = Options.parse(request.options)
        check_data_paths(list(request.files), request.model_path)
        once = idempotency(key, request, options)

        async def without_redis() -> Record | None:
            if (found := await self._stored(tenant, request, options)) is None:
                return None
            id, outcome = ids.new(found[0].key), Outcome.of(found[1])
            return Record(outcome.as_compilation(id, Cache.HIT, request.model, request.label))

        return await hedged(self._record(tenant, request, options, once), without_redis)

    async def _record(
        self, tenant: str, request: CompileRequest, options: Options, once: Idempotency | None
    ) -> Record:
        spec, record = await self._spec(tenant, request, options), None
        if once:
            await self._recovery.catch_up()
        while record is None:
            hit = None if request.no_cache else await self._backend.cache.find(tenant, spec.key)
            if not hit:
                await self._storage.claim(tenant, request.blobs())
                await notes.note(
                    self._blobs,
                    tenant,
                    spec.key,
                    request.model,
                    request.blobs(),
                    graphs=request.other_graphs,
                )
            if record := await self._jobs.admit(tenant, spec, hit, once):
                check = self._recovery.confirmed if record.is_repeat else self._recovery.settled
                record = await check(tenant, record)
        if record.job:
            await self._accept(tenant, record, spec, once)
        return record

    async def _accept(
        self, tenant: str, record: Record, spec: Spec, once: Idempotency | None
    ) -> None:
        id, cache = record.compilation.id, record.compilation.cache
        try:
            # A prune that began before the job was recorded may have taken its files.
            await self._storage.claim(tenant, spec.request.blobs())
            accepted = Accepted(cache=cache, job=record.job, spec=spec, once=once)
            await self._recovery.journal.accept(tenant, id, accepted)
        except Exception:
            if not record.is_repeat:  # Nobody will learn its id, or could cancel it.
                await self._jobs.leave(tenant, id, delete=True)
            raise
        with contextlib.suppress(RedisError):  # Recovery queues it then.
            await self._backend.turns.advance(tenant, record.queue)

    async def _spec(self, tenant: str, request: CompileRequest, options: Options) -> Spec:
        """A result needs no worker. A new job waits for those that Redis has just forgotten."""

        async def for_running_workers() -> Spec:
            return spec_for(tenant, request, options, await self._catalogue.resolve(options.target))

        try:
            return await for_running_workers()
        except GraphkilnError:
            if found := await self._stored(tenant, request, options):
                return found[0]
        deadline = time.monotonic() + 2 * HEARTBEAT_SECONDS
        while time.monotonic() < deadline and await self._recovery.is_starting_afresh():
            with contextlib.suppress(GraphkilnError):
                return await for_running_workers()
            await asyncio.sleep(0.1)
        return await for_running_workers()

    async def _stored(
        self, tenant: str, request: CompileRequest, options: Options
    ) -> tuple[Spec, Result] | None:
        """What earlier workers made for a request, found without Redis."""
        for announcement in [] if request.no_cache else await offers.recall(self._blobs):
            if offer := meant(options.target, announcement):
                spec = spec_for(tenant, request, options, offer)
                if result := await self._backend.cache.stored(tenant, spec.key):
                    return spec, result
        return None
