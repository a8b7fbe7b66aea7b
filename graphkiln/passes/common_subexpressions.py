"""Compute each thing once, and store each constant once."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from graphkiln.analysis.shapes.fact import is_static
from graphkiln.ir import tensors, walk
from graphkiln.ir.attributes import attribute_key
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import MappedTensor
from graphkiln.rewrite import Editor, exact_sweep

_A = ir.AttributeType
# Max and Min are left out: which of 0.0 and -0.0 they return depends on the order.
_UNORDERED = frozenset({"Add", "And", "Equal", "Mul", "Or", "Xor"})


@exact_sweep
def merge_equal_constants(editor: Editor) -> None:
    """Keep one of several constants with the same type, shape and bits."""
    alike: defaultdict[Hashable, list[ir.Value]] = defaultdict(list)
    for graph in walk.graphs(editor.root):
        for value in graph.initializers.values():
            tensor = constant(value)
            is_inner = walk.is_read(value) and not value.is_graph_output()
            if tensor is not None and is_inner and not _is_zero_point(tensor):
                # Small constants stay in their own subgraph, where shape inference looks for them.
                scope = None if isinstance(tensor, MappedTensor) else graph
                alike[scope, tensors.outline(tensor)].append(value)
    for values in alike.values():
        first_with: dict[Hashable, ir.Value] = {}
        for value in values if len(values) > 1 else ():
            assert value.const_value is not None
            first = first_with.setdefault(tensors.identity(value.const_value), value)
            if first is not value and editor.may_fire(value):
                if first.graph is not None and first.graph not in (value.graph, editor.root):
                    editor.root.register_initializer(first.graph.initializers.pop(first.name or ""))
                editor.replace(value, first)
                editor.release([value])


def _is_zero_point(tensor: ir.TensorProtocol) -> bool:
    """Whether it may be that of signed weights.

    ONNX Runtime makes those unsigned, which keeps their sums exact on an x86 without VNNI, only if
    each has a zero point of its own.
    """
    return tensor.dtype == ir.DataType.INT8 and len(tensor.shape) <= 1


@exact_sweep
def merge_common_subexpressions(editor: Editor) -> None:
    """Keep one of several nodes that compute the same thing, or the same list of sizes."""
    _merge_within(editor, editor.root, ChainMap())


def _merge_within(editor: Editor, graph: ir.Graph, seen: ChainMap[Hashable, ir.Node]) -> None:
    for node in graph:
        if subgraphs := walk.subgraphs(node):
            editor.facts.infer(node)
            for subgraph in subgraphs:
                _merge_within(editor, subgraph, seen.new_child())
            continue
        editor.facts.infer(node)
        if node.op_type in ("Constant", "Identity") or not editor.opset.is_pure(node):
            continue
        key = _sizes_key(editor, node) or _node_key(editor, node)
        first = seen.get(key)
        if first is None or first.graph is None:
            seen[key] = node
        elif editor.may_fire(node.outputs[0]):
            for old, new in zip(node.outputs, first.outputs, strict=True):
                if editor.is_needed(old):
                    editor.replace(old, new)
            editor.remove(node)


def _sizes_key(editor: Editor, node: ir.Node) -> Hashable:
    fact = editor.facts.of(node.outputs[0])
    is_computed = fact.content is not None and not is_static(fact.content)
    return fact if is_computed and len(node.outputs) == 1 else None


def _node_key(editor: Editor, node: ir.Node) -> Hashable:
    operands = tuple(map(_operand_key, node.inputs))
    signature = editor.opset.signature(node)
    assert signature is not None
    attributes = frozenset(
        (name, attribute_key(attribute))
        for name, attribute in node.attributes.items()
        if attribute.type != _A.INT or attribute.value != signature.defaults.get(name)
    )
    is_unordered = node.op_type in _UNORDERED and not node.domain
    outputs = tuple(bool(value.name) for value in node.outputs)
    inputs = frozenset(operands) if is_unordered else operands
    return node.domain, node.op_type, inputs, attributes, outputs


def _operand_key(value: ir.Value | None) -> Hashable:
    tensor = constant(value)
    return value if tensor is None or isinstance(tensor, MappedTensor) else tensors.outline(tensor)
