"""A worker's sessions, kept warm within its limit of memory."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

import psutil

from graphkiln.errors import Code, GraphkilnError
from graphkiln_workers.backend import OUTAGES, as_error
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.session import Session
from graphkiln_workers.settings import Settings
from graphkiln_workers.store import provenance
from graphkiln_workers.store.blobs import BlobStore

_WATCH_SECONDS = 0.1
_AUDIT_SECONDS = 5.0
_MAX_CALLERS = 256
_MAX_WAITING_BYTES = 1 << 30

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, blobs: BlobStore, settings: Settings, scratch: Path) -> None:
        self.fingerprints: list[dict[str, str]] = []
        """Of the targets that the worker offers."""
        self._blobs, self._scratch, self._settings = blobs, scratch, settings
        self._memory = settings.session_memory or psutil.virtual_memory().total // 4
        self._sessions: dict[tuple[str, str], Session] = {}
        self._waiting_bytes = 0
        self._running: set[asyncio.Task[bytes]] = set()

    async def call(self, tenant: str, manifest: str, request: bytes) -> bytes:
        """A caller who hangs up gives up its place in line, but a run that has begun goes on."""
        session = self._sessions.setdefault((tenant, manifest), Session(tenant, manifest))
        if session.callers >= _MAX_CALLERS:
            raise GraphkilnError(Code.QUEUE_FULL, f"{_MAX_CALLERS} requests wait for this model")
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            raise GraphkilnError(Code.QUEUE_FULL, "1 GiB of requests waits at the worker")
        if request[:1] == protocol.DESCRIBE and session.is_running and session.description:
            return session.description
        session.callers += 1
        self._waiting_bytes += len(request)
        try:
            await session.turn.acquire()
            task = asyncio.create_task(self._take_turn(session, request))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            return await asyncio.shield(task)
        finally:
            session.callers -= 1
            self._waiting_bytes -= len(request)

    async def _take_turn(self, session: Session, request: bytes) -> bytes:
        try:
            was_warm, reply = session.is_running, await self._try(session, request)
            # It may have died before this request came.
            return await self._try(session, request) if was_warm and session.has_crashed else reply
        finally:
            session.used = time.monotonic()
            session.turn.release()

    async def _try(self, session: Session, request: bytes) -> bytes:
        setting = "compile_timeout"
        try:
            if not session.is_running:
                async with asyncio.timeout(self._settings.compile_timeout):
                    await provenance.check(self._blobs, session.tenant, session.manifest)
                    await session.start(self._blobs, self._scratch, self.fingerprints)
                fields = {"tenant": session.tenant, "manifest": session.manifest}
                log.info("session opened", extra={"fields": fields})
            if session.memory > self._memory:
                raise self._too_large()
            if request[:1] == protocol.DESCRIBE:
                return session.description
            setting = "inference_timeout"
            async with asyncio.timeout(self._settings.inference_timeout):
                return await session.infer(request[1:])
        except Exception as error:  # The request ends here, and its caller needs an answer.
            await session.close()
            if isinstance(error, TimeoutError) and not error.args:
                limit = f"{getattr(self._settings, setting):g} s (GRAPHKILN_{setting.upper()})"
                error = GraphkilnError(Code.TIME_LIMIT, f"the session ran past {limit}")
            if not isinstance(error, GraphkilnError):
                log.error("a session failed", exc_info=error)
            return protocol.failure(as_error(error))

    async def supervise(self) -> None:
        """Hold the sessions to the limit until cancelled, and then close them."""
        try:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                await self._make_room()
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            for session in list(self._sessions.values()):
                await session.close()

    async def audit(self) -> None:
        """Let go of sessions that have ended, and of those whose bundles were purged or evicted."""
        while True:
            await asyncio.sleep(_AUDIT_SECONDS)
            for session in list(self._sessions.values()):
                with contextlib.suppress(*OUTAGES):
                    is_stored = await self._blobs.size(session.tenant, session.manifest)
                    if not (is_stored and session.is_running):
                        await self._drop_if_idle(session)

    async def _make_room(self) -> None:
        """The idle go first, least recently used first. Of the busy, the largest has to."""
        sizes = {session: size for session in self._sessions.values() if (size := session.memory)}
        for session in sorted(sizes, key=lambda each: each.used):
            if sum(sizes.values()) > self._memory and await self._drop_if_idle(session):
                del sizes[session]
        if sum(sizes.values()) > self._memory:
            largest = max(sizes, key=sizes.__getitem__)
            crowded = GraphkilnError(Code.UNAVAILABLE, "other sessions need the worker's memory")
            largest.kill(self._too_large() if sizes[largest] > self._memory else crowded)

    async def _drop_if_idle(self, session: Session) -> bool:
        key = session.tenant, session.manifest
        if session.callers or session.turn.locked() or self._sessions.get(key) is not session:
            return False
        del self._sessions[key]
        await session.close()
        return True

    def _too_large(self) -> GraphkilnError:
        limit = f"{self._memory / 2**20:.0f} MiB (GRAPHKILN_SESSION_MEMORY)"
        return GraphkilnError(Code.MEMORY_LIMIT, f"the session needs over {limit}")
