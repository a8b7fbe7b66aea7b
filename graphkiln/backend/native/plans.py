"""What is decided about a kernel before it is written."""

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from graphkiln.analysis.exactness import Exactness
from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.convolutions import Schedule
from graphkiln.backend.native.elements import Elements
from graphkiln.backend.native.matmuls import Matmul


class Form(enum.StrEnum):
    """The kinds of kernel. Each is named after its own."""

    NEST = "Loop"
    LINEAR = "Linear"
    MATMUL = "MatMul"
    ATTENTION = "Attention"
    SOFTMAX = "Softmax"
    NORM = "Norm"
    CONVOLUTION = "Conv"
    INTEGER_CONVOLUTION = "IntegerConv"
    QUANTISE = "Quantise"
    POOL = "Pool"
    MEANS = "Means"
    GROUP_NORM = "GroupNorm"


@dataclass
class Plan:
    """The nodes of one kernel. Only the last has consumers outside it."""

    form: str
    nodes: list[ir.Node]
    matmuls: list[Matmul] = field(default_factory=list)
    is_guarded: bool = False
    write: Callable[[Elements], None] | None = None
    """What writes the kernel, unless the editor knows its form."""
    multiplications: int = 0
    """For each element of the output, besides those of `matmuls`."""
    shared: set[ir.Node] = field(default_factory=set)
    """Those of its nodes that other kernels may compute too. They go once nothing reads them."""


@dataclass(frozen=True)
class Site:
    """A graph in which kernels are planned."""

    graph: ir.Graph
    facts: Facts
    exactness: Exactness
    fusable: Collection[ir.Node]
    """The nodes that `Elements` can compute, and that no plan has taken."""
    schedule: Schedule = field(default_factory=Schedule)


Claim = Callable[[Site], list[Plan]]
"""Plans the kernels of one family of operators. It may add `fusable` nodes to them."""
