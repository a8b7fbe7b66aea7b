"""The size of each tensor for given shapes of inputs, and whether data can change it.

Inference knows neither ONNX Runtime's own operators nor sizes that are computed in floats, so what
it leaves open is observed in a run. An observed size counts as known only if no value of an input,
and no random operator, can reach an operand that decides it.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import Dim, Fact, Facts
from graphkiln.analysis.shapes.fact import is_static, of_input
from graphkiln.ir import native, walk
from graphkiln.ir.operators import KERNEL_DOMAINS, MEASURING, REDUCTIONS, is_random

_ALL, _FIRST, _REST = slice(None), slice(1), slice(1, None)
DECIDING = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), _ALL),
    **dict.fromkeys(("ImageDecoder", "MelWeightMatrix", "NonMaxSuppression", "NonZero"), _ALL),
    **dict.fromkeys(("Range", "RemovePadding", "StringNormalizer", "StringSplit"), _ALL),
    **dict.fromkeys(("Tokenizer", "Unique"), _FIRST),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "Compress", "DFT"), _REST),
    **dict.fromkeys(("Expand", "ExpandDims", "Reshape", "Resize", "Slice", "Split"), _REST),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample", *REDUCTIONS), _REST),
    **dict.fromkeys(("Pad", "STFT"), slice(1, None, 2)),
    "MaxUnpool": slice(2, 3),
    "OneHot": slice(1, 2),
}
"""The operands whose values, not only their shapes, decide an operator's sizes."""

_OWN_DOMAINS = KERNEL_DOMAINS | {"ai.onnx.ml"}
# ONNX Runtime's other operators may take a length as an integer tensor.
_TAKE_INDICES = frozenset(
    {"Attention", "EmbedLayerNormalization", "GatherBlockQuantized", "MultiHeadAttention"}
    | {"QAttention", "RotaryEmbedding"}
)
_LENGTH_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


class Sizes:
    """Sizes in the main graph of `model`. `observe` is called only if inference falls short."""

    def __init__(
        self,
        model: ir.Model,
        shapes: Mapping[str, Sequence[int]],
        observe: Callable[[], Mapping[str, Fact]],
    ) -> None:
        defaults = {
            value.name or "": value.const_value.shape.numpy()
            for value in model.graph.inputs
            if value.const_value is not None
        }
        self._model, self._shapes = model, {**defaults, **shapes}
        self._observe = functools.cache(observe)
        self._known = self.facts = self._infer(trust_run=False)
        """What is known, and else what the run showed."""
        made = (value for node in model.graph for value in node.outputs if value.name)
        if not all(map(self.is_known, made)):
            self.facts = self._infer(trust_run=True)

    def is_known(self, value: ir.Value) -> bool:
        """Whether `value` has this size on all inputs of these shapes."""
        return self.known_bytes(value) is not None

    def known_bytes(self, value: ir.Value) -> int | None:
        """Its size, if that is known."""
        return bytes_of(self._known.of(value))

    def likely_bytes(self, value: ir.Value) -> int:
        """Its size as known or as observed; where it is neither, with 1 for each open axis."""
        return likely_bytes(self.facts.of(value))

    def _infer(self, *, trust_run: bool) -> Facts:
        facts = Facts.of_model(self._model, self._shapes)
        data = set(self._model.graph.inputs)  # The tensors whose values differ from run to run.
        named: dict[str, Dim] = {}
        _learn_names(self._model.graph.inputs, facts, named)
        for node in self._model.graph:
            for inner in walk.inside(node):
                if inner.domain == native.DOMAIN:
                    facts.promised[inner] = [_declared(value, named) for value in inner.outputs]
            facts.infer(node)
            if node.domain == native.DOMAIN:  # Inner shapes were declared from inference.
                facts.assume({v: of_input(v) for v in node.outputs if not v.is_graph_output()})
            reads = walk.reads(node)
            is_sized = all(is_static(facts.of(value).shape) for value in reads)
            for value in node.outputs:
                fact = facts.of(value)
                if value.name and not is_static(fact.shape):
                    may_trust = trust_run or (is_sized and not _is_decided_by(node, data, facts))
                    may_trust |= native.HAS_FIXED_SHAPES in node.attributes
                    if may_trust and (seen := self._observe().get(value.name)) is not None:
                        facts.assume({value: seen._replace(dtype=seen.dtype or fact.dtype)})
            _learn_names([v for v in node.outputs if not v.is_graph_output()], facts, named)
            if node.op_type in MEASURING and not node.domain:
                varies = not is_sized
            else:
                varies = not data.isdisjoint(reads) or any(
                    map(is_random, (node, *walk.inside(node)))
                )
            if varies or node.domain not in _OWN_DOMAINS:
                data.update(node.outputs)
        return facts


def _learn_names(values: Sequence[ir.Value], facts: Facts, named: dict[str, Dim]) -> None:
    """In a session graph, the sizes that the outputs of kernels share a name with are equal."""
    for value in values:
        for label, size in zip(value.shape or (), facts.of(value).shape or (), strict=False):
            if isinstance(label, ir.SymbolicDim) and label.value and isinstance(size, int):
                named[str(label)] = size


def _declared(value: ir.Value, named: Mapping[str, Dim]) -> Fact:
    """What is known of a kernel's output in a body, where no run observes it."""
    fact = of_input(value)
    if fact.shape is None or value.shape is None:
        return fact
    pairs = zip(value.shape, fact.shape, strict=True)
    return fact._replace(shape=tuple(named.get(str(label), size) for label, size in pairs))


def _is_decided_by(node: ir.Node, data: set[ir.Value], facts: Facts) -> bool:
    operands: Sequence[ir.Value | None] = ()
    if walk.subgraphs(node) or node.domain not in _OWN_DOMAINS:
        if any(map(is_random, walk.inside(node))):
            return True
        operands = walk.reads(node)
    elif node.domain == native.DOMAIN:
        operands = native.size_lists(node)
    elif node.op_type in DECIDING:
        operands = node.inputs[DECIDING[node.op_type]]
    elif node.domain == "com.microsoft" and node.op_type not in _TAKE_INDICES:
        lengths = (value for value in node.inputs if facts.of(value).dtype in _LENGTH_TYPES)
        operands = () if "MatMul" in node.op_type else list(lengths)
    return not data.isdisjoint(operands)


def bytes_of(fact: Fact) -> int | None:
    """The size of a tensor of numbers whose shape is fixed."""
    is_plain = fact.is_tensor and fact.dtype not in (None, ir.DataType.STRING)
    return likely_bytes(fact) if is_plain and is_static(fact.shape) else None


def likely_shape(fact: Fact) -> tuple[int, ...]:
    """A shape with 1 for each size that is open."""
    return tuple(size if isinstance(size, int) else 1 for size in fact.shape or ())


def likely_bytes(fact: Fact) -> int:
    """The size of a tensor of that shape."""
    dtype = fact.dtype
    bits = 32 if dtype is None or dtype == ir.DataType.STRING else dtype.bitwidth
    return (math.prod(likely_shape(fact)) * bits + 7) // 8
