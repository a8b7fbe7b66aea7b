"""A worker: announces its targets, takes jobs from their queues, and runs one at a time."""

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence

from redis.exceptions import RedisError

from graphkiln.driver.resources import Limits
from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import State
from graphkiln.scratch import scratch_folder
from graphkiln_workers.backend import OUTAGES, Backend, as_error
from graphkiln_workers.compile.attempt import Job, Resources, attempt
from graphkiln_workers.compile.isolation import (
    ForkserverLostError,
    start_compiler,
)
from graphkiln_workers.compile.messages import ModelLimits
from graphkiln_workers.hosting.pool import Pool
from graphkiln_workers.hosting.server import hosting
from graphkiln_workers.jobs import offers as kept_offers
from graphkiln_workers.jobs import queue
from graphkiln_workers.jobs.heartbeat import Heartbeat
from graphkiln_workers.jobs.records import Outcome
from graphkiln_workers.jobs.registry import Announcement, Offer
from graphkiln_workers.process import confinement, logs
from graphkiln_workers.process.children import cache_home
from graphkiln_workers.process.signals import is_draining
from graphkiln_workers.process.tasks import in_background, persistently
from graphkiln_workers.settings import Settings

# A job that keeps taking its worker down with it must not go round for ever.
MAX_ATTEMPTS = 3
_CANCEL_CHECK_SECONDS = 0.2
_TURN_SECONDS = 1
# If Redis loses a job, an API process puts it back within this time.
_RESTORE_SECONDS = 90

log = logging.getLogger(__name__)


async def work(
    backend: Backend, settings: Settings, name: str, targets: Sequence[str] = ()
) -> None:
    """Work until cancelled. A running compile may then drain, or goes back to its queue."""
    confinement.warn_of_gaps(settings.data_dir)
    limits = Limits.of(settings.compile_timeout, settings.compile_memory)
    model_limits = ModelLimits(
        nodes=settings.max_nodes,
        nesting=settings.max_nesting,
        tensor_bytes=settings.max_tensor_size,
    )
    async with contextlib.AsyncExitStack() as parts:
        folder = parts.enter_context(scratch_folder(settings.folder("scratch")))
        pool = Pool(backend.blobs, settings, folder)
        endpoint = await parts.enter_async_context(hosting(pool, settings))
        endpoint.user = os.geteuid()
        while True:
            async with start_compiler(cache_home(settings)) as compiler:
                try:
                    offers = await compiler.offers(targets)
                except ForkserverLostError:
                    message = "the worker cannot load the compiler: the cause is printed above"
                    raise GraphkilnError(Code.INTERNAL, message) from None
                pool.fingerprints = [offer.built_for for offer in offers]
                announcement = Announcement(
                    worker=name, started=time.time(), offers=offers, endpoint=endpoint
                )
                # Without this record a hit only needs a running worker.
                with contextlib.suppress(*OUTAGES):
                    await kept_offers.remember(backend.blobs, announcement)
                resources = Resources(
                    backend=backend,
                    compiler=compiler,
                    limits=limits,
                    model_limits=model_limits,
                    scratch=folder,
                )
                await _WorkerLoop(resources, announcement).run(settings.drain_seconds)
            log.warning("the forkserver of worker %s exited; starting another", name)


