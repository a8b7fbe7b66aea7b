"""Race alternative sessions, and keep one only if it wins by more than the noise.

The search is greedy: each knob is turned once, against the best session so far.
"""

import statistics
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from graphkiln.backend.recipe import Ingredient, Recipe, knobs
from graphkiln.ort.session import Feed
from graphkiln.report import CandidateRecord, Tuning
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.timing import Timer, time_by_node, time_by_operator

ORT_DEFAULT = "ONNX Runtime's default"


class Tuner:
    """Improves on the verified candidate `first`. What was `blamed` stays off."""

    def __init__(
        self,
        builder: CandidateBuilder,
        first: Candidate,
        *,
        original: Path,
        feeds: Sequence[Feed],
        blamed: Collection[Ingredient],
        timer: Timer,
    ) -> None:
        self.best = first
        self._builder, self._feeds, self._blamed, self._timer = builder, feeds, blamed, timer
        self._knobs = knobs(builder.setup.target)
        plain = Recipe(threads=first.recipe.threads)
        self._ort_default = [original], plain.without(blamed)
        self._seen = {first.artifact.key}
        self._winner = CandidateRecord(name="graphkiln's default")
        self._records = [self._winner]

    def run(self, seconds: float) -> Tuning:
        """Tune until all knobs are tried or `seconds` have passed."""
        deadline = time.monotonic() + seconds
        untried, switched = [], []
        for knob in self._knobs:
            for value in [each for each in knob.values if each != knob.get(self.best.recipe)]:
                recipe = knob.set(self.best.recipe, value).without(self._blamed)
                if self._changes_nothing(recipe):
                    continue
                if time.monotonic() > deadline:
                    untried.append(knob.label(value))
                elif self._try(knob.label(value), self.best.sources, recipe):
                    switched.append(knob.label(value))
        # Whatever the budget, the result must not lose to what the user has today. Placement is for
        # the nodes of the portable graph, so the original cannot honour it.
        self._seen.clear()
        placer = self._builder.setup.placer
        if placer is None or not (placer.pins or placer.forced_to_cpu(self.best.recipe)):
            self._try(ORT_DEFAULT, *self._ort_default)
        profile = time_by_node(self._timer, self.best.artifact, self._feeds)
        return Tuning(
            winner=self._winner.name,
            switched=switched,
            candidates=self._records,
            untried=untried,
            time_by_operator=time_by_operator(profile, self.best.artifact),
        )

    def repeat(self, earlier: Tuning) -> Tuning | None:
        """Make the choices of `earlier` without a race, if they still exist and still verify."""
        choices = {k.label(value): (k, value) for k in self._knobs for value in k.values}
        if not choices.keys() >= set(earlier.switched):
            return None
        sources, recipe = self.best.sources, self.best.recipe
        for knob, value in map(choices.__getitem__, earlier.switched):
            recipe = knob.set(recipe, value).without(self._blamed)
        if earlier.winner == ORT_DEFAULT:
            sources, recipe = self._ort_default
        if (sources, recipe) != (self.best.sources, self.best.recipe):
            if (candidate := self._builder.attempt(sources, recipe)).objection:
                return None
            self.best = candidate
        return earlier.model_copy(update={"reused": True})

    def _changes_nothing(self, recipe: Recipe) -> bool:
        """Whether that is plain without a build, as when it drops a group that never fired."""
        dropped = self.best.recipe.groups - recipe.groups
        fired = {name for name, _ in self.best.artifact.trace.counts}
        return recipe == self.best.recipe or bool(dropped and dropped.isdisjoint(fired))

    def _try(self, name: str, sources: Sequence[Path], recipe: Recipe) -> bool:
        """Whether this candidate has become the best."""
        candidate = self._builder.build(sources, recipe)
        if candidate.built is not None:
            if candidate.built.key in self._seen:
                return False
            self._seen.add(candidate.built.key)
        candidate = self._builder.check(candidate)
        self._records.append(record := CandidateRecord(name=name, rejected=candidate.objection))
        if candidate.objection:
            return False
        runners = (self._builder.runner(each, self._feeds) for each in (self.best, candidate))
        race = self._timer.race(*runners)
        best_ms, own_ms = (round(statistics.median(times) * 1000, 4) for times in race[:2])
        self._winner.milliseconds = self._winner.milliseconds or best_ms
        record.milliseconds, record.speed_up = own_ms, round(race.speed_up, 3)
        if race.is_faster:
            self.best, self._winner = candidate, record
        return race.is_faster
