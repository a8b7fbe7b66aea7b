"""What each scheme saves and costs in each layer, on the inputs that are not held out."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.ort.session import OrtError
from graphkiln.search.precision.ladder import Trade
from graphkiln.search.precision.mixer import FULL, Layer, Mix, Mixer, Way
from graphkiln.search.timing import Timer
from graphkiln.verification.reference import Reference

# A scheme that saves less of a layer's time is not worth any error.
_MIN_SAVING = 0.1
# Nor is one that is coarser than another, unless it saves this much more of that time.
_MIN_FURTHER_SAVING = 0.05
# A scheme that takes no more of the budget in all layers together is not tried in each.
_SLIGHT = 0.3
_MAX_TIMED_TESTS = 4


class Outcome(NamedTuple):
    """What a mix does to the outputs."""

    error: float
    """By the user's metrics."""
    distances: dict[int, float]
    """The relative L2 error on each test. Unlike a metric, it is smooth, and its squares add up."""

    @property
    def distance(self) -> float:
        """That of the worst test."""
        return max(self.distances.values())


class Trials:
    """Runs mixes on the tests with the indices `tests`, each mix once."""

    def __init__(
        self, mixer: Mixer, reference: Reference, tests: Sequence[int], timer: Timer
    ) -> None:
        self._mixer, self._reference, self._tests = mixer, reference, tests
        self._run_seconds = 0.0
        self.outcomes: dict[frozenset[Way], Outcome] = {}
        """Of each mix that was run on all of `tests`."""
        self._seconds: dict[Way, float] = {}
        self._whole = 0.0
        # For a layer that the largest test does not reach, one that does.
        self._reached_by: dict[Layer, int] = {}
        self._time(timer)
        self.savings: dict[Layer, dict[str, float]] = {}
        """The seconds that each useful scheme saves, the fastest first."""
        seconds = self._seconds
        for (layer, name), spent in sorted(seconds.items(), key=lambda entry: entry[1]):
            if spent < (1 - _MIN_SAVING) * seconds.get((layer, FULL), 0):
                self.savings.setdefault(layer, {})[name] = seconds[layer, FULL] - spent

    def _time(self, timer: Timer) -> None:
        """On the largest test, and on others while there are branches that none has taken."""
        feeds = self._reference.feeds
        tests = sorted(self._tests, key=lambda test: -sum(map(np.size, feeds[test].values())))
        for test in tests[:_MAX_TIMED_TESTS]:
            times = self._mixer.times(feeds[test], timer)
            new = {way: spent for way, spent in times.ways.items() if way not in self._seconds}
            self._seconds |= new
            if test == tests[0]:
                self._whole = times.whole
            else:
                found = [layer for layer, name in new if name == FULL]
                self._reached_by |= dict.fromkeys(found, test)
                self._whole += sum(new[layer, FULL] for layer in found)
            if times.is_complete:
                return

    def speed_up(self, mix: Mix) -> float:
        """Over full precision, by the times of the layers."""
        saved = sum(self.savings[layer][name] for layer, name in mix.items())
        return self._whole / max(self._whole - saved, self._whole / 100)

    def measure(self, mix: Mix, tests: Sequence[int]) -> Outcome:
        """Run `mix` on any tests."""
        started = time.perf_counter()
        try:
            runs = {test: self._mixer.run(mix, self._reference.feeds[test]) for test in tests}
        except OrtError:  # A size that is computed from floats may have changed.
            return Outcome(math.inf, dict.fromkeys(tests, math.inf))
        self._run_seconds = (time.perf_counter() - started) / len(tests)
        distances = {test: self._reference.error(test, run) for test, run in runs.items()}
        return Outcome(self._reference.error_over(runs), distances)

    def outcome(self, mix: Mix) -> Outcome:
        """That on the tests of the search."""
        if (key := frozenset(mix.items())) not in self.outcomes:
            self.outcomes[key] = self.measure(mix, self._tests)
        return self.outcomes[key]

    def error(self, mix: Mix) -> float:
        """By the user's metrics."""
        return self.outcome(mix).error

    def everywhere(self, layers: Sequence[Layer]) -> dict[str, Mix]:
        """For each scheme, the mix that has it wherever it is useful."""
        mixes: dict[str, dict[Layer, str]] = defaultdict(dict)
        for layer in layers:
            for name in self.savings[layer]:
                mixes[name][layer] = name
        return dict(mixes)

    def trades(
        self, layers: Sequence[Layer], limit: float, seconds: float
    ) -> dict[Layer, list[Trade]]:
        """Try each layer alone; or, if that would take over `seconds`, with others of its shape."""
        mixes = self.everywhere(layers)
        outcomes = {name: self.outcome(mix) for name, mix in mixes.items()}
        shares = {name: outcomes[name].distance ** 2 / len(mix) for name, mix in mixes.items()}
        found: dict[Layer, list[Trade]] = defaultdict(list)
        doubtful = defaultdict(list)
        for layer in layers:
            for name in self._undominated(layer, shares):
                if outcomes[name].error <= _SLIGHT * limit:
                    found[layer].append(Trade(name, self.savings[layer][name], shares[name]))
                else:
                    doubtful[name].append(layer)
        runs = sum(map(len, doubtful.values()))
        together = max(math.ceil(runs * self._run_seconds / seconds), 1)
        worst = max(self._tests, key=lambda t: sum(o.distances[t] for o in outcomes.values()))
        for name, doubted in doubtful.items():
            for batch in _batches(doubted, together):
                tests = list({self._reached_by.get(layer, worst) for layer in batch})
                total = self.measure(dict.fromkeys(batch, name), tests).distance ** 2
                # Without this, the noise of float32 itself would count once for each layer.
                floor = max(self.outcome({}).distances[test] for test in tests) ** 2
                share = max(total - floor, total / 100) / len(batch)
                for layer in batch if math.isfinite(share) else ():
                    found[layer].append(Trade(name, self.savings[layer][name], share))
        return found

    def _undominated(self, layer: Layer, shares: dict[str, float]) -> Iterator[str]:
        """The layer's schemes that are clearly faster than all the finer ones."""
        margin = _MIN_FURTHER_SAVING * self._seconds[layer, FULL]
        best, savings = -math.inf, self.savings[layer]
        # A scheme that fails in one layer has no share to compare. The slower is then the finer.
        for name in sorted(savings, key=lambda name: (shares[name], savings[name])):
            if savings[name] > best + margin:
                best = savings[name]
                yield name


def _batches(layers: Sequence[Layer], size: int) -> Iterator[list[Layer]]:
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.shapes].append(layer)
    for group in alike.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))
