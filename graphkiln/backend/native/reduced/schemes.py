"""The ways in which our kernels can multiply, and what each needs of the CPU."""

import enum
from dataclasses import dataclass

from graphkiln.runtime.host import BF16

LINEAR, CONVOLUTION, ATTENTION = "linear", "convolution", "attention"
_ALL_KINDS = frozenset({LINEAR, CONVOLUTION, ATTENTION})
_CONVOLUTIONS = frozenset({CONVOLUTION})


class Numbers(enum.IntEnum):
    """What weights are packed as. These are the `Scheme`s of `c/reduced.h`."""

    ABSENT = 0
    FLOAT32 = enum.auto()
    INT16 = enum.auto()
    BFLOAT16 = enum.auto()
    INT8 = enum.auto()
    INT8_WEIGHTS = enum.auto()
    INT4 = enum.auto()

    def part(self, kind: str) -> int:
        """The most channels that share a scale. Fewer are more exact, and slower.

        Transformers have a few huge channels, each of which costs the rest of its part some bits.
        """
        if kind == ATTENTION or (kind == LINEAR and self == Numbers.INT8):
            return 128
        return {Numbers.INT8_WEIGHTS: 64, Numbers.INT4: 32}.get(self, 256)


@dataclass(frozen=True)
class Scheme:
    """One way to run a layer."""

    name: str
    precision: str
    """The value of the option `precision` that it belongs to."""
    numbers: Numbers
    kinds: frozenset[str] = _ALL_KINDS
    needs: frozenset[str] = frozenset()
    """Features without which a CPU runs it no faster than float32. It is right on any CPU."""
    at_points: Numbers = Numbers.ABSENT
    """What Winograd's method multiplies in, if a convolution may use that."""

    @property
    def is_for_weights(self) -> bool:
        """Whether it is for layers whose time goes into reading their weights."""
        return self.numbers in (Numbers.INT8_WEIGHTS, Numbers.INT4)


FULL = Scheme("full precision", "", Numbers.FLOAT32, at_points=Numbers.FLOAT32)
SCHEMES = {
    each.name: each
    for each in (
        Scheme("int16", "int16", Numbers.INT16),
        Scheme("int16 Winograd", "int16", Numbers.INT16, _CONVOLUTIONS, at_points=Numbers.INT16),
        Scheme("bf16", "bf16", Numbers.BFLOAT16, needs=frozenset({BF16})),
        Scheme("int8", "int8", Numbers.INT8),
        Scheme("int8 Winograd", "int8", Numbers.INT8, _CONVOLUTIONS, at_points=Numbers.INT8),
        Scheme("int8 weights", "int8", Numbers.INT8_WEIGHTS, frozenset({LINEAR})),
        Scheme("int4", "int4", Numbers.INT4, frozenset({LINEAR})),
    )
}
