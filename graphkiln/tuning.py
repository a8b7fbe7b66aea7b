"""Race alternative sessions, and keep one only if it wins by more than the noise.

The search is greedy: each choice is switched once, against the best session so far.
"""

import hashlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from graphkiln.candidates import Candidate, Workshop
from graphkiln.model import protos
from graphkiln.model.read import read_proto
from graphkiln.report import CandidateRecord, Tuning
from graphkiln.runtime.manifest import SESSION
from graphkiln.runtime.session import open_spec
from graphkiln.targets import timing
from graphkiln.targets.build import quiet_options
from graphkiln.targets.recipe import Recipe
from graphkiln.verification.samples import Feed


class Tuner:
    """Improves on one verified candidate, whose folder ends up with the winner's session."""

    def __init__(self, workshop: Workshop, first: Candidate, feeds: Sequence[Feed]) -> None:
        self._workshop = workshop
        self._work = workshop.builder.work
        self._home = first.folder
        self._portable = first.source
        self._feeds = feeds
        self._best = first
        self._seen = {_outline(first)}
        self._winner = CandidateRecord(name="graphkiln's default")
        self._records = [self._winner]

    def run(
        self, original: Path, barred: frozenset[str], seconds: float
    ) -> tuple[Candidate, Tuning]:
        """Tune until all choices are tried or `seconds` have passed. What is `barred` stays off."""
        deadline = time.monotonic() + seconds
        untried = []
        for choice in self._workshop.builder.target.choices:
            name, recipe = self._best.recipe.toggled(choice)
            kind, _, subject = choice.partition(" ")
            is_idle = subject in self._best.recipe.groups and not self._has_fired(subject)
            if subject in barred or (kind == "group" and is_idle):
                continue
            if time.monotonic() > deadline:
                untried.append(name)
            else:
                self._challenge(name, self._portable, recipe)
        # Whatever the budget, the result must not lose to what the user has today.
        self._seen.clear()
        self._challenge("ONNX Runtime's default", original, Recipe(off=barred))
        best = self._best
        assert best.spec is not None
        shares = timing.time_by_operator(self._home, best.spec, self._feeds, self._work)
        return best, Tuning(
            winner=self._winner.name,
            candidates=self._records,
            untried=untried,
            time_by_operator=shares,
        )

    def _has_fired(self, group: str) -> bool:
        return any(stage == group for stage, _ in self._best.trace.counts)

    def _challenge(self, name: str, source: Path, recipe: Recipe) -> None:
        with tempfile.TemporaryDirectory(dir=self._work) as folder:
            candidate = self._workshop.build(source, Path(folder), recipe)
            if candidate.spec is not None:
                if (outline := _outline(candidate)) in self._seen:
                    return
                self._seen.add(outline)
            self._workshop.check(candidate)
            record = CandidateRecord(name=name, rejected=candidate.result.reason)
            self._records.append(record)
            if not candidate.result:
                return
            race = timing.race(self._runner(self._best), self._runner(candidate))
            holder, challenger = (statistics.median(times) * 1000 for times in race)
            self._winner.milliseconds = self._winner.milliseconds or round(holder, 4)
            record.milliseconds, record.speed_up = (
                round(challenger, 4),
                round(holder / challenger, 3),
            )
            if race.is_upset:
                session = Path(SESSION).parent
                shutil.rmtree(self._home / session)
                (candidate.folder / session).rename(self._home / session)
                candidate.folder = self._home
                self._best, self._winner = candidate, record

    def _runner(self, candidate: Candidate) -> Callable[[], object]:
        assert candidate.spec is not None
        session = open_spec(candidate.folder, candidate.spec, quiet_options(candidate.spec))
        return lambda: [session.run(None, feed) for feed in self._feeds]


def _outline(candidate: Candidate) -> Hashable:
    """A key that candidates share if a choice made no difference to them."""
    bodies = protos.bodies(read_proto(candidate.folder / SESSION))
    kinds = sorted(
        f"{node.domain} {node.op_type} {len(node.input)}" for b in bodies for node in b.node
    )
    spec = candidate.spec
    on_load = spec and spec.graph_optimization_level != "ORT_DISABLE_ALL" and candidate.recipe.off
    return hashlib.sha256(repr(kinds).encode()).digest(), candidate.recipe.flags, on_load
