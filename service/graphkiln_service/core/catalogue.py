"""The targets on offer, and which one a name means, from the workers' announcements alone."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import Target
from graphkiln_service.core.readiness import Dispensable
from graphkiln_workers.jobs.registry import Announcement, Member, Offer, Registry

# Reading the registry for every request would cost more than the rest of a cache hit.
_FRESH_SECONDS = 1.0


def ranked(members: Sequence[Member]) -> list[Offer]:
    """Order the offers so that the first to fit a name is the one that it means.

    A running worker comes before one that is restarting, a specific variant before `generic`, a
    worker's own variant before one that it offers for older CPUs, and then variants go by name. Of
    two compilers for one variant the one started last wins, so that an upgrade takes the new jobs.
    """
    pairs = [(member, offer) for member in members for offer in member.announcement.offers]
    pairs.sort(
        key=lambda pair: (
            not pair[0].alive,
            pair[1].target.endswith(":generic"),
            pair[1].is_for_older_cpus,
            pair[1].target,
            -pair[0].announcement.started,
            pair[1].queue,
        )
    )
    return list({offer.queue: offer for _, offer in pairs}.values())


def meant(name: str, announcement: Announcement) -> Offer | None:
    """What `name` means to one worker."""
    return next((o for o in ranked([Member(announcement, alive=True)]) if _fits(name, o)), None)


def _fits(name: str, offer: Offer) -> bool:
    return name in (offer.target, offer.target.partition(":")[0])


class Catalogue:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._offers: list[Offer] = []
        self._members: list[Member] = []
        self._last_alive: list[Announcement] = []
        self._read_at = float("-inf")
        self._readings = Dispensable()

    async def resolve(self, name: str) -> Offer:
        """Find what `name` means."""
        if offer := await self._first(lambda offer: _fits(name, offer)):
            return offer
        if not self._offers:
            message = "no worker is running: start one with `graphkiln worker`"
            raise GraphkilnError(Code.UNAVAILABLE, message)
        known = ", ".join(dict.fromkeys(offer.target for offer in self._offers))
        message = f"unknown target {name[:100]!r}: this service offers {known}"
        raise GraphkilnError(Code.UNKNOWN_TARGET, message)

    async def is_served(self, queue: str) -> bool:
        """Whether a worker takes jobs from `queue`, or did within the grace period."""
        return await self._first(lambda offer: offer.queue == queue) is not None

    async def running(self, *, fresh: bool) -> list[Announcement]:
        """Unless they must be `fresh`, those last heard of will do while Redis knows of none."""
        if fresh:
            await self._read(fresh=True)
        elif self._readings.is_worth_trying:
            async with self._readings.briefly():
                await self._read(fresh=False)
        alive = [member.announcement for member in self._members if member.alive]
        self._last_alive = alive or self._last_alive
        return alive if fresh else self._last_alive

    async def targets(self) -> list[Target]:
        running = [member for member in await self._registry.members() if member.alive]
        workers = Counter(offer.queue for m in running for offer in m.announcement.offers)
        return [
            Target(
                name=offer.target,
                compiler_version=offer.compiler_version,
                fingerprint=offer.fingerprint,
                workers=workers[offer.queue],
            )
            for offer in ranked(running)
        ]

    async def _read(self, *, fresh: bool) -> list[Offer]:
        if fresh or time.monotonic() - self._read_at >= _FRESH_SECONDS:
            self._members = await self._registry.members()
            self._offers, self._read_at = ranked(self._members), time.monotonic()
        return self._offers

    async def _first(self, fits: Callable[[Offer], bool]) -> Offer | None:
        """That there is no such offer always rests on a fresh reading."""
        for fresh in (False, True):
            if offer := next(filter(fits, await self._read(fresh=fresh)), None):
                return offer
        return None
