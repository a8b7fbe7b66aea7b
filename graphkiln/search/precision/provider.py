"""Lower precision by a provider's option, such as TF32: all layers have it, or none."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln.backend.recipe import Recipe
from graphkiln.ir import protos
from graphkiln.ir.read import read_proto
from graphkiln.ort.session import Feed
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.precision.mixer import FULL, Layer, Mix, NoGainError, Times
from graphkiln.search.timing import Timer

_PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
    | {"FusedConv", "FusedMatMul", "MultiHeadAttention"}
)


class ProviderMixer:
    """See `Mixer`. Its one layer is all the products of the model, and each way is a session."""

    def __init__(self, builder: CandidateBuilder, portable: Path, full: Candidate) -> None:
        option = builder.setup.target.inexact_option
        assert option is not None
        nodes = (node for node in protos.nodes(read_proto(portable)) if node.op_type in _PRODUCTS)
        if not (outputs := _first_outputs([node.output for node in nodes])):
            raise NoGainError(f"it has no matmul or convolution for {option.precision}")
        self._builder, self._scheme = builder, option.precision
        self._layer = Layer("products", outputs, None)
        lower = builder.build([portable], replace(full.recipe, inexact=True))
        if lower.built is None:
            raise NoGainError(f"in {option.precision}, {lower.result.reason}")
        self._ways = full, lower
        self._sessions = [builder.open(each) for each in self._ways]

    def run(self, mix: Mix, feed: Feed) -> list[object]:
        """See `Mixer`."""
        return self._sessions[bool(mix)].run(None, feed)

    def times(self, feed: Feed, timer: Timer) -> Times:
        """See `Mixer`. Only their ratio counts, so the unit is a run in full precision."""
        race = timer.race(*(self._builder.runner(each, [feed]) for each in self._ways))
        return Times({(self._layer, FULL): 1, (self._layer, self._scheme): 1 / race.speed_up}, 1)

    def recipe(self, mix: Mix) -> Recipe:
        """See `Mixer`."""
        return self._ways[bool(mix)].recipe


def _first_outputs(outputs: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """A recurrent layer may leave out its first."""
    return tuple(dict.fromkeys(next(filter(None, names), "") for names in outputs))
