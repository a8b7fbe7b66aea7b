"""Give each output the metric that the user asked for, and measure errors by those."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphkiln.errors import invalid_options, suggest
from graphkiln.pattern_format.spellings import parse_metrics
from graphkiln.verification import padding
from graphkiln.verification.error import is_comparable, relative_error
from graphkiln.verification.expectation import Test
from graphkiln.verification.hiding import is_squashed
from graphkiln.verification.metrics import KL_OF_SIGMOIDS, METRICS, Metric, Tally
from graphkiln.verification.running import Outputs

L2 = "l2"
_SHOWN = 4


class Yardstick:
    """The metrics of a model's outputs. It keeps nothing of the graph."""

    def __init__(self, entries: Sequence[str], graph: ir.Graph) -> None:
        """`entries` are those of `error_metric`. Raises `invalid_options` for an unknown output."""
        self._asked = parse_metrics(entries)
        self._general = self._asked.pop("", L2)
        self._names = [value.name or "" for value in graph.outputs]
        for name in self._asked:
            if name not in self._names:
                listing = f"the outputs are {', '.join(map(repr, self._names[: 3 * _SHOWN]))}"
                hint = suggest(name, self._names, listing)
                raise invalid_options(f"error_metric: the model has no output {name!r}; {hint}")
        self.metrics = {name: self._asked.get(name, L2) for name in self._names}
        """By output. The metric for all outputs is only here once `fit` has seen their values."""
        self._squashed = {value.name for value in graph.outputs if is_squashed(value)}
        self._masks = padding.find_masks(graph) if entries else []
        self._padded = set[str]()

    def fit(self, tests: Sequence[Test], samples: int) -> None:
        """Choose the metrics for the first `samples` tests, or for all if that is 0.

        Raises `invalid_options` for a metric that would pass any result.
        """
        if not tests:
            return
        # One test's sizes may agree with a mask's by chance.
        self._padded = {n for n in self._names if all(self._is_masked(n, test) for test in tests)}
        judged, data = tests[: samples or None], "samples" if samples else "generated inputs"
        for name, metric in self._asked.items():
            if metric != L2 and (fault := self._misfit(name, metric, judged)):
                message = f"error_metric: {metric} can show no error on the {data}: {fault}"
                raise invalid_options(message)
        if (metric := self._general) == L2:
            return
        faults = {
            name: self._too_deep(name, metric, judged[0]) or self._misfit(name, metric, judged)
            for name in self._names
            if name not in self._asked
        }
        if all(faults.values()):
            causes = "; ".join(map(str, [*faults.values()][:_SHOWN])) or "each has its own"
            raise invalid_options(f"error_metric: {metric} fits no output on the {data}: {causes}")
        self.metrics |= {name: metric for name, fault in faults.items() if not fault}

    def can_judge(self, test: Test) -> bool:
        """Whether each of the metrics has something to judge in this test."""
        chosen = ((name, metric) for name, metric in self.metrics.items() if metric != L2)
        return not any(self._misfit(name, metric, [test]) for name, metric in chosen)

    def errors(self, runs: Iterable[tuple[Test, Outputs]]) -> dict[str, float]:
        """Each output's error over these tests, which come with another model's outputs."""
        tallies: dict[str, list[Tally]] = {name: [] for name in self._names}
        for test, outputs in runs:
            if len(outputs) != len(self._names):
                return dict.fromkeys(self._names, math.inf)
            for name, got in zip(self._names, outputs, strict=True):
                tallies[name].append(self._tally(name, self.metrics[name], test, got))
        return {name: _total(self.metrics[name], each) for name, each in tallies.items()}

    def counted_cases(self, tests: Sequence[Test]) -> dict[str, int]:
        """For each output whose metric is a share of rows or of pairs: how many there are."""
        return {
            name: sum(self._tally(name, metric, t, self._expected(name, t)).cases for t in tests)
            for name, metric in self.metrics.items()
            if metric != L2 and METRICS[metric].is_pooled
        }

    def _expected(self, name: str, test: Test) -> Any:
        return test.expected[self._names.index(name)]

    def _is_masked(self, name: str, test: Test) -> bool:
        shape = getattr(self._expected(name, test), "shape", ())
        return bool(padding.masks_over(self._masks, test.feed, shape))

    def _metric(self, name: str, metric: str) -> Metric:
        return KL_OF_SIGMOIDS if metric == "kl" and name in self._squashed else METRICS[metric]

    def _too_deep(self, name: str, metric: str, test: Test) -> str | None:
        axes = getattr(self._expected(name, test), "ndim", 0)
        if axes <= METRICS[metric].max_axes:
            return None
        return f"{name!r} has {axes} axes, so it takes {name}:{metric}"

    def _misfit(self, name: str, metric: str, tests: Sequence[Test]) -> str | None:
        first = self._expected(name, tests[0])
        if not is_floats(first):
            return f"{name!r} is not a tensor of floats"
        if any(self._tally(name, metric, t, self._expected(name, t)).cases for t in tests):
            return None
        needs = self._metric(name, metric).needs
        return f"{name!r} has the shape {list(first.shape)}, and {metric} needs {needs}"

    def _tally(self, name: str, metric: str, test: Test, got: Any) -> Tally:
        want = self._expected(name, test)
        if metric == L2 or not is_floats(want):
            return Tally(relative_error([want], [got]), 1)
        if not isinstance(got, np.ndarray) or not is_comparable(want, got):
            return Tally(math.inf, 1)
        if not want.size:
            return Tally(0, 0)
        masks = self._masks if name in self._padded else []
        real = padding.real_positions(masks, test.feed, want.shape)
        want, got = (np.atleast_1d(each).astype(np.float64) for each in (want, got))
        with np.errstate(all="ignore"):
            return self._metric(name, metric).measure(want, got, real)


def is_floats(value: Any) -> bool:
    """Whether an output is a tensor of floats, of any width."""
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def _total(metric: str, tallies: Sequence[Tally]) -> float:
    counted = [each for each in tallies if each.cases]
    if counted and metric != L2 and METRICS[metric].is_pooled:
        return sum(each.amount for each in counted) / sum(each.cases for each in counted)
    return max((each.amount / each.cases for each in counted), default=0.0)
