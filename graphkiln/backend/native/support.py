"""Which nodes our kernels take, and why ONNX Runtime keeps each of the others."""

from collections.abc import Collection

import onnx_ir as ir

from graphkiln.analysis.exactness import Change, Exactness
from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.builder import Builder, DeclinedError
from graphkiln.backend.native.elements import Elements, name_of
from graphkiln.backend.native.elementwise import ON_GRIDS, OPERATORS
from graphkiln.backend.native.images import IMAGE_NORMS, find_images, norm_round
from graphkiln.backend.native.index import Type
from graphkiln.backend.native.movement import MOVEMENTS
from graphkiln.backend.native.nests import GLOBAL_POOLS, REDUCTIONS
from graphkiln.backend.native.quantised.layers import layer_of
from graphkiln.backend.native.quantised.operands import Q
from graphkiln.backend.native.quantised.regions import Region, find_region
from graphkiln.backend.native.resampling import RESAMPLINGS, is_interpolated
from graphkiln.backend.native.rows import NORMS, SOFTMAXES
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import BYTES, TYPES
from graphkiln.backend.native.weights import MATMULS, is_transposed
from graphkiln.backend.native.windows import CONVOLUTIONS, POOLS, WINDOWS, window_of
from graphkiln.ir import walk
from graphkiln.ir.operators import COMPARISONS, MEASURING, VIEWS, constant, is_random, operand

NO_KERNEL = "graphkiln has no kernel for this operator"
_FUSED = "ONNX Runtime fuses it into an integer kernel"
_ARITHMETIC = "it is arithmetic on shapes"

_INTEGER_LAYERS = frozenset({"ConvInteger", "MatMulInteger"})
# For these, our kernels give the bits that ONNX Runtime's give. Others may round in their own way.
_SAME_BITS = frozenset(
    {*MOVEMENTS, *COMPARISONS, "Abs", "Add", "And", "BitwiseAnd", "BitwiseNot", "BitwiseOr"}
    | {"BitwiseXor", "Cast", "Ceil", "Clip", "Div", "Floor", "Identity", "IsInf", "IsNaN", "Max"}
    | {"LeakyRelu", "Min", "Mod", "Mul", "Neg", "Not", "Or", "PRelu", "Reciprocal", "ReduceMax"}
    | {"ReduceMin", "Relu", "Round", "Shrink", "Sign", "Sqrt", "Sub", "ThresholdedRelu", "Where"}
    | {"GlobalMaxPool", "MaxPool", "Xor"}
)
_RANKINGS = frozenset({"ArgMax", "ArgMin", "NonMaxSuppression", "TopK"})
_KEEP_TIES = frozenset({*MOVEMENTS, *VIEWS, "Mul", "Neg", "ReduceMax", "Split", "Sqrt"})
# With fewer columns, most of each vector would be padding.
_MIN_COLUMNS = 4
_MAX_RANK = 8


def obstacles(
    graph: ir.Graph, facts: Facts, exactness: Exactness, *, lifts: bool
) -> dict[ir.Node, str]:
    """For each node of `graph` that must stay with ONNX Runtime, the reason.

    If `lifts`, 1-D convolutions are going to be lifted to 2-D, and so get the blocked layout too.
    """
    region = find_region(graph, facts)
    found = {node: reason for node in graph if (reason := _obstacle(node, facts, region))}
    for reason, nodes in {
        "ONNX Runtime computes it, or its weights, from constants": _of_constants(graph),
        _FUSED: _quantised(graph, facts, region),
        "its result is rounded or compared, so its last digit counts": _before_steps(
            graph, exactness, region
        ),
        "runtimes differ on a NaN in its window, and the model looks for one": [
            node
            for node in graph
            if node.op_type.endswith("MaxPool")
            and exactness.shows(Change.OVERFLOW, node.outputs[0])
        ],
        "its results are ranked, and its last digit makes the ties": _ranked(graph, exactness),
    }.items():
        found.update((node, reason) for node in nodes if node not in found)
    ranks = (3, 4) if lifts else (4,)
    for reason, nodes in _outside_regions(graph, facts, found, ranks, region).items():
        found.update((node, reason) for node in nodes if node not in found)
    for node in graph:
        source = walk.producer(node.inputs[0]) if node.op_type == Q else None
        if source in found and source not in region.layers:
            found.setdefault(node, _FUSED)
    return found


