"""Apply the options that change a model's interface or opset, before any rule runs."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.annotate import Annotator
from graphkiln.errors import Code, GraphkilnError, explaining, invalid_options, suggest
from graphkiln.ir import converter, protos, walk
from graphkiln.ir.inline import inline
from graphkiln.ir.load import Loaded, from_proto, load
from graphkiln.ir.operators import constant
from graphkiln.ir.save import save, to_proto
from graphkiln.ir.validate import GraphError
from graphkiln.ort import kernels
from graphkiln.rewrite import legacy

_FLOAT_OR_UNKNOWN = ir.DataType.FLOAT, None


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
            _resize(value, {axis: size for axis, size in enumerate(sizes) if size >= 0}, len(sizes))
            default = value.const_value
            if default is not None and not fits(value.shape, default.shape.numpy()):
                raise invalid_options(
                    f"input_shapes: the default of {value.name!r} has another shape"
                )
    emptied = [name for name, sizes in shapes.items() if 0 in sizes]
    if emptied and _has_nothing_to_compute(model):
        raise invalid_options(
            f"input_shapes: {spell_shape(shapes[emptied[0]])} fixes {emptied[0]!r} as empty, which "
            "leaves the model nothing to compute; -1, not 0, leaves an axis as it is"
        )


def _resize(value: ir.Value, sizes: Mapping[int, int | None], rank: int) -> None:
    """Change some axes of a declared shape. Each keeps its denotation."""
    value.shape = ir.Shape([None] * rank) if value.shape is None else value.shape.copy()
    for axis, size in sizes.items():
        value.shape[axis] = size


def _has_nothing_to_compute(model: ir.Model) -> bool:
    """An empty input beside others has its uses, as the past of a decoder's first step."""
    facts = Facts.inferred(model)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return all(0 in (value.shape or ()) for value in inputs) or all(
        0 in (facts.of(value).shape or ()) for value in model.graph.outputs
    )


def _zeros(value: ir.Value) -> list[int]:
    return [
        axis for axis, size in enumerate(value.shape or ()) if isinstance(size, int) and not size
    ]


def declared_zeros(graph: ir.Graph, shapes: Mapping[str, Sequence[int]] = {}) -> str | None:
    """Explain the first input whose sizes of 0 seem meant as dynamic, unless `shapes` sets them.

    One empty axis after the first, with outputs that are not empty, is taken at its word.
    """
    is_output_empty = any(map(_zeros, graph.outputs))
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    for value in inputs:
        if value.shape is None or not (zeros := _zeros(value)) or value.name in shapes:
            continue
        if is_output_empty or len(zeros) > 1 or zeros == [0] or all(map(_zeros, inputs)):
            free = ",".join(str(n) if isinstance(n, int) and n > 0 else "-1" for n in value.shape)
            return (
                f"input {value.name!r} is declared as {spell_shape(value.shape)}: old exporters "
                "write 0 for a dynamic size, but ONNX Runtime then takes only empty tensors; "
                f"the input shape {value.name}:{free} makes those zeros dynamic"
            )
    return None


def free_zeros(loaded: Loaded, shapes: Mapping[str, Sequence[int]], work: Path) -> Loaded:
    """Make an input's declared zeros dynamic, if `shapes` gives another size for one of them.

    ONNX Runtime would hold the original to its zeros, so a copy in `work` takes its place.
    """
    graph = loaded.model.graph
    freed = [
        value
        for value in graph.inputs
        if len(sizes := shapes.get(value.name or "", ())) == len(value.shape or ())
        and any(sizes[axis] for axis in _zeros(value))
    ]
    if not freed:
        return loaded
    inner = (value for each in walk.graphs(graph) for value in each.outputs)
    for value in (*freed, *inner):
        if value.shape is not None:
            _resize(value, dict.fromkeys(_zeros(value)), len(value.shape))
    copy = Path(tempfile.mkdtemp(dir=work), loaded.path.name).with_suffix(".onnx")
    save(loaded.model, copy, external=bool(loaded.data_files))
    return replace(load(copy, work), is_trainable=loaded.is_trainable)


def declare_fixed_outputs(facts: Facts) -> None:
    """Write the sizes of the model's outputs that are now fixed."""
    for value in facts.model.graph.outputs:
        known = facts.of(value).shape
        if known is not None and value.shape is not None and len(known) == len(value.shape):
            fixed = {axis: size for axis, size in enumerate(known) if isinstance(size, int)}
            _resize(value, fixed, len(known))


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


