"""Find the fastest mix of layers and schemes whose error stays within a budget.

    time each scheme in each layer -> measure its error there -> the ladder of mixes -> its highest
    rung within the budget -> held-out inputs -> build that mix -> race the full-precision session

Held-out inputs have no say in the trials or the ladder. They can only veto a mix, and the search
then aims lower.
"""

import bisect
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln import report
from graphkiln.errors import one_line
from graphkiln.ort.session import OrtError
from graphkiln.report import APPROXIMATE, MixRecord, Verification
from graphkiln.rewrite.manager import RuleCrash
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.precision.ladder import ladder
from graphkiln.search.precision.mixer import Layer, Mix, Mixer, NoGainError, Way
from graphkiln.search.precision.rewriting.layers import CONVOLUTIONS
from graphkiln.search.precision.trials import Trials
from graphkiln.search.timing import Timer

# The share of the budget that the search aims for, since other inputs come out a little worse.
# Real inputs can be much worse than generated ones.
_AIM, _AIM_WITHOUT_SAMPLES = 0.9, 0.5
_MAX_VETOES = 8
# Error is not spent on the last steps of the ladder if together they gain less than this.
_MIN_GAIN = 1.01
# A further input is expected to be worse than those that were seen: by this share over their
# number if they gave like errors, and otherwise by up to this factor.
_SPREAD, _MAX_MARGIN = 0.4, 3
# A kind of layer with less than this share of all savings is worth no search of its own.
_MIN_SHARE = 0.03


def _least_margin(inputs: int, rows: int) -> float:
    """The errors within a row, such as an image's logits, go together, so it counts as one draw."""
    return 1 + max(_SPREAD / inputs, 1 / math.sqrt(rows) if rows else 0)


