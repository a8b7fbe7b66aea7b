"""The targets on offer, and which one a name means, from the workers' announcements alone."""

import time
from collections import Counter
from collections.abc import Sequence

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import Target
from graphkiln_workers.jobs.registry import Announcement, Member, Offer, Registry

# Reading the registry for every request would cost more than the rest of a cache hit.
_FRESH_SECONDS = 1.0


def ranked(members: Sequence[Member]) -> list[Offer]:
    """Order the offers so that the first to fit a name is the one that it means.

    A running worker comes before one that is restarting, a specific variant before `generic`, and
    then variants go by name. Of two compilers for one variant the one started last wins, so that
    an upgrade takes the new jobs.
    """
    pairs = [(member, offer) for member in members for offer in member.announcement.offers]
    pairs.sort(
        key=lambda pair: (
            not pair[0].alive,
            pair[1].target.endswith(":generic"),
            pair[1].target,
            -pair[0].announcement.started,
            pair[1].queue,
        )
    )
    return list({offer.queue: offer for _, offer in pairs}.values())


class Catalogue:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._offers: list[Offer] = []
        self._members: list[Member] = []
        self._read_at = float("-inf")

    async def resolve(self, name: str) -> Offer:
        """Find what `name` means. A refusal always rests on a fresh reading."""
        if offer := _first(await self._recent(), name) or _first(await self._fresh(), name):
            return offer
        if not self._offers:
            message = "no worker is running: start one with `graphkiln worker`"
            raise GraphkilnError(Code.UNAVAILABLE, message)
        known = ", ".join(dict.fromkeys(offer.target for offer in self._offers))
        message = f"unknown target {name[:100]!r}: this service offers {known}"
        raise GraphkilnError(Code.UNKNOWN_TARGET, message)

    async def is_served(self, queue: str) -> bool:
        """Whether a worker takes jobs from `queue`, or did within the grace period."""
        if any(offer.queue == queue for offer in await self._recent()):
            return True
        return any(offer.queue == queue for offer in await self._fresh())

    async def running(self, *, fresh: bool) -> list[Announcement]:
        await (self._fresh() if fresh else self._recent())
        return [member.announcement for member in self._members if member.alive]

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

    async def _recent(self) -> list[Offer]:
        fresh_enough = time.monotonic() - self._read_at < _FRESH_SECONDS
        return self._offers if fresh_enough else await self._fresh()

    async def _fresh(self) -> list[Offer]:
        self._members = await self._registry.members()
        self._offers = ranked(self._members)
        self._read_at = time.monotonic()
        return self._offers


def _first(offers: Sequence[Offer], name: str) -> Offer | None:
    return next((o for o in offers if name in (o.target, o.target.partition(":")[0])), None)
