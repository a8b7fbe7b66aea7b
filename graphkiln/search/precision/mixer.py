"""What the search needs of a session that can run any mix of schemes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from graphkiln.backend.native.reduced import schemes
from graphkiln.backend.recipe import Recipe
from graphkiln.ort.session import Feed
from graphkiln.search.timing import Timer

FULL = schemes.FULL.name
TIMED_RUNS = 3
SIZES_AT_STAKE = (
    "its layers decide the size of an output, which any error can change; compile the part of the "
    "model that comes before the threshold or the rounding"
)


class NoGainError(Exception):
    """Why the session keeps its precision."""


@dataclass(frozen=True)
class Layer:
    """What gets one scheme."""

    kind: str
    outputs: tuple[str, ...]
    """The tensors that its matmuls or its convolution make."""
    shapes: Hashable
    """Those of its weights. If time is short, layers that are alike are tried together."""

    @property
    def name(self) -> str:
        """The first tensor that it makes."""
        return self.outputs[0]


Mix = Mapping[Layer, str]
"""The scheme of each layer that does not keep its precision."""

Way = tuple[Layer, str]
"""A layer, and a scheme or `FULL`."""


@dataclass(frozen=True)
class Times:
    """The seconds of one run."""

    ways: Mapping[Way, float]
    whole: float
    """Of the model in full precision."""
    is_complete: bool = True
    """False if there are layers that the run has not reached."""


class Mixer(Protocol):
    """With one, trying a mix costs a run and not a build."""

    def run(self, mix: Mix, feed: Feed) -> list[object]:
        """The model's outputs. This uses every core."""

    def times(self, feed: Feed, timer: Timer) -> Times:
        """How long each layer takes in each way, on the session's number of threads."""

    def recipe(self, mix: Mix) -> Recipe:
        """The recipe of a session with this mix."""