class PrecisionSearch:
    """Improves on a verified candidate. `seconds` is the time for trying layers one by one."""

    def __init__(
        self,
        builder: CandidateBuilder,
        portable: Path,
        precision: str | None,
        *,
        seconds: float,
        timer: Timer,
    ) -> None:
        assert builder.reference is not None
        assert builder.max_error is not None
        self._builder, self._reference, self._portable = builder, builder.reference, portable
        self._budget, self._seconds, self._timer = builder.max_error, seconds, timer
        self._subject = precision or "lower precision"
        self._searched, self._held_out = self._reference.hold_out()
        self._records: dict[frozenset[Way], MixRecord] = {}
        self.warnings: list[str] = []
        """What the winner's error leaves open."""
        searched, held_out = (
            [test + 1 for test in tests if test < self._reference.samples]
            for tests in (self._searched, self._held_out)
        )
        tests = [*self._searched, *self._held_out]
        self._margin = _least_margin(len(tests) or 1, self._reference.fewest_rows(tests))
        self._aim = self._budget * min(_AIM if searched else _AIM_WITHOUT_SAMPLES, 1 / self._margin)
        self.record = report.Precision(
            requested=precision,
            max_error=self._budget,
            metrics=dict(self._reference.metrics),
            inputs="samples" if held_out else "generated",
            search_samples=searched,
            held_out_samples=held_out,
        )

    def run(self, full: Candidate, make_mixer: Callable[[Sequence[int]], Mixer]) -> Candidate:
        """The winner. If that is `full`, the record gives the reason.

        `make_mixer` is given the tests that it may calibrate on.
        """
        started, best = time.perf_counter(), full
        try:
            if not full.result:
                raise NoGainError(f"its error cannot be measured: {full.result.reason}")
            if not self._searched:
                raise NoGainError("fewer than two inputs give outputs that can show an error")
            self._prepare(make_mixer)
            for subset in self._subsets(list(self._trials.savings)):
                best = self._climb(subset, best)
            self._record_mixes()
            if best is full:
                raise NoGainError(self._why_none())
        except NoGainError as cause:
            self.record.reason = str(cause)
        self.record.seconds = round(time.perf_counter() - started, 2)
        return best

    def _prepare(self, make_mixer: Callable[[Sequence[int]], Mixer]) -> None:
        try:
            self._mixer = make_mixer(self._searched)
            self._trials = Trials(self._mixer, self._reference, self._searched, self._timer)
        except (OrtError, RuleCrash) as error:
            cause = f"its layers do not run in {self._subject}: {one_line(error)}"
            raise NoGainError(cause) from None
        for tests, limit in (self._searched, self._aim), (self._held_out, self._budget):
            if (alone := self._trials.measure({}, tests)).error > limit:
                worst = max(tests, key=alone.distances.__getitem__)
                is_sample = worst < self._reference.samples
                raise NoGainError(
                    f"on {f'sample {worst + 1}' if is_sample else 'generated inputs'}, rounding or "
                    f"random operators alone give an error of {alone.error:.2g}, and the search "
                    f"needs under {limit:.2g}; give samples whose outputs are not noise"
                )
        if not self._trials.savings:
            raise NoGainError(f"no layer is faster in {self._subject} at the inputs' size")

    def _subsets(self, layers: list[Layer]) -> list[list[Layer]]:
        """With and without ONNX Runtime's convolutions, whose times leave out changes of layout."""
        others = [layer for layer in layers if layer.kind != CONVOLUTIONS]
        own, total = (
            sum(max(self._trials.savings[layer].values()) for layer in subset)
            for subset in (others, layers)
        )
        if own > (1 - _MIN_SHARE) * total:
            return [others]
        return [others, layers] if own > _MIN_SHARE * total else [layers]

    def _climb(self, layers: Sequence[Layer], best: Candidate) -> Candidate:
        trials, limit, farthest = self._trials, self._aim, math.inf

        def exceeds(mix: Mix) -> bool:
            return trials.error(mix) > limit or trials.outcome(mix).distance > farthest

        mix: Mix = {layer: next(iter(trials.savings[layer])) for layer in layers}
        rungs: list[Mix] = []
        for each in trials.everywhere(layers).values():  # They show what other budgets would buy.
            trials.outcome(each)
        for _ in range(_MAX_VETOES):
            if exceeds(mix):
                rungs = rungs or ladder(trials.trades(layers, limit, self._seconds))
                top = bisect.bisect_left(rungs, True, lo=1, key=exceeds) - 1
                enough = trials.speed_up(rungs[top]) / _MIN_GAIN
                lower = next((m for m in rungs[1:top] if trials.speed_up(m) >= enough), rungs[top])
                mix = rungs[top] if exceeds(lower) else lower
            if not mix:
                break
            record = self._record_of(mix)
            error = trials.measure(mix, self._held_out).error
            record.held_out_error = error if math.isfinite(error) else None
            feared = self._extrapolated(trials.error(mix), error)
            if error > self._budget:
                record.rejected = f"its held-out error is {error:.2g}, over {self._budget:g}"
            elif feared > self._budget:
                record.rejected = (
                    f"its error is {trials.error(mix):.2g} in the search and {error:.2g} held out, "
                    f"so other inputs may well exceed {self._budget:g}"
                )
            elif (candidate := self._build(mix, record)) is not None:
                return self._race(best, candidate, mix, record)
            shortfall = self._budget / feared if self._budget < feared < math.inf else 0.5
            if trials.error(mix):
                limit = 0.95 * shortfall * trials.error(mix)
            else:  # A metric that counts rows has seen no error to lower.
                farthest = trials.outcome(mix).distance / 3
        return best

    def _extrapolated(self, searched: float, held_out: float) -> float:
        """The error to expect of a further bad input: more, if few inputs gave unlike errors."""
        least, most = sorted((searched, held_out))
        inputs = len(self._searched) + len(self._held_out)
        spread = math.pow(most / least, 1 / inputs) if least else 1
        return most * min(max(spread, self._margin), _MAX_MARGIN)

    def _build(self, mix: Mix, record: MixRecord) -> Candidate | None:
        candidate = self._builder.attempt([self._portable], self._mixer.recipe(mix))
        record.is_built, record.rejected = True, candidate.objection
        if record.rejected is not None:
            return None
        record.search_error, record.held_out_error = candidate.errors
        return candidate

    def _race(self, best: Candidate, other: Candidate, mix: Mix, record: MixRecord) -> Candidate:
        feeds = self._reference.raced_feeds(self._searched)
        race = self._timer.race(*(self._builder.runner(each, feeds) for each in (best, other)))
        record.speed_up = round(race.speed_up * (self.record.speed_up or 1), 3)
        if not race.is_faster:
            record.rejected = f"it runs {race.speed_up:.2f}x as fast, which is no gain"
            return best
        for each in self._records.values():
            each.is_chosen = each is record
        self.record.error, self.record.speed_up = record.held_out_error, record.speed_up
        self.record.layers = {name: mix[layer] for layer in mix for name in layer.outputs}
        inputs = f"held-out {'samples' if self.record.inputs == 'samples' else 'generated inputs'}"
        self.warnings = [*self._too_few_rows()]
        if len({self._trials.measure(each, self._held_out).distance for each in ({}, mix)}) == 1:
            self.record.error, inputs = record.search_error, "the inputs of the search"
            self.warnings.append(
                "no held-out input reaches the layers in lower precision, so the error is that of "
                "the search; add a last sample that does"
            )
        metrics = " and ".join(sorted(set(self.record.metrics.values())))
        measured = f"error {self.record.error:.2g} by {metrics} on {inputs}"
        reason = f"{measured}, at most {self._budget:g} allowed"
        samples = len(self.record.held_out_samples)
        result = Verification(
            verdict=APPROXIMATE,
            reason=reason,
            samples=samples,
            generated=len(self._held_out) - samples,
        )
        return replace(other, result=result)

    def _too_few_rows(self) -> Iterator[str]:
        for name, cases in self._reference.counted_cases(self._held_out).items():
            if cases * self._budget < 1:
                yield (
                    f"{self.record.metrics[name]} has only {cases} held-out cases in {name!r}, and "
                    f"needs {math.ceil(1 / self._budget)} to show an error of {self._budget:g}"
                )

    def _record_of(self, mix: Mix) -> MixRecord:
        if (key := frozenset(mix.items())) not in self._records:
            error = self._trials.error(mix)
            self._records[key] = MixRecord(
                layers=Counter(name for layer, name in mix.items() for _ in layer.outputs),
                search_error=error if math.isfinite(error) else None,
                speed_up=round(self._trials.speed_up(mix), 3),
                is_built=False,
            )
        return self._records[key]

    def _record_mixes(self) -> None:
        """All that were run on the tests of the search, from the slowest on."""
        mixes = sorted(map(dict, filter(None, self._trials.outcomes)), key=self._trials.speed_up)
        self.record.mixes = list(map(self._record_of, mixes))

    def _why_none(self) -> str:
        if reasons := [each.rejected for each in self._records.values() if each.rejected]:
            return f"no mix in {self._subject} will do; the last: {reasons[-1]}"
        return f"any layer in {self._subject} would exceed an error of {self._aim:.2g}"
