"""Race alternative sessions, and keep one only if it wins by more than the noise.

The search is greedy: each choice is switched once, against the best session so far.
"""

import hashlib
import statistics
import tempfile
import time
from collections.abc import Hashable, Sequence
from pathlib import Path

from graphkiln.backend.recipe import Recipe
from graphkiln.ir import protos
from graphkiln.ir.read import read_proto
from graphkiln.report import CandidateRecord, Tuning
from graphkiln.search import timing
from graphkiln.search.candidates import Candidate, Workshop
from graphkiln.verification.samples import Feed

BASELINE = "ONNX Runtime's default"


class Tuner:
    """Improves on one verified candidate, whose folder ends up with the winner's session.

    What is `barred` stays off.
    """

    def __init__(
        self,
        workshop: Workshop,
        first: Candidate,
        original: Path,
        feeds: Sequence[Feed],
        barred: frozenset[str],
    ) -> None:
        self._workshop = workshop
        self._work = workshop.builder.work
        self._portable, self._original = first.sources, [original]
        self._feeds = feeds
        self._barred = barred
        self.best = first
        self._seen = {_outline(first)}
        self._winner = CandidateRecord(name="graphkiln's default")
        self._records = [self._winner]

    def run(self, seconds: float) -> Tuning:
        """Tune until all choices are tried or `seconds` have passed."""
        deadline = time.monotonic() + seconds
        untried, switched = [], []
        for choice in self._workshop.builder.target.choices:
            name, recipe = self.best.recipe.toggled(choice)
            kind, _, subject = choice.partition(" ")
            is_idle = subject in self.best.recipe.groups and not self._has_fired(subject)
            if subject in self._barred or (kind == "group" and is_idle):
                continue
            if time.monotonic() > deadline:
                untried.append(name)
            elif self._challenge(name, self._portable, recipe):
                switched.append(choice)
        # Whatever the budget, the result must not lose to what the user has today. Placement is for
        # the nodes of the portable graph, so the original cannot honour it.
        self._seen.clear()
        placer = self._workshop.assembler.placer
        if placer is None or not (placer.pins or placer.wishes(self.best.recipe)):
            self._challenge(BASELINE, self._original, Recipe(off=self._barred))
        return Tuning(
            winner=self._winner.name,
            switched=switched,
            candidates=self._records,
            untried=untried,
            time_by_operator=self._shares(),
        )

    def repeat(self, earlier: Tuning) -> Tuning | None:
        """Make the choices of `earlier` without a race, unless they do not verify this time."""
        source, recipe = self._portable, self.best.recipe
        for choice in earlier.switched:
            recipe = recipe.toggled(choice)[1].without(self._barred)
        if earlier.winner == BASELINE:
            source, recipe = self._original, Recipe(off=self._barred)
        if (source, recipe) != (self.best.sources, self.best.recipe):
            with tempfile.TemporaryDirectory(dir=self._work) as folder:
                candidate = self._workshop.build(source, Path(folder), recipe)
                self._workshop.check(candidate)
                if candidate.objection or not candidate.result:
                    return None
                self._crown(candidate)
        return earlier.model_copy(update={"reused": True})

    def _has_fired(self, group: str) -> bool:
        return any(stage == group for stage, _ in self.best.built.trace.counts)

    def _challenge(self, name: str, source: Sequence[Path], recipe: Recipe) -> bool:
        with tempfile.TemporaryDirectory(dir=self._work) as folder:
            candidate = self._workshop.build(source, Path(folder), recipe)
            if candidate.specs:
                if (outline := _outline(candidate)) in self._seen:
                    return False
                self._seen.add(outline)
            self._workshop.check(candidate)
            record = CandidateRecord(
                name=name, rejected=candidate.objection or candidate.result.reason
            )
            self._records.append(record)
            if candidate.objection or not candidate.result:
                return False
            race = timing.race(self.best.runner(self._feeds), candidate.runner(self._feeds))
            holder, challenger = (round(statistics.median(times) * 1000, 4) for times in race)
            self._winner.milliseconds = self._winner.milliseconds or holder
            record.milliseconds, record.speed_up = challenger, round(race.speed_up, 3)
            if race.is_faster:
                self._crown(candidate)
                self._winner = record
            return race.is_faster

    def _crown(self, candidate: Candidate) -> None:
        candidate.move_to(self.best.folder)
        self.best = candidate

    def _shares(self) -> dict[str, float]:
        spec, *more = self.best.specs
        return (
            {} if more else timing.time_by_operator(self.best.folder, spec, self._feeds, self._work)
        )


def _outline(candidate: Candidate) -> Hashable:
    """A key that candidates share if a choice made no difference to them."""
    bodies = (body for path in candidate.graphs for body in protos.bodies(read_proto(path)))
    kinds = sorted(
        f"{node.domain} {node.op_type} {len(node.input)}" for b in bodies for node in b.node
    )
    level = candidate.specs[0].graph_optimization_level
    on_load = level != "ORT_DISABLE_ALL" and candidate.recipe.off
    return hashlib.sha256(repr(kinds).encode()).digest(), candidate.recipe.flags, on_load
