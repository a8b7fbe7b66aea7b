"""The record of what fired, and the one place where a firing can be refused."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Firing(NamedTuple):
    """A rule changed how `tensor` is computed."""

    rule: str
    tensor: str


class Trace:
    """Counts and times rules, pass by pass.

    Rewriting is deterministic, so a run with a `limit` makes exactly the first firings of the full
    run. That is what lets verification bisect to a faulty one.
    """

    def __init__(self, skip: Iterable[str] = (), limit: int | None = None) -> None:
        self.skip = frozenset(skip)
        self.pass_name = ""
        self.rule = ""
        """The rule or sweep that is running."""
        self.firings: list[Firing] = []
        self.counts: Counter[tuple[str, str]] = Counter()
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._limit = limit

    @property
    def is_spent(self) -> bool:
        """Whether the limit is reached."""
        return self._limit is not None and len(self.firings) >= self._limit

    def admit(self, tensor: str | None) -> bool:
        """Record that the running rule is about to fire, unless it may not."""
        if self.is_spent:
            return False
        self.firings.append(Firing(self.rule, tensor or ""))
        self.counts[self.pass_name, self.rule] += 1
        return True
