"""What each scheme saves and costs in each layer, on the samples that are not held out."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from graphkiln.ort.session import OrtError
from graphkiln.search.precision.layers import Layer
from graphkiln.search.precision.mix_model import FULL, MixModel
from graphkiln.search.precision.mixes import Trade
from graphkiln.search.precision.precisions import Mix
from graphkiln.search.timing import Timer
from graphkiln.verification.reference import Reference

# A scheme that saves less of a layer's time is not worth any error.
_MIN_SAVING = 0.1
_RUNS_PER_LAYER = 3


class Trials:
    """Runs mixes on the samples with the indices `tests`, each mix once."""

    def __init__(
        self, model: MixModel, reference: Reference, tests: Sequence[int], timer: Timer
    ) -> None:
        self._model, self._reference = model, reference
        self._feeds = {test: reference.feeds[test] for test in tests}
        self._errors: dict[frozenset[tuple[Layer, str]], float] = {}
        self._run_seconds = 0.0
        self.savings: dict[Layer, dict[str, float]] = defaultdict(dict)
        """The seconds that each useful scheme saves, the fastest first."""
        seconds = model.seconds(
            max(self._feeds.values(), key=lambda f: sum(map(np.size, f.values()))), timer
        )
        for (layer, name), spent in sorted(seconds.items(), key=lambda entry: entry[1]):
            if spent < (1 - _MIN_SAVING) * seconds.get((layer, FULL), 0):
                self.savings[layer][name] = seconds[layer, FULL] - spent

    def error(self, mix: Mix) -> float:
        """The error of the worst output on the worst sample."""
        key = frozenset(mix.items())
        if key not in self._errors:
            started = time.perf_counter()
            try:
                runs = {test: self._model.run(mix, feed) for test, feed in self._feeds.items()}
            except OrtError:  # A size that is computed from floats may have changed.
                return math.inf
            self._errors[key] = max(self._reference.error(*run) for run in runs.items())
            self._run_seconds = time.perf_counter() - started
        return self._errors[key]

    def trades(
        self, layers: Sequence[Layer], budget: float, seconds: float
    ) -> dict[Layer, list[Trade]]:
        """Try each layer alone; or, if that would take over `seconds`, with others of its shape."""
        negligible = budget**2 / (8 * len(layers))
        together = math.ceil(_RUNS_PER_LAYER * len(layers) * self._run_seconds / seconds)
        found = defaultdict(list)
        for batch in _batches(layers, max(together, 1)):
            for name in dict.fromkeys(name for layer in batch for name in self.savings[layer]):
                mix = {layer: name for layer in batch if name in self.savings[layer]}
                share = self.error(mix) ** 2 / len(mix)
                for layer in mix if math.isfinite(share) else ():
                    found[layer].append(Trade(name, self.savings[layer][name], share))
                if share < negligible and len(mix) == len(batch):
                    break  # The others are slower, and have nothing to improve on.
        return found


def _batches(layers: Sequence[Layer], size: int) -> Iterator[list[Layer]]:
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.shapes].append(layer)
    for group in alike.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))
