"""Apply the options that change a model's interface or opset, before any rule runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.annotate import Annotator
from graphkiln.errors import Code, GraphkilnError, explaining, invalid_options, suggest
from graphkiln.ir import protos, walk
from graphkiln.ir.inline import inline
from graphkiln.ir.load import Loaded, from_proto
from graphkiln.ir.operators import constant
from graphkiln.ir.save import to_proto
from graphkiln.ir.validate import GraphError
from graphkiln.ort import kernels


def spell_shape(shape: Sequence[object] | ir.Shape) -> str:
    """Write a declared or actual shape for a message."""
    return "[" + ", ".join("?" if size in (None, -1) else str(size) for size in shape) + "]"


def fits(declared: ir.Shape | None, sizes: Sequence[int]) -> bool:
    """Whether `sizes` has the declared rank and fixed sizes. A size of -1 fits anything."""
    return declared is None or (
        len(declared) == len(sizes)
        and all(
            not isinstance(fixed, int) or -1 in (fixed, size) or fixed == size
            for fixed, size in zip(declared, sizes, strict=True)
        )
    )


def check_shapes(graph: ir.Graph, shapes: Mapping[str, Sequence[int]], option: str) -> None:
    """Raise `invalid_options` unless each of `shapes` fits the input that it names."""
    inputs = {value.name or "": value for value in graph.inputs}
    for name, sizes in shapes.items():
        if name not in inputs:
            hint = suggest(name, inputs, f"the inputs are {', '.join(map(repr, inputs))}")
            raise invalid_options(f"{option}: the model has no input {name!r}; {hint}")
        declared = inputs[name].shape
        if not isinstance(inputs[name].type, ir.TensorType):
            raise invalid_options(f"{option}: input {name!r} is not a tensor")
        if declared is not None and not fits(declared, sizes):
            shown = f"{spell_shape(sizes)} does not fit input {name!r}"
            raise invalid_options(f"{option}: {shown}, which is {spell_shape(declared)}")


def pin_inputs(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Fix sizes of the model's inputs, and those of its outputs that follow from them."""
    if not shapes:
        return
    check_shapes(model.graph, shapes, "input_shapes")
    for value in model.graph.inputs:
        if (sizes := shapes.get(value.name or "")) is not None:
            old = value.shape or [None] * len(sizes)
            value.shape = ir.Shape(o if n < 0 else n for o, n in zip(old, sizes, strict=True))
            default = value.const_value
            if default is not None and not fits(value.shape, default.shape.numpy()):
                raise invalid_options(
                    f"input_shapes: the default of {value.name!r} has another shape"
                )


def declare_fixed_outputs(facts: Facts) -> None:
    """Write the sizes of the model's outputs that are now fixed."""
    for value in facts.model.graph.outputs:
        known = facts.of(value).shape
        if known is not None and value.shape is not None and len(known) == len(value.shape):
            sizes = zip(value.shape, known, strict=True)
            value.shape = ir.Shape(new if isinstance(new, int) else old for old, new in sizes)


def find_tensors(model: ir.Model, names: Sequence[str], option: str) -> list[ir.Value]:
    """The main graph's tensors of these names, raising `invalid_options` if one is not there."""
    values = {value.name or "": value for value in walk.defined(model.graph)}
    for name in names:
        if name not in values:
            graphs = (graph for root in walk.roots(model) for graph in walk.graphs(root))
            if any(value.name == name for graph in graphs for value in walk.defined(graph)):
                raise invalid_options(
                    f"{option}: {name!r} is inside a subgraph or function, out of reach"
                )
            hint = suggest(name, values, "check the name")
            raise invalid_options(f"{option}: there is no tensor {name!r}; {hint}")
    return [values[name] for name in names]


def expose(model: ir.Model, names: Sequence[str]) -> None:
    """Make tensors of the main graph further outputs."""
    if not names:
        return
    graph = model.graph
    facts = Facts.inferred(model)
    annotator = Annotator(facts)
    for value in find_tensors(model, names, "keep"):
        if not value.is_graph_output():
            if not value.is_graph_input():
                annotator.declare(value)
            graph.outputs.append(value)