def _would_change(node: ir.Node, current: int, opset: int) -> str | None:
    """How onnx's converter would change the meaning of a standard node, if it would."""
    match node.op_type:
        case "Resize" if current < 11 <= opset:
            # At opset 10, ONNX Runtime's nearest Resize rounds up where it shrinks, else down.
            scales = constant(node.inputs[-1])
            may_shrink = scales is None or (scales.numpy() < 1).any()
            if may_shrink and node.attributes.get_string("mode", "nearest") == "nearest":
                return "would pick other elements wherever it shrinks an axis"
        case "Dropout" if current < 12 <= opset and any(map(walk.is_read, node.outputs[1:])):
            return "would give another mask"
        case "GroupNormalization" if current < 21 <= opset:
            return "has a scale for each group, and would need one for each channel"
        case "Scan" if current < 9 <= opset:
            return "would lose its batch axis"
    return None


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
    """Convert the model to a newer `opset`. Without one, check that its own can be run."""
    model, name = loaded.model, loaded.path.name
    current = model.opset_imports.get("")
    if opset is None and legacy.needs_reshape_upgrade(model):
        opset = legacy.FIRST_MODERN_OPSET
    if opset is None or opset == current or current is None:
        if (node := legacy.first_legacy_node(model)) is not None:
            raise GraphkilnError(
                Code.UNSUPPORTED_MODEL,
                f"{name}: it uses opset {current}, but ONNX Runtime runs {node.op_type} only from "
                f"opset {kernels.OLDEST_OPSET} on; upgrade it with the `opset` option",
            )
        return loaded
    if not current < opset <= kernels.newest_opset():
        span = f"from the model's own, {current}, to {kernels.newest_opset()}"
        raise invalid_options(f"opset: cannot convert to {opset}; it must be {span}")
    what = f"{name}: cannot convert opset {current} to {opset}"
    for node in walk.model_nodes(model):
        if not node.domain and (change := _would_change(node, current, opset)):
            raise GraphkilnError(Code.UNSUPPORTED_MODEL, f"{what}: {walk.describe(node)} {change}")
    # The converter skips functions, whose bodies must share the model's opset.
    loaded = flatten(loaded)
    if current < legacy.FIRST_MODERN_OPSET:
        loaded = _converted(loaded, legacy.FIRST_MODERN_OPSET - 1, what)
        with explaining(Code.UNSUPPORTED_MODEL, what, GraphError):
            legacy.modernise(loaded.model)
    if current < 11 <= opset and (mistyped := _first_mistyped(loaded.model)) is not None:
        cause = "would get float32 constants beside data of another type"
        raise GraphkilnError(Code.UNSUPPORTED_MODEL, f"{what}: {walk.describe(mistyped)} {cause}")
    return _converted(loaded, opset, what)


def _first_mistyped(model: ir.Model) -> ir.Node | None:
    """At opset 11 their attributes become inputs. The converter does not always notice the type."""
    nodes = [n for n in walk.model_nodes(model) if n.op_type in ("Clip", "Pad") and not n.domain]
    nodes = [n for n in nodes if n.attributes.get_string("mode", "constant") == "constant"]
    if not nodes:
        return None
    facts = Facts.inferred(model)
    return next((n for n in nodes if facts.of(n.inputs[0]).dtype not in _FLOAT_OR_UNKNOWN), None)


def _converted(loaded: Loaded, opset: int, what: str) -> Loaded:
    model = loaded.model
    proto = to_proto(model)
    with explaining(Code.UNSUPPORTED_MODEL, what, Exception):  # Its errors have many types.
        converted = converter.convert(proto, opset)
    if opset >= 14:
        _let_added_reshapes_be_empty(proto, converted)
    # Only the nodes and their constants are taken: the converter drops or rewrites the rest.
    described = {tensor.name: tensor.doc_string for tensor in proto.graph.initializer}
    for field in ("node", "initializer"):
        proto.graph.ClearField(field)
        getattr(proto.graph, field).extend(getattr(converted.graph, field))
    for tensor in proto.graph.initializer:
        if described.get(tensor.name):
            tensor.doc_string = described[tensor.name]
    del proto.opset_import[:]
    proto.opset_import.extend(converted.opset_import)
    if model.ir_version < 4:  # From IR version 4 on, a listed initializer could be overridden.
        del proto.graph.input[len(model.graph.inputs) :]
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto.ir_version = max(model.ir_version, needed, 4)
    return replace(loaded, model=from_proto(proto, loaded.scratch))