class _WorkerLoop:
    """The work done with one forkserver. The next may load other code, so it announces anew."""

    def __init__(self, resources: Resources, announcement: Announcement) -> None:
        self._resources, self._backend = resources, resources.backend
        self._offers = announcement.offers
        self._heart = Heartbeat(self._backend.registry, announcement)
        self._turn = asyncio.Lock()
        self._ending = False
        self._phase = ""
        self._drain_until = 0.0

    async def run(self, drain_seconds: float) -> None:
        url, name = self._backend.url, self._heart.worker
        log.info("worker %s offers %s", name, ", ".join(offer.target for offer in self._offers))
        jobs = [
            queue.consume(url, offer.queue, name, functools.partial(self._handle, offer))
            for offer in self._offers
        ]
        try:
            # The heart stops last, so that nobody takes over a job that is draining.
            async with (
                in_background([persistently(self._heart.keep_beating)]) as beating,
                in_background([*jobs, self._resources.compiler.lost()]) as duties,
            ):
                try:
                    done, _ = await asyncio.wait(
                        beating + duties, return_when=asyncio.FIRST_COMPLETED
                    )
                    done.pop().result()
                finally:
                    self._ending = True
                    self._drain_until = time.monotonic() + drain_seconds * is_draining()
                    if is_draining() and self._turn.locked():
                        log.info("draining: the running compile has %g s", drain_seconds)
        finally:
            with contextlib.suppress(RedisError):
                await self._backend.registry.withdraw(name)

    async def _handle(self, offer: Offer, tenant: str, job: str) -> bool:
        if not await self._take_turn(offer.queue):
            return False
        try:
            async with self._heart.running(job):
                is_done = await self._run_job(offer, tenant, job)
                await self._backend.turns.advance(tenant, offer.queue, after_job=True)
                return is_done
        finally:
            self._turn.release()

    async def _take_turn(self, source: str) -> bool:
        """Wait until the compiler is free, unless an idle worker reads the queue `source` too.

        Each queue hands over a job even while one from another runs. Holding it would keep it
        from a worker that is idle.
        """
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TURN_SECONDS):
                    return await self._turn.acquire()
            idle = [m for m in await self._backend.registry.members() if not m.job]
            if any(m.reads(source) and m.announcement.worker != self._heart.worker for m in idle):
                return False

    async def _run_job(self, offer: Offer, tenant: str, job: str) -> bool:
        jobs = self._backend.jobs
        if self._ending:
            return False
        started = await jobs.start(tenant, job, self._heart.worker, is_sure=self._heart.is_settled)
        if not started:
            return not await jobs.is_wanted(tenant, job)
        spec, deaths = started
        logs.request_id.set(spec.request_id)
        if deaths >= MAX_ATTEMPTS:
            message = f"each of {MAX_ATTEMPTS} workers died while compiling this model"
            outcome: Outcome | None = Outcome.of(GraphkilnError(Code.COMPILE_FAILED, message))
        else:
            taken = Job(tenant=tenant, id=job, spec=spec, offer=offer)
            try:
                outcome = await self._attempt_while_wanted(taken)
            except ForkserverLostError:
                await jobs.give_back(tenant, job, as_death=True)
                return False
        if outcome is None:
            await jobs.give_back(tenant, job)
            return not await jobs.is_wanted(tenant, job)
        await jobs.count({f"failure:{outcome.error.code}": 1} if outcome.error else {})
        await jobs.finish(tenant, job, outcome)
        cause = f": {outcome.error.message!r}" if outcome.error else ""
        log.info("job %s %s%s", job, outcome.state, cause, extra={"fields": {"tenant": tenant}})
        return True

    async def _attempt_while_wanted(self, job: Job) -> Outcome | None:
        """Return None if the attempt was cut short: nobody waits for it, or the loop is ending."""
        running, seen = asyncio.create_task(self._attempt(job)), time.monotonic()
        try:
            while not self._ending or time.monotonic() < self._drain_until:
                await asyncio.wait([running], timeout=_CANCEL_CHECK_SECONDS)
                if running.done():
                    break
                try:
                    state = await self._backend.jobs.state(job.tenant, job.id)
                    if state is State.QUEUED:  # It has been restored.
                        await self._show_phase(job)
                except RedisError:  # An outage is no reason to throw a long compile away.
                    state = State.RUNNING
                seen = time.monotonic() if state else seen
                if (state and state.finished) or time.monotonic() - seen > _RESTORE_SECONDS:
                    break
        finally:
            running.cancel()
            await asyncio.wait([running])
        return None if running.cancelled() else running.result()

    async def _show_phase(self, job: Job) -> None:
        await self._backend.jobs.set_phase(job.tenant, job.id, self._heart.worker, self._phase)

    async def _attempt(self, job: Job) -> Outcome:
        starts: list[tuple[str, float]] = []

        async def on_phase(phase: str) -> None:
            starts.append((phase, time.monotonic()))
            self._phase = phase
            with contextlib.suppress(RedisError):
                await self._show_phase(job)

        try:
            result = await self._backend.outlasting(lambda: attempt(job, self._resources, on_phase))
            with contextlib.suppress(RedisError):
                await self._backend.jobs.count(_phase_totals(starts))
            return Outcome.of(result)
        except ForkserverLostError:
            raise
        except Exception as error:  # Whatever ends a job is its outcome, and not the worker's end.
            if not isinstance(error, GraphkilnError):
                log.exception("job %s failed in the worker", job.id)
            return Outcome.of(as_error(error))


def _phase_totals(starts: Sequence[tuple[str, float]]) -> Counter[str]:
    """Each phase lasts until the next begins, and the last until now."""
    totals = Counter[str]()
    for (phase, began), (_, ended) in itertools.pairwise([*starts, ("", time.monotonic())]):
        totals.update({f"stage:{phase}:runs": 1, f"stage:{phase}:us": round((ended - began) * 1e6)})
    return totals
