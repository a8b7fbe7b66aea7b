"""Recurrent layers with every option, at the sizes at which the kernel changes its ways."""

from dataclasses import dataclass

import numpy as np

from tests.backend.native.libraries import graph
from tests.graphs import normal

BOTH, REVERSE, LINEAR = 'direction="bidirectional"', 'direction="reverse"', "linear_before_reset=1"
# Steps and sequences: each height of a tile, several tiles and tasks, and several windows.
SIZES = (1, 1), (2, 1), (1, 2), (5, 3), (4, 4), (3, 7), (23, 26)


@dataclass(frozen=True)
class Layer:
    operator: str
    units: int
    operands: str = "b h"
    """Those of the optional ones that it has."""
    attributes: tuple[str, ...] = ()
    outputs: str = "y"
    inputs: int = 5
    sizes: tuple[tuple[int, int], ...] = SIZES

    def __str__(self):
        return " ".join([f"{self.operator} {self.units}", self.operands, *self.attributes])

    @property
    def directions(self):
        return 1 + (BOTH in self.attributes)

    def model(self):
        count, rows = self.directions, {"LSTM": 4, "GRU": 3}[self.operator] * self.units
        given, state = self.operands.split(), f"float[{count},?,{self.units}]"
        types = {"lengths": "int32[?]", "h": state, "c": state}
        shapes = {"w": (rows, self.inputs), "r": (rows, self.units)}
        shapes |= {"b": (2 * rows,), "p": (3 * self.units,)}
        weights = {
            name: normal(count, *shape, seed=seed) / np.float32(np.sqrt((*shape, 4)[1]))
            for seed, (name, shape) in enumerate(shapes.items())
            if name in ("w", "r", *given)
        }
        inputs = [f"float[?,?,{self.inputs}] x", *(f"{types[n]} {n}" for n in given if n in types)]
        attributes = ", ".join([f"hidden_size={self.units}", *self.attributes])
        operands = _listed(["b", "lengths", "h", "c", "p"], given)
        results = _listed(["y", "last", "cell"], self.outputs.split())
        body = (
            f"{', '.join(results)} = {self.operator}<{attributes}>(x, w, r, {', '.join(operands)})"
        )
        return graph(", ".join(inputs), body.replace(", )", ")"), self.outputs, **weights)

    def feed(self, steps, batch):
        state = self.directions, batch, self.units
        lengths = np.random.default_rng(batch).integers(0, steps + 1, batch, np.int32)
        arrays = {"lengths": lengths, "h": normal(*state, seed=5), "c": normal(*state, seed=6)}
        given = {name: arrays[name] for name in self.operands.split() if name in arrays}
        return {"x": normal(steps, batch, self.inputs, seed=7), **given}

    def feeds(self):
        return [self.feed(*size) for size in self.sizes]


def _listed(names, given):
    """With empty names for those that are left out, but not after the last."""
    count = max((names.index(name) + 1 for name in given), default=0)
    return [name if name in given else '""' for name in names[:count]]


LAYERS = [
    Layer("LSTM", 17, "b lengths h c p", (BOTH, "clip=0.8"), "y last cell"),
    Layer("LSTM", 1, "", inputs=1),
    Layer("LSTM", 32, "b c", (REVERSE,), "cell"),
    Layer("LSTM", 40, "lengths h p", (REVERSE,), "y last"),
    Layer("LSTM", 128, "b h c", (), "y last cell", inputs=128),
    Layer("LSTM", 200, "b lengths h c", (BOTH,), "y last cell", inputs=170),
    Layer("GRU", 17, "b lengths h", (BOTH, "clip=0.8"), "y last"),
    Layer("GRU", 24, "b lengths h", (BOTH, LINEAR, "clip=0.8"), "y last"),
    Layer("GRU", 3, "", (REVERSE,), "last"),
    Layer("GRU", 48, "h", (LINEAR,), sizes=(*SIZES, (1000, 1))),
    Layer("GRU", 215, "b lengths h", (REVERSE,), "y last"),
    Layer("GRU", 224, "b", (BOTH, LINEAR)),
]
