"""Which nodes of the original hide the work before them, and which tensors would show it."""

from collections import deque
from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import COMPARISONS, MEASURING, RANKINGS, VIEWS, is_random

DISCRETE = COMPARISONS | frozenset(
    {"ArgMax", "ArgMin", "Binarizer", "Ceil", "Floor", "Hardmax", "Mod", "NonMaxSuppression"}
    | {"NonZero", "Round", "Sign", "ThresholdedRelu", "TopK", "TreeEnsemble", "Unique"}
    | {"TreeEnsembleClassifier", "TreeEnsembleRegressor"}
)
"""Operators whose result jumps: it stays the same for most changes, and flips for a tiny one."""

AMPLIFYING = frozenset({"Atan", "Cos", "Exp", "Log", "Reciprocal", "Sin", "Tan"})
"""Operators that can turn a rounding error into a large one."""

_WEIGHTED = ("Attention", "Conv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN", "Tree", "SVM")
_NO_FLOATS = {ir.DataType.BOOL, *(dtype for dtype in ir.DataType if "INT" in dtype.name)}


class Flow:
    """How the values of the inputs flow through the main graph. It keeps none of the model."""

    def __init__(self, model: ir.Model) -> None:
        self.live = {value.name or "" for value in model.graph.inputs}
        """The tensors that depend on the values of inputs, or on random numbers."""
        for node in model.graph:
            reads = () if node.op_type in MEASURING else walk.reads(node)
            if any(v.name in self.live for v in reads) or any(map(is_random, _within(node, model))):
                # Outside of training, a Dropout's mask is all true.
                has_mask = node.op_type == "Dropout" and not is_random(node)
                self.live.update(v.name for v in node.outputs[: 1 if has_mask else None] if v.name)

    def sources(self, node: ir.Node) -> list[ir.Value]:
        """What `node` reads that is live."""
        return [value for value in walk.reads(node) if value.name in self.live]

    def walk_up(
        self, starts: Iterable[ir.Value], stops: Callable[[ir.Value], bool] = lambda _: False
    ) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes before `starts`, nearest first, and the tensors where the walk `stops`."""
        pending = deque(dict.fromkeys(starts))
        seen, nodes, ends = set(pending), dict[ir.Node, None](), []
        while pending:
            value = pending.popleft()
            if (node := value.producer()) is not None and stops(value):
                ends.append(value)
            elif node is not None:
                nodes[node] = None
                new = [each for each in dict.fromkeys(self.sources(node)) if each not in seen]
                pending += new
                seen.update(new)
        return list(nodes), ends

    def before(self, outputs: Iterable[ir.Value], kinds: Collection[str]) -> list[ir.Value]:
        """The computed tensors that operators of these kinds read on the way to `outputs`."""
        nodes = (node for node in self.walk_up(outputs)[0] if is_one_of(node, kinds))
        return [v for v in dict.fromkeys(v for n in nodes for v in self.sources(n)) if v.producer()]


def is_one_of(node: ir.Node, kinds: Collection[str]) -> bool:
    """Whether `node`, or a node inside it, is of these kinds. A cast to integers is a Floor."""
    for each in (node, *walk.inside(node)):
        to = each.attributes.get("to")
        rounds = each.op_type == "Cast" and to is not None and to.value in _NO_FLOATS
        if ("Floor" if rounds else each.op_type) in kinds:
            return True
    return False


def is_read_exactly(value: ir.Value) -> bool:
    """Whether noise must leave a cut at `value` alone, as no rounding comes between it and a jump.

    Where arithmetic reads it too, the noise must show how far that can move. But a ranking would
    lose its near ties.
    """
    consumers = list(value.consumers())
    is_ranked = any(is_one_of(node, RANKINGS) for node in consumers)
    return is_ranked or all(is_one_of(node, DISCRETE | AMPLIFYING) for node in consumers)


def has_weights(node: ir.Node, model: ir.Model) -> bool:
    """Whether it does work that few values cannot vouch for, such as a matmul's."""
    return any(part in each.op_type for each in _within(node, model) for part in _WEIGHTED)


def _within(node: ir.Node, model: ir.Model) -> list[ir.Node]:
    """`node`, and all that runs for it in subgraphs and functions."""
    found, called = [node, *walk.inside(node)], set()
    for each in found if model.functions else ():
        if (key := each.op_identifier()) in model.functions and key not in called:
            called.add(key)
            found += walk.nodes(model.functions[key].graph)
    return found


def is_squashed(value: ir.Value) -> bool:
    """Whether `value` is what a Sigmoid gives, perhaps in another order."""
    while (node := value.producer()) is not None and node.op_type in (
        *VIEWS,
        "Identity",
        "Transpose",
    ):
        value = node.inputs[0] or value
    return node is not None and node.op_type == "Sigmoid"
