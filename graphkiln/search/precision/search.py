"""Find the fastest mix of layers and schemes whose error stays within a budget.

    calibrate -> try each scheme in each layer -> the ladder of mixes -> its highest rung within
    the budget -> build that mix -> held-out samples -> race the full-precision session

The last third of the samples is held out. They have no say in the ranges, the trials or the ladder.
They can only veto a mix, and the search then aims lower.
"""

import bisect
import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln.backend import lowering
from graphkiln.errors import one_line
from graphkiln.ir.load import Loaded
from graphkiln.options import Options
from graphkiln.report import APPROXIMATE, MixRecord, Precision, Verification
from graphkiln.rewrite.trace import Trace
from graphkiln.search import timing
from graphkiln.search.candidates import Candidate, Workshop
from graphkiln.search.precision import schemes
from graphkiln.search.precision.layers import MATMULS, Layer, calibrate, find_layers
from graphkiln.search.precision.mix_model import MixModel
from graphkiln.search.precision.mixes import ladder
from graphkiln.search.precision.schemes import SCHEMES, Mix
from graphkiln.search.precision.trials import Trials

# The share of the budget that the search aims for, since other inputs come out a little worse.
_AIM = 0.9
_MAX_BUILDS = 4
# A kind of layer with less than this share of all savings is worth no search of its own.
_MIN_SHARE = 0.03


class _NoGain(Exception):
    """Why the session keeps its precision."""


class Search:
    """Improves on a verified candidate, whose folder ends up with the winner's session."""

    def __init__(self, workshop: Workshop, portable: Path, options: Options) -> None:
        assert workshop.reference is not None
        assert options.precision is not None
        assert options.max_error is not None
        self._workshop, self._reference, self._portable = workshop, workshop.reference, portable
        self._precision, self._budget = options.precision, options.max_error
        self._seconds = options.tune_seconds / 2
        self._work = Path(tempfile.mkdtemp(dir=workshop.builder.work))
        tests = [*filter(self._reference.shows_errors, range(self._reference.samples))]
        cut = len(tests) - max(1, len(tests) // 3)
        self._searched, self._held_out = tests[:cut], tests[cut:]
        self._feeds = [self._reference.feeds[test] for test in self._searched]
        self.record = Precision(
            requested=self._precision,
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
            layers = self._prepare(full.recipe.off)
            best = full
            for subset in self._subsets(layers):
                best = self._climb(subset, best)
            if best is full:
                raise _NoGain(self._why_none())
            return best
        except _NoGain as cause:
            self.record.reason = str(cause)
            return full
        finally:
            shutil.rmtree(self._work)

    def _prepare(self, off: Collection[str]) -> list[Layer]:
        """Calibrate, set up the trials, and return the layers that a scheme speeds up."""

        def load() -> Loaded:
            return lowering.open_graph(self._portable, self._work, Trace(off))

        builder, loaded = self._workshop.builder, load()
        if not (layers := find_layers(loaded.model)):
            raise _NoGain(
                "its main graph has no Conv, Gemm or MatMul with 256 float32 weights or more that "
                "are constant, and not an input's default"
            )
        try:
            largest = builder.target.largest_weight
            self._known = calibrate(loaded, layers, self._feeds, self._work, largest)
            table = SCHEMES[self._precision]
            ways = {each: table[each.kind] for each in layers if each.input in self._known.ranges}
            spec = builder.unoptimised("switchboard.onnx")
            board = MixModel(load(), ways, self._known, self._work, spec)
            self._trials = Trials(board, self._reference, self._searched)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise _NoGain(
                f"its layers do not run in {self._precision}: {one_line(error)}"
            ) from None
        if (error_alone := self._trials.error({})) > _AIM * self._budget:
            raise _NoGain(f"rounding or random draws alone give an error of {error_alone:.2g}")
        if not self._trials.savings:
            raise _NoGain(f"no layer is faster in {self._precision} at the samples' size")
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
            rules = schemes.rules(self._precision, mix, self._known)
            recipe = replace(best.recipe, precision=rules)
            candidate = self._workshop.build([self._portable], self._work, recipe)
            record = MixRecord(layers=Counter(mix.values()))
            self.record.mixes.append(record)
            error = self._measure(candidate, record)
            if record.rejected is None:
                return self._race(best, candidate, mix, record)
            shortfall = self._budget / error if math.isfinite(error) else 0.5
            limit = 0.95 * shortfall * min(limit, self._trials.error(mix))
        return best

    def _measure(self, candidate: Candidate, record: MixRecord) -> float:
        """The candidate's error on the worst of all samples."""
        reference = self._reference
        if candidate.objection:
            record.rejected = candidate.objection
            return math.inf
        try:
            if not candidate.specs:
                raise _NoGain(candidate.result.reason)
            session = candidate.open()
            # Generated inputs are no measure of the error, but the session must run on them.
            runs = [session.run(None, feed) for feed in reference.feeds][: reference.samples]
        except Exception as error:
            record.rejected = f"it does not run: {one_line(error)}"
            return math.inf
        errors = [reference.error(*run) for run in enumerate(runs)]
        if not math.isfinite(max(errors)):
            record.rejected = "an output has another shape, or is not finite"
        else:
            record.search_error = max(errors[test] for test in self._searched)
            record.held_out_error = max(errors[test] for test in self._held_out)
            if max(errors) > self._budget:
                sample = errors.index(max(errors)) + 1
                record.rejected = f"its error on sample {sample} is {max(errors):.2g}"
        return max(errors)

    def _race(self, best: Candidate, other: Candidate, mix: Mix, record: MixRecord) -> Candidate:
        race = timing.race(*(each.runner(self._feeds) for each in (best, other)))
        record.speed_up = round(race.speed_up, 3)
        if not race.is_faster:
            record.rejected = f"it runs {race.speed_up:.2f}x as fast, which is no gain"
            return best
        other.move_to(best.folder)
        needs = list(self._workshop.builder.target.int8_needs)
        other.built.specs = [replace(spec, needs=needs) for spec in other.specs]
        self.record.error = record.held_out_error
        self.record.speed_up = round(race.speed_up * (self.record.speed_up or 1), 3)
        self.record.layers = {name: mix[layer] for layer in mix for name in layer.outputs}
        measured = f"relative L2 error {record.held_out_error:.2g} on held-out samples"
        reason = f"{self._precision}, {measured}, at most {self._budget:g} allowed"
        other.result = Verification(
            verdict=APPROXIMATE, reason=reason, samples=len(self.record.held_out_samples)
        )
        return other

    def _why_none(self) -> str:
        if self.record.mixes:
            return (
                f"no mix in {self._precision} will do; the last: {self.record.mixes[-1].rejected}"
            )
        return f"any layer in {self._precision} would exceed an error of {self._budget:g}"
