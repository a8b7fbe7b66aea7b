"""Giving a job whose workers have gone, as in an upgrade, to others that have its target."""

import math
import time

from graphkiln.errors import Code, GraphkilnError
from graphkiln.options import Options
from graphkiln_service.core.catalogue import Catalogue
from graphkiln_service.core.requests import spec_for
from graphkiln_workers.backend import Backend
from graphkiln_workers.jobs.records import Outcome, Record
from graphkiln_workers.jobs.registry import HEARTBEAT_SECONDS
from graphkiln_workers.store.names import EVERYONE, redis_key

_PATIENCE = redis_key(EVERYONE, "patience")
# Shorter than an announcement lasts, so none expires in an outage that goes unnoticed.
_GAP_SECONDS = 3 * HEARTBEAT_SECONDS


class Handover:
    """After an outage of Redis, workers get the full grace period to announce themselves again."""

    def __init__(self, backend: Backend, catalogue: Catalogue, grace: int) -> None:
        self._backend, self._jobs = backend, backend.jobs
        self._catalogue, self._grace = catalogue, grace
        self._worked_at = self._working_since = -math.inf

    def redis_works(self) -> None:
        """Call it every second or so, when Redis has taken a write."""
        if (now := time.monotonic()) - self._worked_at > _GAP_SECONDS:
            self._working_since = now
        self._worked_at = now

    async def be_patient(self) -> None:
        """Tell all API processes that Redis has lost data."""
        await self._backend.redis.set(_PATIENCE, "1", ex=self._grace)

    async def see_to(self, tenant: str, record: Record, *, may_fail: bool) -> bool:
        """Say whether the job's workers have gone. If `may_fail`, it fails for want of others."""
        if await self._catalogue.is_served(record.queue) or await self._is_patient():
            return False
        if (old := await self._jobs.spec(tenant, record.job)) is None:
            return False
        try:
            options = Options.parse(old.request.options)
            offer = await self._catalogue.resolve(options.target)
        except GraphkilnError:
            if may_fail:
                message = "no worker with this job's target is running: submit it again"
                stranded = Outcome.of(GraphkilnError(Code.UNAVAILABLE, message))
                await self._jobs.finish(tenant, record.job, stranded)
        else:
            new = spec_for(tenant, old.request, options, offer)
            new.request_id = old.request_id
            await self._jobs.move(tenant, record.job, record.queue, new)
            await self._backend.turns.advance(tenant, new.queue)
        return True

    async def _is_patient(self) -> bool:
        if await self._backend.redis.exists(_PATIENCE):
            return True
        now = time.monotonic()
        least = max(self._grace, 2 * HEARTBEAT_SECONDS)
        return now - self._worked_at > _GAP_SECONDS or now - self._working_since < least
