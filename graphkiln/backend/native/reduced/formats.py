"""Which layers get a format in place of their weights: those of a mix, or all for a search."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.output_sizes import deciding_output_sizes
from graphkiln.backend.native.index import Variable
from graphkiln.backend.native.narrow import narrowed_panels, narrowest
from graphkiln.backend.native.reduced import packing
from graphkiln.backend.native.reduced.schemes import LINEAR, Numbers, Scheme
from graphkiln.backend.native.tensors import Tensors
from graphkiln.ir.tensors import Array, Scratch

DIRECT, AT_POINTS = "format", "transformed_format"
"""The members of the library's structs that take a format."""

Weights = Callable[[], Array]


@dataclass(frozen=True)
class Site:
    """A layer that a kernel could run in reduced precision."""

    kind: str
    name: str
    """That of the tensor that its node makes."""
    weights: Mapping[str, Weights]
    """By member: its float32 weights as [..., channel, PANEL]. Attention has none."""
    key: Hashable
    """Sites with one key have the same weights."""

    @classmethod
    def at(cls, kind: str, node: ir.Node, key: Hashable = None, **weights: Weights) -> "Site":
        """The site of a MatMul, Gemm or convolution."""
        return cls(kind, node.outputs[0].name or "", weights, key)

    @property
    def members(self) -> list[str]:
        """Those that it takes a format in."""
        return list(self.weights) or [DIRECT]


class Choice(NamedTuple):
    """How one layer is run."""

    scheme: Scheme
    largest: int
    """The greatest magnitude of a weight in int8."""

    def numbers(self, member: str) -> Numbers:
        """What the weights in `member` are packed as."""
        return self.scheme.numbers if member == DIRECT else self.scheme.at_points

    def packed(self, site: Site, member: str) -> Array:
        """The format for `member`, with its weights."""
        numbers = self.numbers(member)
        if numbers == Numbers.ABSENT or not site.weights:
            return packing.with_format(numbers, numbers.part(site.kind), self.largest)
        weights = site.weights[member]()
        if numbers == Numbers.FLOAT32 and site.kind == LINEAR:
            storage = narrowest(weights, weights[:, 0].size)
            return packing.with_format(numbers, storage, weights=narrowed_panels(weights, storage))
        return packing.packed(weights, numbers, numbers.part(site.kind), self.largest)


class Formats(Protocol):
    """What a kernel's writer asks about each layer."""

    def survey(self, model: ir.Model) -> None:
        """See the model before any kernel stands in it."""

    def of(self, site: Site, tensors: Tensors) -> dict[str, Variable]:
        """The layer's formats by member, or none if it stays as it is."""


@dataclass(frozen=True, eq=False)
class Mixed:
    """Constant formats for the layers of a mix, by name."""

    choices: Mapping[str, Choice]

    def survey(self, model: ir.Model) -> None:
        """The choices are made."""

    def of(self, site: Site, tensors: Tensors) -> dict[str, Variable]:
        """See `Formats`."""
        if (choice := self.choices.get(site.name)) is None:
            return {}
        return {
            member: tensors.packed(
                (site.key, member, choice.scheme), functools.partial(choice.packed, site, member)
            )
            for member in site.members
            if choice.numbers(member) != Numbers.ABSENT
        }


@dataclass(eq=False)
class Open:
    """Every layer's formats are inputs of the graph, so each run can have another mix.

    The sites' weights are kept in `scratch`, since those of the build go when it ends.
    """

    scratch: Scratch
    sites: dict[str, Site] = field(default_factory=dict)
    inputs: dict[tuple[str, str], ir.Value] = field(default_factory=dict)
    """By layer and member."""
    has_spared: bool = False
    """Whether a layer keeps its precision because it decides the size of an output."""
    _deciding: set[str] = field(default_factory=set)

    def survey(self, model: ir.Model) -> None:
        """See `Formats`."""
        self._deciding = deciding_output_sizes(model)

    def of(self, site: Site, tensors: Tensors) -> dict[str, Variable]:
        """See `Formats`."""
        if site.name in self._deciding:
            self.has_spared = True
            return {}
        kept = {member: self.scratch.tensor(make()).numpy for member, make in site.weights.items()}
        if not all(np.isfinite(weights()).all() for weights in kept.values()):
            return {}
        self.sites[site.name] = replace(site, weights=kept, key=None)
        self.inputs |= {(site.name, member): tensors.new_input() for member in site.members}
        return {member: tensors.input(self.inputs[site.name, member]) for member in site.members}
