"""Find the fastest mix of layers and schemes whose error stays within a budget.

    calibrate -> try each scheme in each layer -> the ladder of mixes -> its highest rung within
    the budget -> build that mix -> held-out samples -> race the full-precision session

The last third of the samples is held out. They have no say in the ranges, the trials or the ladder.
They can only veto a mix, and the search then aims lower.
"""

import bisect
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln import report
from graphkiln.backend import lowering
from graphkiln.backend.artifact import OwnFolder
from graphkiln.backend.recipe import Recipe
from graphkiln.errors import one_line
from graphkiln.ir.load import Loaded
from graphkiln.ort.session import OrtError
from graphkiln.report import APPROXIMATE, MixRecord, Verification
from graphkiln.rewrite.manager import RuleCrash
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import UNOPTIMISED
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.precision.layers import MATMULS, Calibration, Layer, calibrate, find_layers
from graphkiln.search.precision.mix_model import MixModel
from graphkiln.search.precision.mixes import ladder
from graphkiln.search.precision.precisions import Mix, Precision
from graphkiln.search.precision.trials import Trials
from graphkiln.search.timing import Timer

# The share of the budget that the search aims for, since other inputs come out a little worse.
_AIM = 0.9
_MAX_BUILDS = 4
# A kind of layer with less than this share of all savings is worth no search of its own.
_MIN_SHARE = 0.03


class _NoGain(Exception):
    """Why the session keeps its precision."""


