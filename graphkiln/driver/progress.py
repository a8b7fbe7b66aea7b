"""Time the phases of a compile, and tell the caller as each begins."""

import contextlib
import time
from collections.abc import Callable, Iterator

from graphkiln.report import PhaseRecord, RuleRecord
from graphkiln.rewrite.trace import Trace


class Progress:
    """The clock of one compile. The report lists its `phases` under `stages`."""

    def __init__(self, on_phase: Callable[[str], None] | None = None) -> None:
        self.phases: dict[str, PhaseRecord] = {}
        self._on_phase = on_phase
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The time since the compile began."""
        return round(time.perf_counter() - self._started, 3)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[PhaseRecord]:
        """Time a phase. If it runs again, after a rule was blamed, its times add up."""
        if self._on_phase is not None:
            self._on_phase(name)
        record = self.phases.setdefault(name, PhaseRecord(name=name, seconds=0))
        started = time.perf_counter()
        try:
            yield record
        finally:
            record.seconds = round(record.seconds + time.perf_counter() - started, 6)


def rule_records(trace: Trace, pass_name: str) -> list[RuleRecord]:
    """The rules that were tried in a pass, those that fired most first."""
    records = [
        RuleRecord(name=rule, fired=trace.counts[pass_name, rule], seconds=round(seconds, 6))
        for (each, rule), seconds in trace.seconds.items()
        if each == pass_name
    ]
    return sorted(records, key=lambda record: (-record.fired, record.name))
