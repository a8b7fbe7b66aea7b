"""Putting back what Redis has lost, so that every accepted job ends whether or not anyone asks."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.protocol.wire import Cache, Compilation, State
from graphkiln_service.core.handover import Handover
from graphkiln_service.core.journal import ACCEPTED, ENDED, Accepted, Ended, Journal
from graphkiln_service.core.readiness import hedged
from graphkiln_workers.backend import OUTAGES, Backend
from graphkiln_workers.jobs.records import Record
from graphkiln_workers.jobs.registry import HEARTBEAT_SECONDS
from graphkiln_workers.process.tasks import AT_ONCE, in_batches
from graphkiln_workers.store.names import EVERYONE, redis_key
from graphkiln_workers.store.redis_client import run_of

# How much of the journal Redis has been given since it last lost everything.
_RESTORED, _BEGUN, _JOBS, _WHOLE = redis_key(EVERYONE, "restored"), b"begun", b"jobs", b"whole"
_AFRESH = redis_key(EVERYONE, "afresh")
_SETTLING = redis_key(EVERYONE, "settling")
_LOOK_SECONDS = 1.0
_SETTLE_SECONDS = 60
_EXPIRY_SECONDS = 3600
_BRIEF_SECONDS = 2
# A Redis that comes back with older data is told of so many of each tenant's latest endings.
_REPLAYED = 500

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, backend: Backend, journal: Journal, handover: Handover) -> None:
        self._backend, self._redis, self._jobs = backend, backend.redis, backend.jobs
        self.journal, self._handover = journal, handover
        self._restoring = asyncio.Lock()
        # A page of the list has hundreds of rows, and each call to a bucket takes a connection.
        self._connections = asyncio.Semaphore(AT_ONCE)
        self._is_in_doubt = True
        self._needs_replay = False
        self._run = ""
        self._expired_at = -math.inf

    async def read(self, tenant: str, id: str, *, is_first: bool = False) -> Record | None:
        """A compilation, even if Redis has lost it; or is away, if it has ended.

        A request's first reading is `confirmed`. Its later ones, while it waits, need not be.
        """

        async def without_redis() -> Record | None:
            found = await self.journal.recall(tenant, id)
            return await self._written(tenant, found) if isinstance(found, Record) else None

        record = await hedged(self._read(tenant, id), without_redis)
        return record and await (self.confirmed if is_first else self.settled)(tenant, record)

    async def confirmed(self, tenant: str, record: Record) -> Record | None:
        """Like `settled`, but it also finds an ending that Redis has lost. None if deleted."""
        id, ending = record.compilation.id, None
        async with _briefly(), self._connections:
            ending = await self.journal.ending(tenant, id)
            if ending and ending.compilation != record.compilation:
                await self._apply(tenant, id, ending)
        return ending.as_record() if ending else await self.settled(tenant, record)

    async def settled(self, tenant: str, record: Record) -> Record:
        """Write an ending down before a caller sees it, so that it is never seen to change."""
        written = await self._written(tenant, record)
        if written.is_written and not record.is_written:
            async with _briefly():
                await self._jobs.restore(tenant, written.compilation, is_written=True)
        return written

    async def _written(self, tenant: str, record: Record) -> Record:
        if not (record.job or record.is_written or record.compilation.cache == Cache.HIT):
            async with _briefly(), self._connections:
                first = await self.journal.end(tenant, record.compilation)
                return replace(record, compilation=first, is_written=True)
            # It is told all the same, or a full disk would hide why a compile has failed.
            self._is_in_doubt = True
        return record

    async def is_starting_afresh(self) -> bool:
        """Whether Redis was empty so lately that even a running worker may be unknown to it."""
        return not await self._redis.exists(_RESTORED) or bool(await self._redis.exists(_AFRESH))

    async def catch_up(self) -> None:
        """If Redis has lost everything, put the unfinished jobs back."""
        if await self._redis.get(_RESTORED) in (_JOBS, _WHOLE):
            return
        async with self._restoring:
            if await self._redis.get(_RESTORED) not in (_JOBS, _WHOLE):
                await self._redis.set(_AFRESH, "1", ex=HEARTBEAT_SECONDS + 1)
                await self._redis.set(_RESTORED, _BEGUN)
                await self._settle_all()
                # Not if it was lost again meanwhile.
                await self._redis.set(_RESTORED, _JOBS, xx=True)

    async def wait_for_list(self) -> None:
        """Give the compilations that have ended a moment to come back too."""
        await self.catch_up()
        deadline = time.monotonic() + _LOOK_SECONDS + _BRIEF_SECONDS
        while await self._redis.get(_RESTORED) != _WHOLE and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def keep_jobs(self) -> None:
        """Until cancelled."""
        has_warned = False
        while True:
            try:
                await self._look_after_jobs()
                has_warned = False
            except (GraphkilnError, *OUTAGES) as error:
                if not has_warned:
                    log.warning("accepted jobs cannot be looked after now: %s", one_line(error))
                self._is_in_doubt = has_warned = True
            await asyncio.sleep(_LOOK_SECONDS)

    async def _look_after_jobs(self) -> None:
        is_turn = await self._redis.set(_SETTLING, "1", nx=True, ex=_SETTLE_SECONDS)
        self._handover.redis_works()
        # One that has restarted, or was a replica, may lack its last writes.
        if (run := await run_of(self._redis)) != self._run:
            self._run, self._is_in_doubt, self._needs_replay = run, True, True
        await self.catch_up()
        if is_turn or self._is_in_doubt:
            self._is_in_doubt = False
            await self._settle_all()
        await self._backend.turns.mend()

    async def keep_endings(self) -> None:
        """Until cancelled. There can be a day's worth of them, so no job waits for this."""
        while True:
            with contextlib.suppress(GraphkilnError, *OUTAGES):  # `keep_jobs` tells of it.
                if await self._redis.get(_RESTORED) == _JOBS:
                    await self._replay_all(None)
                    if await self._redis.get(_RESTORED) == _JOBS:
                        await self._redis.set(_RESTORED, _WHOLE, xx=True)
                elif self._needs_replay:
                    run = self._run
                    await self._replay_all(_REPLAYED)
                    self._needs_replay = run != self._run
                elif time.monotonic() - self._expired_at > _EXPIRY_SECONDS:
                    await self._replay_all(0)
            await asyncio.sleep(_LOOK_SECONDS)

    async def aclose(self) -> None:
        """Write down what has ended, as the embedded store goes with this process."""
        async with _briefly():
            await self._settle_all()

    async def _settle_all(self) -> None:
        for tenant in await self._backend.blobs.tenants():
            # In order, so that a job keeps the request that made it.
            for id in sorted(await self.journal.listed(tenant, ACCEPTED)):
                await _apart(self._settle, tenant, id)

    async def _settle(self, tenant: str, id: str) -> None:
        """Take up a request that Redis lacks, or write down how it has ended."""
        if (record := await self._read(tenant, id)) is None or record.is_written:
            await self.journal.drop(tenant, ACCEPTED, id)
        elif record.job:
            await self._jobs.keep_waiting(tenant, record.job)
            await self._handover.see_to(tenant, record, may_fail=False)
        else:
            await self.settled(tenant, record)

    async def _replay_all(self, most: int | None) -> None:
        for tenant in await self._backend.blobs.tenants():
            latest = (await self.journal.listed(tenant, ENDED))[:most]
            await in_batches(_apart(self._replay, tenant, id) for id in latest)
        self._expired_at = time.monotonic()

    async def _replay(self, tenant: str, id: str) -> None:
        await self._apply(tenant, id, await self.journal.ending(tenant, id))

    async def _apply(self, tenant: str, id: str, ending: Ended | None) -> None:
        match ending:
            case Ended(compilation=None):
                await self._jobs.leave(tenant, id, delete=True)
            case Ended(compilation=Compilation() as ended):
                if ended.state is State.CANCELLED:
                    await self._jobs.leave(tenant, id, delete=False)
                await self._jobs.restore(tenant, ended, is_written=True)

    async def _read(self, tenant: str, id: str) -> Record | None:
        if record := await self._jobs.read(tenant, id):
            return record
        found = await self.journal.recall(tenant, id)
        if isinstance(found, Accepted):
            await self._handover.be_patient()
            await self._jobs.readmit(tenant, id, found.cache, found.job, found.spec, found.once)
            await self._backend.turns.advance(tenant, found.spec.queue)
        elif found:
            await self._jobs.restore(tenant, found.compilation, is_written=found.is_written)
        else:
            return None
        if record := await self._jobs.read(tenant, id):
            return record
        if await self._jobs.is_deleted(tenant, id):
            return None
        raise GraphkilnError(Code.UNAVAILABLE, "Redis keeps losing its data: try again shortly")


@contextlib.asynccontextmanager
async def _briefly() -> AsyncIterator[None]:
    """Leave the block if Redis or the store is away or slow."""
    with contextlib.suppress(GraphkilnError, *OUTAGES):
        async with asyncio.timeout(_BRIEF_SECONDS):
            yield


async def _apart(step: Callable[[str, str], Awaitable[None]], tenant: str, id: str) -> None:
    """One damaged record must not hold up the others."""
    try:
        await step(tenant, id)
    except (GraphkilnError, *OUTAGES):
        raise
    except Exception:
        log.exception("compilation %s of %s cannot be looked after", id, tenant)