def flatten(loaded: Loaded, wanted: Callable[[ir.Function], bool] = lambda _: True) -> Loaded:
    """Replace the calls of local functions with their bodies. This uses `loaded` up."""
    if not any(map(wanted, loaded.model.functions.values())):
        return loaded
    what = f"{loaded.path.name}: cannot inline its functions"
    with explaining(Code.UNSUPPORTED_MODEL, what, GraphError):
        inline(loaded.model, wanted)
    # A Constant whose value came from a call can now be an initializer.
    return replace(loaded, model=from_proto(to_proto(loaded.model), loaded.scratch))


def _shrinking_resizes(model: ir.Model) -> Iterator[ir.Node]:
    """At opset 10, ONNX Runtime's nearest Resize rounds up where it shrinks, and down elsewhere."""
    for node in walk.model_nodes(model):
        if node.op_identifier() == ("", "Resize", ""):
            scales = constant(node.inputs[-1])
            may_shrink = scales is None or (scales.numpy() < 1).any()
            if may_shrink and node.attributes.get_string("mode", "nearest") == "nearest":
                yield node


def _let_added_reshapes_be_empty(before: onnx.ModelProto, after: onnx.ModelProto) -> None:
    """The converter flattens round a Softmax, and restores the sizes as if none could be 0."""
    own = {n.output[0] for n in protos.nodes(before) if n.op_type == "Reshape"}
    for body in protos.bodies(after):
        sizes = {node.output[0] for node in body.node if node.op_type == "Shape"}
        for node in body.node:
            is_added = node.op_type == "Reshape" and node.output[0] not in own
            if is_added and node.input[1] in sizes and not node.attribute:
                node.attribute.append(onnx.helper.make_attribute("allowzero", 1))


def upgrade(loaded: Loaded, opset: int | None) -> Loaded:
    """Convert the model to a newer `opset`. Without one, check that its own is new enough."""
    model, name = loaded.model, loaded.path.name
    current = model.opset_imports.get("")
    if opset is None or opset == current or current is None:
        if current is not None and current < kernels.OLDEST_OPSET:
            raise GraphkilnError(
                Code.UNSUPPORTED_MODEL,
                f"{name}: it uses opset {current}, but ONNX Runtime reads opset "
                f"{kernels.OLDEST_OPSET} and later; upgrade it with the `opset` option",
            )
        return loaded
    if not current < opset <= kernels.newest_opset():
        span = f"from the model's own, {current}, to {kernels.newest_opset()}"
        raise invalid_options(f"opset: cannot convert to {opset}; it must be {span}")
    what = f"{name}: cannot convert opset {current} to {opset}"
    if current < 11 <= opset and (node := next(_shrinking_resizes(model), None)):
        reason = f"{walk.describe(node)} would pick other elements wherever it shrinks an axis"
        raise GraphkilnError(Code.UNSUPPORTED_MODEL, f"{what}: {reason}")
    # The converter skips functions, whose bodies must share the model's opset.
    model = flatten(loaded).model
    proto = to_proto(model)
    with explaining(Code.UNSUPPORTED_MODEL, what, Exception):  # Its errors have many types.
        converted = onnx.version_converter.convert_version(proto, opset)
    if opset >= 14:
        _let_added_reshapes_be_empty(proto, converted)
    # Only the nodes and their constants are taken: the converter drops or rewrites the rest.
    for field in ("node", "initializer"):
        proto.graph.ClearField(field)
        getattr(proto.graph, field).extend(getattr(converted.graph, field))
    del proto.opset_import[:]
    proto.opset_import.extend(converted.opset_import)
    if model.ir_version < 4:  # From IR version 4 on, a listed initializer could be overridden.
        del proto.graph.input[len(model.graph.inputs) :]
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto.ir_version = max(model.ir_version, needed, 4)
    return replace(loaded, model=from_proto(proto, loaded.scratch))
