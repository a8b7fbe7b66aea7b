"""Putting back what Redis has lost, so that every accepted job ends whether or not anyone asks."""

import asyncio
import contextlib
import logging
import math
import time

from obstore.exceptions import BaseError as StoreError
from redis.exceptions import RedisError

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.protocol.wire import Compilation
from graphkiln_service.core.journal import ACCEPTED, ENDED, Accepted, Journal
from graphkiln_workers.backend import OUTAGES, Backend
from graphkiln_workers.jobs.records import Record
from graphkiln_workers.jobs.registry import HEARTBEAT_SECONDS
from graphkiln_workers.store.names import EVERYONE, redis_key

# It is missing only if Redis has lost everything since the journal was last read whole.
_RESTORED = redis_key(EVERYONE, "restored")
_AFRESH = redis_key(EVERYONE, "afresh")
_SETTLING = redis_key(EVERYONE, "settling")
_PATIENCE = redis_key(EVERYONE, "patience")
_LOOK_SECONDS = 1.0
_SETTLE_SECONDS = 60
_EXPIRY_SECONDS = 3600
_CLOSING_SECONDS = 2

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, backend: Backend, journal: Journal, worker_grace: int) -> None:
        self._backend, self._redis, self._jobs = backend, backend.redis, backend.jobs
        self._journal, self._grace = journal, worker_grace
        self._restoring = asyncio.Lock()
        # A Redis that was away may have come back without its last writes.
        self._is_in_doubt = True
        self._expired_at = -math.inf

    async def read(self, tenant: str, id: str) -> Record | None:
        """A compilation, even if Redis has lost it; or is away, if it has ended."""
        try:
            return await self._jobs.read(tenant, id) or await self._restore(tenant, id)
        except RedisError:
            if isinstance(found := await self._journal.recall(tenant, id), Compilation):
                return Record(found)
            raise

    async def is_recent(self) -> bool:
        """Whether workers may still have to announce themselves to a Redis that lost jobs."""
        return bool(await self._redis.exists(_PATIENCE))

    async def is_starting_afresh(self) -> bool:
        """Whether Redis was empty so lately that even a running worker may be unknown to it."""
        return not await self._redis.exists(_RESTORED) or bool(await self._redis.exists(_AFRESH))

    async def catch_up(self) -> None:
        """If Redis has lost everything, put it back."""
        async with self._restoring:
            if await self._redis.get(_RESTORED) != b"whole":
                await self._restore_all()

    async def keep_up(self) -> None:
        """Until cancelled."""
        has_warned = False
        while True:
            try:
                await self.catch_up()
                is_turn = await self._redis.set(_SETTLING, "1", nx=True, ex=_SETTLE_SECONDS)
                if is_turn or self._is_in_doubt:
                    await self._settle_all()
                await self._backend.turns.mend()
                self._is_in_doubt = has_warned = False
            except (GraphkilnError, *OUTAGES) as error:
                if not has_warned:
                    log.warning("accepted jobs cannot be looked after now: %s", one_line(error))
                self._is_in_doubt = has_warned = True
            await asyncio.sleep(_LOOK_SECONDS)

    async def aclose(self) -> None:
        """Write down what has ended, as the embedded store goes with this process."""
        with contextlib.suppress(GraphkilnError, *OUTAGES):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self._settle_all()

    async def _restore_all(self) -> None:
        await self._redis.set(_AFRESH, "1", ex=HEARTBEAT_SECONDS + 1)
        await self._redis.set(_RESTORED, "begun")
        await self._settle_all()
        for tenant in await self._backend.blobs.tenants():
            for id in await self._journal.listed(tenant, ENDED):
                await self._restore(tenant, id)
        # Not if it was lost again meanwhile.
        await self._redis.set(_RESTORED, "whole", xx=True)

    async def _settle_all(self) -> None:
        """Take up the accepted that Redis lacks, and write down how the others have ended."""
        is_expiry_due = time.monotonic() - self._expired_at > _EXPIRY_SECONDS
        for tenant in await self._backend.blobs.tenants():
            for id in await self._journal.listed(tenant, ACCEPTED):
                record = await self._jobs.read(tenant, id) or await self._restore(tenant, id)
                if record is None:
                    await self._journal.drop(tenant, ACCEPTED, id)
                elif record.job:
                    await self._jobs.keep_waiting(tenant, record.job)
                else:
                    # A full disk must not hold up the others.
                    with contextlib.suppress(OSError, StoreError):
                        await self._journal.end(tenant, record.compilation)
            if is_expiry_due:
                await self._journal.listed(tenant, ENDED)
        if is_expiry_due:
            self._expired_at = time.monotonic()

    async def _restore(self, tenant: str, id: str) -> Record | None:
        found = await self._journal.recall(tenant, id)
        if isinstance(found, Accepted):
            await self._redis.set(_PATIENCE, "1", ex=self._grace)
            await self._jobs.readmit(tenant, id, found.cache, found.spec, found.once)
            await self._backend.turns.advance(tenant, found.spec.queue)
        elif found:
            await self._jobs.restore(tenant, found)
        else:
            return None
        if record := await self._jobs.read(tenant, id):
            return record
        raise GraphkilnError(Code.UNAVAILABLE, "Redis keeps losing its data: try again shortly")
