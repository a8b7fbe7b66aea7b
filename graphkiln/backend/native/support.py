"""Which nodes our kernels take, and why ONNX Runtime keeps each of the others."""

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.builder import Builder, DeclinedError
from graphkiln.backend.native.elements import Elements, name_of
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.index import Type
from graphkiln.backend.native.matmuls import MATMULS, is_transposed
from graphkiln.backend.native.movement import MOVEMENTS
from graphkiln.backend.native.nests import REDUCTIONS
from graphkiln.backend.native.rows import NORMS, SOFTMAXES
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import TYPES
from graphkiln.ir import walk
from graphkiln.ir.operators import COMPARISONS, MEASURING, VIEWS, constant, is_random, operand

NO_KERNEL = "graphkiln has no kernel for this operator"
_ARITHMETIC = "it is arithmetic on shapes"

# ONNX Runtime keeps the images of these in blocks of channels, also through the nodes between them.
_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool"})
_KEEP_LAYOUT = frozenset({*OPERATORS, "Concat", "Resize", "Upsample", "Pad", "DepthToSpace"})
_INTEGER_LAYERS = frozenset({"ConvInteger", "MatMulInteger"})
# Two right implementations of these differ in the last place.
_APPROXIMATED = frozenset(
    {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Erf", "Exp", "Log", "Pow"}
    | {"Sigmoid", "Sin", "Sinh", "Softplus", "Tan", "Tanh"}
)
_STEPS = COMPARISONS | {"Ceil", "Floor", "Mod", "Round", "Sign"}
# With fewer columns, most of each vector would be padding.
_MIN_COLUMNS = 4
_MAX_RANK = 8


def obstacles(graph: ir.Graph, facts: Facts, *, lifts: bool) -> dict[ir.Node, str]:
    """For each node of `graph` that must stay with ONNX Runtime, the reason.

    If `lifts`, 1-D convolutions are going to be lifted to 2-D, and so get the blocked layout too.
    """
    found = {node: reason for node in graph if (reason := _obstacle(node, facts))}
    for reason, nodes in {
        "ONNX Runtime computes it, or its weights, from constants": _of_constants(graph),
        "ONNX Runtime fuses it into an integer kernel": _quantised(graph),
        "its result is rounded or compared, so its last digit counts": _before_steps(graph, facts),
        "it lies among convolutions, in ONNX Runtime's blocked layout": _blocked(
            graph, facts, (3, 4) if lifts else (4,)
        ),
    }.items():
        found.update((node, reason) for node in nodes if node not in found)
    return found


def _obstacle(node: ir.Node, facts: Facts) -> str | None:
    name = name_of(node)
    if walk.subgraphs(node):
        return "it has subgraphs, in which graphkiln makes no kernels"
    results = [facts.of(value) for value in node.outputs if value.name]
    if name in MEASURING or (results and all(each.can_hold_content for each in results)):
        return _ARITHMETIC
    tables = OPERATORS, MOVEMENTS, REDUCTIONS, MATMULS, NORMS, SOFTMAXES
    is_known = facts.opset.is_plain(node) or facts.opset.signature(node) is None
    if not any(name in table for table in tables) or not is_known:
        return NO_KERNEL
    if node.op_type != "Split" and any(value.name for value in node.outputs[1:]):
        return "graphkiln's kernel does not give its further outputs"
    if node.attributes.get_int("training_mode", 0) or not node.attributes.get_int("spatial", 1):
        return NO_KERNEL
    operands = [facts.of(value) for value in node.inputs if value is not None]
    for fact in (*operands, *results):
        if fact.rank is None or fact.dtype is None or not fact.is_tensor or fact.rank > _MAX_RANK:
            return "the rank or the type of one of its tensors is not known"
        if fact.dtype not in TYPES:
            return f"graphkiln has no kernel for {fact.dtype.name.lower()}"
    first, result = (TYPES[fact.dtype] for fact in (operands[0], results[0]) if fact.dtype)
    allowed = OPERATORS[name].types if name in OPERATORS else [Type.F32]
    computes_bytes = result == Type.U8 and name in ("Cast", "Concat", "Pad", "Trilu", "Where")
    if (name not in MOVEMENTS and first not in allowed) or computes_bytes:
        return "graphkiln has no kernel for this operator on its element type"
    if name == "Pow" and operands[1].dtype != ir.DataType.FLOAT and _is_large(node.inputs[1]):
        return "its exponent is an integer that a float may not hold"
    if name in MATMULS:
        right = operands[1].shape or ()
        if min(operands[0].least_rank, len(right)) < 2:
            return "one of its operands is a vector"
        columns = right[0 if is_transposed(node, 1) else -1]
        if 0 in right or (isinstance(columns, int) and columns < _MIN_COLUMNS):
            return f"its result has fewer than {_MIN_COLUMNS} columns, or its weights are empty"
    if name in MOVEMENTS:  # Tried alone, so that a whole group is not lost for its sake.
        try:
            Elements(Tensors(Builder(), facts)).add(node)
        except DeclinedError as reason:
            return str(reason)
    return None


def _is_large(integers: ir.Value | None) -> bool:
    """Whether they may be beyond 2**24, where floats no longer tell odd from even."""
    tensor = constant(integers)
    return tensor is None or bool((abs(tensor.numpy().astype(float)) > 2**24).any())


def _before_steps(graph: ir.Graph, facts: Facts) -> list[ir.Node]:
    """Approximated functions whose results reach a step through elementwise nodes and movements.

    `Floor(Log(x) / Log(2))` lands on a step at every power of two, which few inputs would show.
    """
    nodes = []
    stepped: set[ir.Value | None] = set()
    for node in reversed(graph):
        name = name_of(node)
        is_reached = not stepped.isdisjoint(node.outputs)
        if is_reached and name in _APPROXIMATED:
            nodes.append(node)
        to = facts.of(node.outputs[0]).dtype if name == "Cast" else None
        is_step = name in _STEPS or (to is not None and not to.is_floating_point())
        if is_step or (is_reached and (name in OPERATORS or name in MOVEMENTS)):
            stepped.update(node.inputs)
    return nodes


def _of_constants(graph: ir.Graph) -> list[ir.Node]:
    """The portable graph leaves such nodes where their results would bloat its file."""
    nodes = []
    computed: set[ir.Value] = set()
    for node in graph:
        reads = walk.reads(node)
        if not is_random(node) and all(v in computed or constant(v) is not None for v in reads):
            computed.update(node.outputs)
            nodes.append(node)
        elif name_of(node) in MATMULS and operand(node, 1) in computed:
            nodes.append(node)
    return nodes


def _quantised(graph: ir.Graph) -> list[ir.Node]:
    """Nodes that work on dequantised values, and those that scale an integer sum."""
    nodes = []
    dequantised: set[ir.Value] = set()
    sums: set[ir.Value] = set()
    for node in graph:
        if node.op_type == "DequantizeLinear":
            dequantised.update(node.outputs)
        elif node.op_type in _INTEGER_LAYERS:
            sums.update(node.outputs)
        elif dequantised.intersection(node.inputs):
            nodes.append(node)
            if node.op_type in (*VIEWS, "Transpose", *MATMULS, "Conv"):
                dequantised.update(node.outputs)
        elif sums.intersection(node.inputs) and node.op_type in ("Add", "Cast", "Mul"):
            # The Mul's other operand is the product of the scales, which belongs to it too.
            scales = (walk.producer(value) for value in node.inputs if node.op_type == "Mul")
            nodes += [node, *filter(None, scales)]
            if node.op_type != "Add":
                sums.update(node.outputs)
    return nodes


def _blocked(graph: ir.Graph, facts: Facts, ranks: tuple[int, ...]) -> list[ir.Node]:
    nodes = []
    images: set[ir.Value] = set()
    for node in graph:
        is_within = name_of(node) in _KEEP_LAYOUT and images.intersection(node.inputs)
        if (name_of(node) in _CONVOLUTIONS or is_within) and facts.of(
            node.outputs[0]
        ).rank in ranks:
            images.update(node.outputs)
            nodes.append(node)
    return nodes
