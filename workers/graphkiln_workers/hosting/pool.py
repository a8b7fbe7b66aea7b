"""A worker's sessions, kept warm within its limit of memory."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from graphkiln.driver.resources import usable_memory
from graphkiln.errors import Code, GraphkilnError
from graphkiln_workers.backend import OUTAGES, as_error
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.child import Cause, Child, EndedError
from graphkiln_workers.hosting.protocol import Message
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
        self._memory = settings.session_memory or usable_memory() // 4
        self._sessions: dict[tuple[str, str], Session] = {}
        self._waiting_bytes = 0

    async def call(self, tenant: str, manifest: str, request: Message) -> Message:
        """Cancelling gives up the request's place in line, or stops its run."""
        session = self._sessions.setdefault((tenant, manifest), Session(tenant, manifest))
        if session.callers >= _MAX_CALLERS:
            raise GraphkilnError(Code.QUEUE_FULL, f"{_MAX_CALLERS} requests wait for this model")
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            raise GraphkilnError(Code.QUEUE_FULL, "1 GiB of requests waits at the worker")
        size = sum(map(len, request))
        session.callers += 1
        self._waiting_bytes += size
        try:
            return await self._answer(session, request)
        finally:
            session.used = time.monotonic()
            session.callers -= 1
            self._waiting_bytes -= size

    async def _answer(self, session: Session, request: Message) -> Message:
        """A request that may not be why its process ended is given to the next."""
        was_warm = session.is_running
        try:
            return await self._try(session, request, alone=False)
        except EndedError as error:
            if error.cause is Cause.STUCK:
                alone = False
            elif error.cause is Cause.CRASH and (was_warm or error.had_company):
                alone = error.had_company  # Or the one at fault would end the others again.
            elif (
                error.cause is Cause.MEMORY and error.had_company
            ):  # Each may fit in memory by itself.
                alone = session.is_serial = True
            elif error.cause is Cause.DEVICE_MEMORY and await self._free_devices():
                alone = True
            else:
                raise
        return await self._try(session, request, alone=alone)

    async def _try(self, session: Session, request: Message, *, alone: bool) -> Message:
        await self._opened(session)
        if request[0][:1] == protocol.DESCRIBE:
            return session.description
        child, end_turn = await self._turn(session, alone=alone)
        try:
            async with asyncio.timeout(self._settings.inference_timeout):
                return await child.run(request, end_turn)
        except TimeoutError:
            raise self._too_slow("inference_timeout") from None

    async def _turn(self, session: Session, *, alone: bool) -> tuple[Child, Callable[[], None]]:
        """While a request waits, its process may end, and its session may become serial."""
        while True:
            alone |= session.is_serial
            end_turn = await session.turns.take(alone=alone)
            try:
                child = await self._opened(session)
            except BaseException:
                end_turn()
                raise
            if alone or not session.is_serial:
                return child, end_turn
            end_turn()

    async def _opened(self, session: Session) -> Child:
        """Opening goes on without its callers, or those with short deadlines would never get in."""
        if session.opening is None:
            if session.child is not None and session.is_running:
                return session.child
            session.opening = asyncio.create_task(self._open(session))
            # Its error is no news if every caller has gone.
            session.opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(session.opening)

    async def _open(self, session: Session) -> Child:
        try:
            async with asyncio.timeout(self._settings.compile_timeout):
                await provenance.check(self._blobs, session.tenant, session.manifest)
                child = await session.start(self._blobs, self._scratch, self.fingerprints)
            if child.memory > self._memory:
                raise self._too_large()
        except Exception as error:  # The requests end here, and their callers need an answer.
            await session.close()
            if isinstance(error, TimeoutError) and not error.args:
                raise self._too_slow("compile_timeout") from None
            if not isinstance(error, GraphkilnError):
                log.error("a session failed", exc_info=error)
            raise as_error(error) from None
        finally:
            session.opening = None
        fields = {"tenant": session.tenant, "manifest": session.manifest}
        log.info("session opened", extra={"fields": fields})
        return child

    async def supervise(self) -> None:
        """Hold the sessions to the limits until cancelled, and then close them."""
        try:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                for session in self._sessions.values():
                    if session.child is not None:
                        session.child.kill_if_stuck(self._settings.inference_timeout)
                await self._make_room()
        finally:
            openings = [each.opening for each in self._sessions.values() if each.opening]
            for task in openings:
                task.cancel()
            await asyncio.gather(*openings, return_exceptions=True)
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
        running = {each.child: each for each in self._sessions.values() if each.child}
        sizes = {child: size for child in running if (size := child.memory)}
        for child in sorted(sizes, key=lambda each: running[each].used):
            if sum(sizes.values()) > self._memory and await self._drop_if_idle(running[child]):
                del sizes[child]
        if sum(sizes.values()) > self._memory:
            largest = max(sizes, key=sizes.__getitem__)
            crowded = GraphkilnError(Code.UNAVAILABLE, "other sessions need the worker's memory")
            largest.kill(
                Cause.MEMORY, self._too_large() if sizes[largest] > self._memory else crowded
            )

    async def _free_devices(self) -> bool:
        """Close the idle sessions that hold a device's memory, and say whether there were any."""
        holding = [s for s in self._sessions.values() if s.is_on_device and s.is_running]
        dropped = [await self._drop_if_idle(each) for each in holding]
        return any(dropped)

    async def _drop_if_idle(self, session: Session) -> bool:
        key = session.tenant, session.manifest
        if session.callers or session.opening or self._sessions.get(key) is not session:
            return False
        del self._sessions[key]
        await session.close()
        return True

    def _too_slow(self, setting: str) -> GraphkilnError:
        limit = f"{getattr(self._settings, setting):g} s (GRAPHKILN_{setting.upper()})"
        return GraphkilnError(Code.TIME_LIMIT, f"the session ran past {limit}")

    def _too_large(self) -> GraphkilnError:
        limit = f"{self._memory / 2**20:.0f} MiB (GRAPHKILN_SESSION_MEMORY)"
        return GraphkilnError(Code.MEMORY_LIMIT, f"the session needs over {limit}")
