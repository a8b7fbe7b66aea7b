"""The operations on compilations. They keep no state that another API process would need."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator

from graphkiln.errors import Code, GraphkilnError, invalid_request, one_line
from graphkiln.protocol.wire import (
    Blob,
    Compilation,
    CompilationPage,
    CompileRequest,
    State,
    Target,
)
from graphkiln_service.auth.gate import Gate
from graphkiln_service.core.admission import Admission
from graphkiln_service.core.catalogue import Catalogue
from graphkiln_service.core.changes import Changes
from graphkiln_service.core.forwarding import Forwarder
from graphkiln_service.core.handover import Handover
from graphkiln_service.core.hosted import Hosted
from graphkiln_service.core.journal import Journal
from graphkiln_service.core.metrics import Metrics
from graphkiln_service.core.naming import Names
from graphkiln_service.core.readiness import Readiness, promptly
from graphkiln_service.core.recovery import Recovery
from graphkiln_service.core.storage import Storage
from graphkiln_service.settings import ServiceSettings
from graphkiln_workers.backend import Backend, as_error
from graphkiln_workers.jobs.records import (
    Record,
    compilation_key,
    job_key,
)
from graphkiln_workers.process.tasks import in_background, persistently

MAX_WAIT_SECONDS = 3600
DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 500
_REREAD_SECONDS = 2.0
# Half of the time that Prometheus waits by default.
_SCRAPE_SECONDS = 5.0

log = logging.getLogger(__name__)


class Core:
    def __init__(
        self, backend: Backend, changes: Changes, settings: ServiceSettings, gate: Gate
    ) -> None:
        self._blobs = backend.blobs
        self._jobs = backend.jobs
        self._changes = changes
        self._catalogue = Catalogue(backend.registry)
        self._metrics = Metrics()
        self._readiness = Readiness(backend)
        self.gate = gate
        self._handover = Handover(backend, self._catalogue, settings.worker_grace)
        self.recovery = Recovery(backend, Journal(backend, settings.record_ttl), self._handover)
        self.storage = Storage(backend, settings, self._metrics, self.recovery)
        self._admission = Admission(backend, self._catalogue, self.storage, self.recovery)
        self.names = Names(backend)
        self.forwarder = Forwarder(backend.blobs, self._catalogue)
        self.hosted = Hosted(
            self.names, self._succeeded, self.forwarder, self._metrics, settings.max_inference
        )
        self._closing = False

    async def submit(
        self,
        tenant: str,
        request: CompileRequest,
        wait: float = 0,
        idempotency_key: str | None = None,
    ) -> Compilation:
        """Answer from the cache, join an identical compile in flight, or queue a new one."""
        _check_wait(wait)
        record = await self._admission.admit(tenant, request, idempotency_key)
        self._metrics.requests.labels(record.compilation.cache).inc()
        fields = {"tenant": tenant, "compilation": record.compilation.id, "job": record.job}
        log.info("request taken: %s", record.compilation.cache, extra={"fields": fields})
        return await self._wait(tenant, record, wait)

    async def get(self, tenant: str, id: str, wait: float = 0) -> Compilation:
        _check_wait(wait)
        record = await self._tend(tenant, await self._read(tenant, id, is_first=True))
        return await self._wait(tenant, record, wait)

    async def watch(self, tenant: str, id: str) -> AsyncGenerator[Compilation]:
        """Yield a compilation now, at each change, and unchanged now and then as a sign of life."""
        if not (record := await self._read(tenant, id, is_first=True)).job:
            yield record.compilation
            return
        async with contextlib.aclosing(self._follow(tenant, record, math.inf)) as readings:
            async for compilation in readings:
                yield compilation
        if not compilation.state.finished:
            raise GraphkilnError(Code.UNAVAILABLE, "the service is shutting down")

    async def page(self, tenant: str, size: int, token: str | None) -> CompilationPage:
        if not 1 <= size <= MAX_PAGE_SIZE:
            raise invalid_request(f"page_size must be from 1 to {MAX_PAGE_SIZE}, not {size}")
        await self.recovery.wait_for_list()
        newest = await self._jobs.newest(tenant, size + 1, token or None)
        records = [await self._jobs.read(tenant, id) for id in newest[:size]]
        records = await asyncio.gather(*(self.recovery.confirmed(tenant, r) for r in records if r))
        return CompilationPage(
            compilations=[record.compilation for record in records if record],
            next_page_token=newest[size - 1] if len(newest) > size else None,
        )

    async def cancel(self, tenant: str, id: str) -> Compilation:
        if not (record := await self._read(tenant, id, is_first=True)).job:
            return record.compilation
        await self._jobs.leave(tenant, id, delete=False)
        compilation = (await self._read(tenant, id)).compilation
        if not compilation.state.finished:
            raise GraphkilnError(Code.UNAVAILABLE, "Redis has lost the job: try again shortly")
        return compilation

    async def delete(self, tenant: str, id: str) -> None:
        await self._read(tenant, id)
        # In this order, recovery cannot bring it back.
        await self.recovery.journal.delete(tenant, id)
        await self._jobs.leave(tenant, id, delete=True)

    async def result_files(self, tenant: str, id: str) -> dict[str, Blob]:
        """The files of a compilation that succeeded, each checked to be still stored."""
        return await self._stored_files(tenant, await self.get(tenant, id))

    async def _succeeded(self, tenant: str, id: str) -> Compilation:
        await self._stored_files(tenant, compilation := await self.get(tenant, id))
        await self.storage.touch(tenant, compilation.files.values())
        return compilation

    async def _stored_files(self, tenant: str, compilation: Compilation) -> dict[str, Blob]:
        id = compilation.id
        if compilation.state is not State.SUCCEEDED:
            cause = f": {compilation.error.message}" if compilation.error else ""
            message = f"compilation {id} has no result, as its state is {compilation.state}{cause}"
            raise GraphkilnError(Code.NO_RESULT, message)
        files = {}
        for path, digest in compilation.files.items():
            if (size := await self._blobs.size(tenant, digest)) is None:
                message = f"{path!r} of compilation {id} is no longer stored: submit it again"
                raise GraphkilnError(Code.NOT_FOUND, message)
            files[path] = Blob(digest=digest, size=size)
        return files

    async def targets(self) -> list[Target]:
        return await self._catalogue.targets()

    async def check_ready(self) -> None:
        """Raise `unavailable` unless a compile could run now."""
        if self._closing:
            raise GraphkilnError(Code.UNAVAILABLE, "the service is shutting down")
        await self._readiness.check()

    async def metrics(self) -> bytes:
        async with promptly("Redis", _SCRAPE_SECONDS):
            shared = await self._jobs.counts(), await self._jobs.unfinished(), await self.targets()
        return self._metrics.render(*shared)

    def refuse(self, error: Exception) -> GraphkilnError:
        """Count and log an exception that ends a request, and return what to tell the caller."""
        refusal = as_error(error)
        self._metrics.errors.labels(refusal.code).inc()
        if refusal.code == Code.INTERNAL:
            log.error("a request failed", exc_info=error)
        elif refusal is not error:
            log.warning("a request failed: %s", one_line(error))
        elif refusal.code in (Code.UNAUTHENTICATED, Code.FORBIDDEN):
            log.info("a request was refused: %s", refusal.code)
        return refusal

    def stop_waiting(self) -> None:
        """Answer every waiting request now, so that a shutdown need not cut them off."""
        self._closing = True
        self._changes.wake_all()

    async def _read(self, tenant: str, id: str, *, is_first: bool = False) -> Record:
        if record := await self.recovery.read(tenant, id, is_first=is_first):
            return record
        message = f"no compilation {id[:100]!r}: it never existed, was deleted or has expired"
        raise GraphkilnError(Code.NOT_FOUND, message)

    async def _tend(self, tenant: str, record: Record) -> Record:
        """See to it that a compilation's caller is not waiting for nothing."""
        if record.job and await self._handover.see_to(tenant, record, may_fail=True):
            return await self._read(tenant, record.compilation.id)
        return record

    async def _wait(self, tenant: str, record: Record, seconds: float) -> Compilation:
        latest = record.compilation
        if seconds and not latest.state.finished:
            async for compilation in self._follow(tenant, record, time.monotonic() + seconds):
                latest = compilation
        return latest

    async def _follow(
        self, tenant: str, record: Record, deadline: float
    ) -> AsyncGenerator[Compilation]:
        id = record.compilation.id
        keys = (compilation_key(tenant, id), job_key(tenant, record.job))
        with self._changes.notice(*keys) as changed:
            is_quiet = False
            while True:
                changed.clear()
                record = await self._read(tenant, id)
                compilation = (await self._tend(tenant, record) if is_quiet else record).compilation
                yield compilation
                left = deadline - time.monotonic()
                if compilation.state.finished or left <= 0 or self._closing:
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), min(left, _REREAD_SECONDS))
                is_quiet = not changed.is_set()


@contextlib.asynccontextmanager
async def open_core(backend: Backend, settings: ServiceSettings, gate: Gate) -> AsyncIterator[Core]:
    changes = Changes(backend.redis)
    core = Core(backend, changes, settings, gate)
    duties = (
        changes.listen,
        core.recovery.keep_jobs,
        core.recovery.keep_endings,
        core.storage.keep_within_limits,
    )
    async with (
        contextlib.aclosing(core.recovery),
        in_background(map(persistently, duties)),
        contextlib.aclosing(core.forwarder),
    ):
        yield core


def _check_wait(seconds: float) -> None:
    if not 0 <= seconds <= MAX_WAIT_SECONDS:
        raise invalid_request(f"wait must be from 0 to {MAX_WAIT_SECONDS} seconds, not {seconds:g}")
