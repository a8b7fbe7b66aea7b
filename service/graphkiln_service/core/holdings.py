"""What one tenant has in the store, as entries that are evicted whole.

Every figure and order is kept up to date as files come and go, so no question takes a scan.
A digest is named in several places, and is interned so that it takes room once.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphkiln_workers.store.blobs import Stored, blob_path, digest_at


@dataclass(frozen=True, kw_only=True, slots=True)
class Claim:
    """What one record in the store says of an entry."""

    entry: str
    written: float
    blobs: tuple[str, ...] = ()
    graphs: tuple[str, ...] = ()
    """The model, and then the other graphs of its folder."""
    hints: tuple[str, ...] = ()
    bulk: str | None = None
    """A result's largest file, which a long download spends its time on."""
    is_name: bool = False


@dataclass(eq=False, slots=True)
class Entry:
    """A compile with its uploads and its result, under its cache key; or one blob of none.

    A name is an entry too, which holds its files and is never evicted.
    """

    name: str
    used: float = 0
    claims: dict[str, Claim] = field(default_factory=dict)
    """By the paths of their records."""

    @property
    def blobs(self) -> set[str]:
        """Whether or not they are stored."""
        if not self.claims:
            return {self.name}
        return {digest for claim in self.claims.values() for digest in claim.blobs}

    @property
    def graphs(self) -> set[str]:
        return {digest for claim in self.claims.values() for digest in claim.graphs}

    @property
    def model(self) -> str | None:
        return next((claim.graphs[0] for claim in self.claims.values() if claim.graphs), None)

    @property
    def bulk(self) -> str | None:
        """None unless it has a result."""
        return next((claim.bulk for claim in self.claims.values() if claim.bulk), None)

    @property
    def is_name(self) -> bool:
        return any(claim.is_name for claim in self.claims.values())


class Holdings:
    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.sizes: dict[str, int] = {}
        """Of the blobs that are stored."""
        self.bytes = self.results = 0
        self.models = Counter[str]()
        """Those with a result. Until then, nothing shows that an upload is a model."""
        self._entries: dict[str, Entry] = {}
        self._entry_at: dict[str, str] = {}
        self._written: dict[str, float] = {}
        self._owners = Counter[str]()
        self._with_graph: dict[str, list[str]] = {}
        # Heaps. An item that is out of date is dropped when it comes to the top.
        self._by_use: list[tuple[float, str]] = []
        self._hints_by_age: list[tuple[float, str]] = []
        self._hints: dict[str, float] = {}

    def files(self) -> Iterator[tuple[str, float]]:
        """The path of each, and when it was written."""
        yield from ((blob_path(self.tenant, d), written) for d, written in self._written.items())
        yield from self._hints.items()
        for path, name in self._entry_at.items():
            yield path, self._entries[name].claims[path].written

    def set_blob(self, path: str, stored: Stored | None) -> None:
        digest = sys.intern(digest_at(path))
        self.bytes -= self.sizes.pop(digest, 0)
        self._written.pop(digest, None)
        if stored:
            self.sizes[digest], self._written[digest] = stored.size, stored.modified
            self.bytes += stored.size
        self._review(digest)

    def set_claim(self, path: str, claim: Claim | None) -> None:
        if (name := claim.entry if claim else self._entry_at.get(path)) is None:
            return
        entry = self._entries.setdefault(name, Entry(name))
        before = self._count(entry, -1)
        if claim:
            entry.claims[path], self._entry_at[path] = claim, name
            self.was_used(entry, claim.written)
        else:
            del entry.claims[path], self._entry_at[path]
        if not entry.claims:
            del self._entries[name]
        for digest in before ^ self._count(entry, 1):
            self._review(digest)

    def set_hint(self, path: str, stored: Stored | None) -> None:
        self._hints.pop(path, None)
        if stored:
            self._hints[path] = stored.modified
            heapq.heappush(self._hints_by_age, (stored.modified, path))

    def _count(self, entry: Entry, sign: int) -> set[str]:
        """Add an entry to the figures, or take it out. Return the blobs that it claims."""
        blobs = entry.blobs if entry.claims else set()
        for digest in blobs:
            _add(self._owners, digest, sign)
        for digest in entry.graphs:
            names = self._with_graph.setdefault(digest, [])
            names.append(entry.name) if sign > 0 else names.remove(entry.name)
            if not names:
                del self._with_graph[digest]
        self.results += sign * bool(entry.bulk)
        if entry.bulk and (model := entry.model):
            _add(self.models, model, sign)
        return blobs

    def _review(self, digest: str) -> None:
        """A stored blob that nothing claims is an entry of its own."""
        if digest in self.sizes and digest not in self._owners:
            self.was_used(self._entries.setdefault(digest, Entry(digest)), self._written[digest])
        else:
            self._entries.pop(digest, None)

    def owners(self, digest: str) -> int:
        return self._owners[digest]

    def of_model(self, digest: str) -> list[Entry]:
        names = sorted({digest, *self._with_graph.get(digest, ())})
        return [self._entries[name] for name in names if name in self._entries]

    def has(self, entry: Entry) -> bool:
        return self._entries.get(entry.name) is entry

    def was_used(self, entry: Entry, when: float) -> None:
        if when > entry.used:
            entry.used = when
            self.put_back(entry)

    def put_back(self, entry: Entry) -> None:
        if not entry.is_name:
            heapq.heappush(self._by_use, (entry.used, entry.name))

    def oldest(self) -> Entry | None:
        """By `used`, which may be behind what Redis knows."""
        while self._by_use:
            used, name = self._by_use[0]
            if (entry := self._entries.get(name)) and entry.used == used:
                return entry
            heapq.heappop(self._by_use)
        return None

    def set_oldest_aside(self) -> None:
        """Until it is put back."""
        item = heapq.heappop(self._by_use)
        while self._by_use and self._by_use[0] == item:
            heapq.heappop(self._by_use)

    def hint_before(self, cutoff: float) -> str | None:
        while self._hints_by_age and self._hints_by_age[0][0] < cutoff:
            written, path = self._hints_by_age[0]
            if self._hints.get(path) == written:
                return path
            heapq.heappop(self._hints_by_age)
        return None

    def compact(self) -> None:
        """Drop what is out of date from the heaps. A sorted list is a heap."""
        self._by_use = sorted((e.used, e.name) for e in self._entries.values() if not e.is_name)
        self._hints_by_age = sorted((written, path) for path, written in self._hints.items())


def _add(counts: Counter[str], key: str, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
