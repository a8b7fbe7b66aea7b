"""Time the stages of a compile, tell the caller about them, and collect what the report says."""

import contextlib
import time
from collections.abc import Callable, Iterator

from graphkiln.report import (
    Blame,
    BudgetRecord,
    DrawnNode,
    Fusion,
    Memory,
    PatternRecord,
    Placement,
    Precision,
    RuleRecord,
    SegmentRecord,
    Source,
    StageFile,
    StageRecord,
    Timing,
    Tuning,
)
from graphkiln.rewrite.trace import Trace


class Progress:
    """The running account of one compile."""

    def __init__(self, on_stage: Callable[[str], None] | None = None) -> None:
        self.stages: dict[str, StageRecord] = {}
        self.blamed: list[Blame] = []
        self.warnings: list[str] = []
        self.patterns: list[PatternRecord] = []
        self.fusion: Fusion | None = None
        self.tuning: Tuning | None = None
        self.precision: Precision | None = None
        self.graph_reused = False
        self.placement: Placement | None = None
        self.segments: list[SegmentRecord] = []
        self.stage_files: list[StageFile] = []
        self.memory: Memory | None = None
        self.budgets: list[BudgetRecord] = []
        self.timing: Timing | None = None
        self.source: Source | None = None
        self.drawing: list[DrawnNode] | None = None
        self._on_stage = on_stage
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The time since the compile began."""
        return round(time.perf_counter() - self._started, 3)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[StageRecord]:
        """Time a stage. If it runs again, after a rule was blamed, its times add up."""
        if self._on_stage is not None:
            self._on_stage(name)
        record = self.stages.setdefault(name, StageRecord(name=name, seconds=0))
        started = time.perf_counter()
        try:
            yield record
        finally:
            record.seconds = round(record.seconds + time.perf_counter() - started, 6)


def rule_records(trace: Trace, stage: str) -> list[RuleRecord]:
    """The rules that were tried in a stage, those that fired most first."""
    records = [
        RuleRecord(name=rule, fired=trace.counts[stage, rule], seconds=round(seconds, 6))
        for (each, rule), seconds in trace.seconds.items()
        if each == stage
    ]
    return sorted(records, key=lambda record: (-record.fired, record.name))
