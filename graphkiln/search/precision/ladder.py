"""Order mixes from the most exact to the fastest.

The errors of layers are close to independent, so their squares add up. That makes the choice a
knapsack problem, which is solved for all budgets at once by taking the step that saves the most
time for its error, again and again.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphkiln.search.precision.mixer import Layer, Mix


class Trade(NamedTuple):
    """What one scheme does for one layer, beside full precision."""

    scheme: str
    seconds_saved: float
    squared_error: float


def _steps(trades: Sequence[Trade]) -> Iterator[tuple[float, str]]:
    """Walk along the lower convex hull: each step's error for a second saved, and its scheme."""
    at = Trade("", 0, 0)
    while faster := [each for each in trades if each.seconds_saved > at.seconds_saved]:
        prices = [
            (each.squared_error - at.squared_error) / (each.seconds_saved - at.seconds_saved)
            for each in faster
        ]
        at = faster[prices.index(min(prices))]
        yield min(prices), at.scheme


def ladder(trades: Mapping[Layer, Sequence[Trade]]) -> list[Mix]:
    """Mixes, each of which differs from the one before in one layer. The first is empty."""
    steps = [(price, layer, name) for layer in trades for price, name in _steps(trades[layer])]
    mixes: list[Mix] = [{}]
    for _, layer, name in sorted(steps, key=lambda step: step[0]):
        mixes.append({**mixes[-1], layer: name})
    return mixes