class PrecisionSearch:
    """Improves on a verified candidate. `seconds` is the time for trying layers one by one."""

    def __init__(
        self,
        builder: CandidateBuilder,
        portable: Path,
        precision: Precision,
        *,
        seconds: float,
        timer: Timer,
    ) -> None:
        assert builder.reference is not None
        assert builder.max_error is not None
        self._builder, self._reference, self._portable = builder, builder.reference, portable
        self._precision, self._budget = precision, builder.max_error
        self._target, self._seconds, self._timer = builder.setup.target, seconds, timer
        self._scratch = OwnFolder(builder.setup.work)
        tests = [*filter(self._reference.shows_errors, range(self._reference.samples))]
        cut = len(tests) - max(1, len(tests) // 3)
        self._searched, self._held_out = tests[:cut], tests[cut:]
        self._feeds = [self._reference.feeds[test] for test in self._searched]
        self.record = report.Precision(
            requested=precision.name,
            max_error=self._budget,
            search_samples=[test + 1 for test in self._searched],
            held_out_samples=[test + 1 for test in self._held_out],
        )

    def run(self, full: Candidate) -> Candidate:
        """The winner. If that is `full`, the record gives the reason."""
        try:
            if not full.result:
                raise _NoGain(f"its error cannot be measured: {full.result.reason}")
            if not self._searched:
                raise _NoGain("fewer than two samples give outputs other than zeros and NaNs")
            layers = self._prepare(full.recipe)
            best = full
            for subset in self._subsets(layers):
                best = self._climb(subset, best)
            if best is full:
                raise _NoGain(self._why_none())
            return best
        except _NoGain as cause:
            self.record.reason = str(cause)
            return full

    def _prepare(self, recipe: Recipe) -> list[Layer]:
        """Calibrate, set up the trials, and return the layers that a scheme speeds up."""
        work, precision = self._scratch.path, self._precision

        def load() -> Loaded:
            return lowering.open_graph(self._portable, work, Trace(recipe.disabled_rules))

        loaded = load()
        if not (layers := find_layers(loaded.model)):
            raise _NoGain(
                "its main graph has no Conv, Gemm or MatMul with 256 float32 weights or more that "
                "are constant, and not an input's default"
            )
        largest = self._target.largest_weight
        try:
            self._known = Calibration({}, {}, largest)
            if precision.calibrates:
                self._known = calibrate(loaded, layers, self._feeds, work, largest)
                layers = [layer for layer in layers if layer.input in self._known.ranges]
            ways = {layer: precision.schemes[layer.kind] for layer in layers}
            spec = Recipe(recipe.threads).spec(self._target, "mixes.onnx", UNOPTIMISED)
            model = MixModel(load(), ways, self._known, work, spec)
            self._trials = Trials(model, self._reference, self._searched, self._timer)
        except (OrtError, RuleCrash) as error:
            raise _NoGain(
                f"its layers do not run in {self._precision.name}: {one_line(error)}"
            ) from None
        if (error_alone := self._trials.error({})) > _AIM * self._budget:
            raise _NoGain(f"rounding or random operators alone give an error of {error_alone:.2g}")
        if not self._trials.savings:
            raise _NoGain(f"no layer is faster in {self._precision.name} at the samples' size")
        return [layer for layer in layers if layer in self._trials.savings]

    def _subsets(self, layers: list[Layer]) -> list[list[Layer]]:
        """With and without convolutions, whose own times leave out the changes of layout."""
        matmuls = [layer for layer in layers if layer.kind == MATMULS]
        own, total = (
            sum(max(self._trials.savings[layer].values()) for layer in subset)
            for subset in (matmuls, layers)
        )
        if own > (1 - _MIN_SHARE) * total:
            return [matmuls]
        return [matmuls, layers] if own > _MIN_SHARE * total else [layers]

    def _fastest_within(self, layers: Sequence[Layer], limit: float) -> Mix:
        trials = self._trials
        fastest = {layer: next(iter(trials.savings[layer])) for layer in layers}
        if trials.error(fastest) <= limit:
            return fastest
        mixes = ladder(trials.trades(layers, self._budget, self._seconds))
        return mixes[bisect.bisect_right(mixes, limit, lo=1, key=trials.error) - 1]

    def _climb(self, layers: Sequence[Layer], best: Candidate) -> Candidate:
        limit = _AIM * self._budget
        mix: Mix = {}
        for _ in range(_MAX_BUILDS):
            vetoed, mix = mix, self._fastest_within(layers, limit)
            if not mix or mix == vetoed:
                break
            recipe = self._precision.applied(best.recipe, mix, self._known, self._target)
            candidate = self._builder.attempt([self._portable], recipe)
            record = MixRecord(layers=Counter(mix.values()), rejected=candidate.objection)
            self.record.mixes.append(record)
            if math.isfinite(error := max(candidate.errors, default=math.inf)):
                record.search_error = max(candidate.errors[test] for test in self._searched)
                record.held_out_error = max(candidate.errors[test] for test in self._held_out)
            if record.rejected is None:
                return self._race(best, candidate, mix, record)
            shortfall = self._budget / error if self._budget < error < math.inf else 0.5
            limit = 0.95 * shortfall * min(limit, self._trials.error(mix))
        return best

    def _race(self, best: Candidate, other: Candidate, mix: Mix, record: MixRecord) -> Candidate:
        race = self._timer.race(
            *(self._builder.runner(each, self._feeds) for each in (best, other))
        )
        record.speed_up = round(race.speed_up, 3)
        if not race.is_faster:
            record.rejected = f"it runs {race.speed_up:.2f}x as fast, which is no gain"
            return best
        self.record.error = record.held_out_error
        self.record.speed_up = round(race.speed_up * (self.record.speed_up or 1), 3)
        self.record.layers = {name: mix[layer] for layer in mix for name in layer.outputs}
        measured = f"relative L2 error {record.held_out_error:.2g} on held-out samples"
        reason = f"{self._precision.name}, {measured}, at most {self._budget:g} allowed"
        result = Verification(verdict=APPROXIMATE, reason=reason, samples=len(self._held_out))
        return replace(other, result=result)

    def _why_none(self) -> str:
        if self.record.mixes:
            last = self.record.mixes[-1].rejected
            return f"no mix in {self._precision.name} will do; the last: {last}"
        return f"any layer in {self._precision.name} would exceed an error of {self._budget:g}"