def _obstacle(node: ir.Node, facts: Facts, region: Region) -> str | None:
    name = name_of(node)
    if node in region.declined:
        return region.declined[node]
    if name in ON_GRIDS and node not in region.between:
        return "it does not follow a native quantised convolution, or has more than one scale"
    if walk.subgraphs(node):
        return "it runs subgraphs"
    results = [facts.of(value) for value in node.outputs if value.name]
    if name in MEASURING or (results and all(each.can_hold_content for each in results)):
        return _ARITHMETIC
    tables = OPERATORS, MOVEMENTS, REDUCTIONS, MATMULS, NORMS, SOFTMAXES, WINDOWS, IMAGE_NORMS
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
    computes_bytes = result in BYTES and name in ("Cast", "Concat", "Pad", "Trilu", "Where")
    computes_bytes |= result in BYTES and is_interpolated(node)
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
    try:  # Tried alone, so that a whole group is not lost for its sake.
        if name in MOVEMENTS:
            Elements(Tensors(Builder(), facts)).add(node)
        elif name in WINDOWS:
            window_of(node, facts)
    except DeclinedError as reason:
        return str(reason)
    return None


def _is_large(integers: ir.Value | None) -> bool:
    """Whether they may be beyond 2**24, where floats no longer tell odd from even."""
    tensor = constant(integers)
    return tensor is None or bool((abs(tensor.numpy().astype(float)) > 2**24).any())


def _before_steps(graph: ir.Graph, exactness: Exactness, region: Region) -> list[ir.Node]:
    """`Floor(Log(x) / Log(2))` lands on a step at each power of two, which few inputs show.

    The grid between two quantised layers is no such step: ONNX Runtime's integer kernels miss it by
    one too.
    """

    def is_on_grid(node: ir.Node) -> bool:
        readers = (each.op_type for value in node.outputs for each in walk.consumers(value))
        return node in region.between and (name_of(node) in ON_GRIDS or set(readers) == {Q})

    return [
        node
        for node in graph
        if (name_of(node) not in _SAME_BITS or is_interpolated(node))
        and not is_on_grid(node)
        and any(exactness.shows(Change.ROUNDING, value) for value in node.outputs)
    ]


def _ranked(graph: ir.Graph, exactness: Exactness) -> list[ir.Node]:
    """A detector's background scores are so near 0 that ONNX Runtime's Sigmoid makes many equal."""
    squashing = (node for node in graph if node.op_type in ("Sigmoid", "Tanh"))
    return [node for node in squashing if exactness.reaches(node.outputs[0], _RANKINGS, _KEEP_TIES)]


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


def _quantised(graph: ir.Graph, facts: Facts, region: Region) -> list[ir.Node]:
    """Nodes that work on dequantised values, and those that scale a sum of ONNX Runtime's."""
    nodes: list[ir.Node] = []
    dequantised: set[ir.Value] = set()
    sums: set[ir.Value] = set()
    for node in graph:
        if (layer := layer_of(node, facts)) is not None:
            nodes += layer.nodes  # They get a kernel of their own, or else stay together.
        elif node in region.layers:
            nodes.append(node)
        elif node.op_type == "DequantizeLinear":
            dequantised.update(node.outputs)
        elif node in region.between:
            continue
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


def _outside_regions(
    graph: ir.Graph, facts: Facts, left: Collection[ir.Node], ranks: tuple[int, ...], region: Region
) -> dict[str, list[ir.Node]]:
    """What is quick only on images whose channels are last, and what is so only in blocks."""
    convolutions = {node for node in graph if name_of(node) in CONVOLUTIONS}
    ours = find_images(graph, facts, convolutions.difference(left).union(region.layers))
    theirs = {n for n in convolutions if n in left and facts.of(n.outputs[0]).rank in ranks}
    theirs -= region.layers.keys()
    blocked = find_images(graph, facts, theirs) - ours

    def is_stray(node: ir.Node) -> bool:
        if node.op_type in IMAGE_NORMS:
            return (norm := norm_round(node, facts)) is not None and norm.x not in ours
        is_mirrored = (
            node.op_type == "Pad" and node.attributes.get_string("mode", "constant") != "constant"
        )
        if is_mirrored or node.op_type in RESAMPLINGS:
            is_for_layers = all(
                n in convolutions and n not in left for n in walk.consumers(node.outputs[0])
            )
            if is_for_layers and not node.outputs[0].is_graph_output():
                return False
        needs_images = is_mirrored or node.op_type in (*POOLS, *RESAMPLINGS, *GLOBAL_POOLS)
        is_pooled_whole = node.op_type in GLOBAL_POOLS and node.inputs[0] not in blocked
        return needs_images and node.inputs[0] not in ours and not is_pooled_whole

    return {
        "it lies among convolutions that ONNX Runtime runs, in its blocked layout": [
            node for node in graph if not blocked.isdisjoint(node.outputs)
        ],
        "it is not next to a native convolution, so its channels are not last": [
            node for node in graph if node not in left and is_stray(node)
        ],
    }
