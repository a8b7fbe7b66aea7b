"""How much rules may add to the constants that a model stores.

Each limit depends on the graph as it is, not on what was done to it, so that a second compile
has no more room than the first one left.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import Array
from graphkiln.rewrite import Editor

# One result may exceed the constants that it frees by this much.
_STEP_BYTES = 32 * 1024
# Once a graph stores this much, a step is also limited to a small share of that.
_SMALL_GRAPH_BYTES = 256 * 1024
_SHARE = 1024
# A constant may give way to this many of its size before they count as growth.
_MAX_COPIES = 4
_MAX_CONSUMERS = 64
_NEGLIGIBLE_BYTES = 256


@dataclass
class Store:
    """The bytes of a graph's constants: counted once a round, and added to in between."""

    total: int

    @property
    def allowance(self) -> int:
        """How much larger than the constants that it frees a result may be."""
        is_small = self.total < _SMALL_GRAPH_BYTES
        return _STEP_BYTES if is_small else min(self.total // _SHARE, _STEP_BYTES)


def store(editor: Editor) -> Store:
    """Count the constants under the editor's graph."""
    values = (value for graph in walk.graphs(editor.root) for value in walk.defined(graph))
    return Store(sum(size_of(value) for value in values if constant(value) is not None))


def size_of(value: ir.Value) -> int:
    """The bytes of a constant."""
    assert value.const_value is not None
    return value.const_value.nbytes


def array_size(array: Array) -> int:
    """The bytes that `array` takes as a constant."""
    return sum(len(text) + 2 for text in array.flat) if array.dtype == np.object_ else array.nbytes


def freed_share(value: ir.Value) -> int:
    """One consumer's share of a constant that will be gone once all its consumers are folded."""
    if size_of(value) < _NEGLIGIBLE_BYTES or value.is_graph_output():
        return 0
    if walk.consumer_count(value) > _MAX_CONSUMERS:
        return 0
    consumers = value.consumers()
    for consumer in consumers:
        if any(each is not None and constant(each) is None for each in consumer.inputs):
            return 0
    return size_of(value) * _MAX_COPIES // max(len(consumers), _MAX_COPIES)


def may_copy(value: ir.Value) -> bool:
    """Whether each consumer of a constant may be given a changed copy of its own."""
    return walk.consumer_count(value) <= _MAX_COPIES or size_of(value) <= _NEGLIGIBLE_BYTES
