"""What a model says about its nodes and tensors for other tools, and how that outlasts an edit."""

from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from graphkiln.ir import protos, walk

# Where onnx-ir keeps a tensor's entry in `quantization_annotation`.
_QUANTISATION = "quant_parameter_tensor_names"
_AXES = "graphkiln.axes"


def quantisation_entries(root: ir.Graph) -> Iterator[dict[str, str]]:
    """For each annotated tensor: the names of its scale and its other parameters, by role."""
    values = (value for graph in walk.graphs(root) for value in walk.defined(graph))
    return (value.meta[_QUANTISATION] for value in values if _QUANTISATION in value.meta)


def drop_dangling(proto: onnx.ModelProto) -> None:
    """Remove the quantisation annotations that name a tensor which is gone, or are repeated."""
    graphs = [body for body in protos.bodies(proto) if isinstance(body, onnx.GraphProto)]
    if not any(graph.quantization_annotation for graph in graphs):
        return
    names = {name for graph in graphs for node in graph.node for name in node.output}
    for graph in graphs:
        names.update(each.name for each in graph.input)
        names.update(each.name for each in graph.initializer)
        names.update(each.values.name for each in graph.sparse_initializer)
    for graph in graphs:
        kept = {
            entry.tensor_name: entry
            for entry in graph.quantization_annotation
            if names.issuperset(each.value for each in entry.quant_parameter_tensor_names)
        }
        del graph.quantization_annotation[:]
        graph.quantization_annotation.extend(kept.values())


def forget_shape(value: ir.Value) -> None:
    """Drop the shape that is declared for `value`, but not what its axes denote."""
    if any(meanings := axis_denotations(value)):
        value.meta[_AXES] = meanings
    value.shape = None


def axis_denotations(value: ir.Value) -> Sequence[str | None]:
    """What each axis denotes; empty if nothing was said."""
    if (shape := value.shape) is None:
        return tuple(value.meta.get(_AXES, ()))
    return [shape.get_denotation(axis) for axis in range(len(shape))]


def describe_like(new: ir.Value, old: ir.Value) -> None:
    """Say of `new` what was said of `old`, the same tensor, unless something else is said of it."""
    new.doc_string = new.doc_string or old.doc_string
    for key, text in old.metadata_props.items():
        new.metadata_props.setdefault(key, text)
    if _QUANTISATION in old.meta:
        new.meta.setdefault(_QUANTISATION, old.meta[_QUANTISATION])
    if any(meanings := axis_denotations(old)):
        new.meta.setdefault(_AXES, meanings)
    if new.type is None and new.producer() is not None and old.type and old.type.denotation:
        new.type = old.type


def take_over(new: ir.Value, old: ir.Value) -> None:
    """Say of `new` what was said of `old`, whose name it takes. That comes before its own."""
    new.doc_string = old.doc_string or new.doc_string
    new.metadata_props.update(old.metadata_props)
    if _QUANTISATION in old.meta:
        new.meta[_QUANTISATION] = old.meta[_QUANTISATION]
    describe_like(new, old)


def absorb(heir: ir.Node, gone: ir.Node) -> None:
    """Give `heir` the description of a node whose work it does, where it has none of its own."""
    heir.doc_string = heir.doc_string or gone.doc_string
    for key, text in gone.metadata_props.items():
        heir.metadata_props.setdefault(key, text)
