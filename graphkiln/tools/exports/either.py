"""One graph that runs the native session if its library is registered, and else the portable graph.

A loader chooses the file, and its user only the options. So the file has to serve both ways. ONNX
Runtime prefers a registered operator to a local function of the same name, and each call of one of
ours has both meanings:

| Call                  | With the library                    | Without it                      |
|-----------------------|-------------------------------------|---------------------------------|
| The If's condition    | Passes `true` on.                   | Negates it, which folds the If. |
| In the `then` branch  | The session's kernels and regions.  | Stubs, which never run.         |
| The `else` branch     | A region that never runs.           | The whole portable graph.       |

So the weights of the other branch are never read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper

from graphkiln.backend import interlocks
from graphkiln.backend.native.regions.operations import Operation
from graphkiln.backend.native.regions.program import write_program
from graphkiln.ir import native, protos, regions

# The first that has functions.
_IR_VERSION = 8
# Before 1.27, ONNX Runtime tells functions apart by name alone. So the library has further names
# for a region, as many as `REGION_ALIASES` in `operators.c`. The condition and `else` take two.
_MAX_STUBS = 62
# Before 1.28, ONNX Runtime cannot fold an If whose branch has a constant of this size in it.
_LEAST_HOISTED_BYTES = 128
_OWN = "graphkiln/"
_BOOL = onnx.TensorProto.BOOL


class _Kind(NamedTuple):
    """Calls that one stub can stand for."""

    op_type: str
    input_count: int
    output_types: tuple[int, ...]


def obstacle(portable: onnx.ModelProto, session: onnx.ModelProto) -> str | None:
    """Why the two cannot be one graph."""
    if interlocks.is_blocked(session):
        return "its session is laid out for one kind of CPU; compile it for cpu:generic"
    ours = _opsets(portable)
    if any(ours.get(domain, version) != version for domain, version in _opsets(session).items()):
        return "its session has another opset than its portable graph"
    stored = {tensor.name for tensor in portable.graph.initializer}
    if portable.graph.sparse_initializer or any(v.name in stored for v in portable.graph.input):
        return "it has sparse weights, or weights that an input can override"
    if not all(
        value.type.HasField("tensor_type")
        for value in (*portable.graph.input, *portable.graph.output)
    ):
        return "it has an input or an output that is no tensor"
    outputs = [value.name for value in portable.graph.output]
    if len({*outputs} - {value.name for value in portable.graph.input}) < len(outputs):
        return "it has an output that is an input too, or is listed twice"
    if sum(kind.op_type == regions.REGION for kind in _calls(session)) > _MAX_STUBS:
        return f"its session has over {_MAX_STUBS} kinds of region"
    return None


def either(portable: onnx.ModelProto, session: onnx.ModelProto) -> onnx.ModelProto:
    """Both are used up."""
    model = onnx.ModelProto(ir_version=max(portable.ir_version, session.ir_version, _IR_VERSION))
    opsets = _opsets(portable) | _opsets(session)
    model.opset_import.extend(helper.make_opsetid(*each) for each in opsets.items())
    model.metadata_props.extend(portable.metadata_props)
    model.functions.extend(portable.functions)
    model.producer_name, model.producer_version = portable.producer_name, portable.producer_version
    graph = model.graph
    graph.name = portable.graph.name
    graph.input.extend(portable.graph.input)
    graph.output.extend(portable.graph.output)

    yes, is_native = f"{_OWN}yes", f"{_OWN}is_native"
    graph.initializer.append(helper.make_tensor(yes, _BOOL, [], [True]))
    graph.value_info.append(helper.make_tensor_value_info(is_native, _BOOL, []))
    question = _passing_on([yes], [is_native])
    _define(model, [question], ["x"], ["y"], [helper.make_node("Not", ["x"], ["y"])])
    branches: dict[str, Any] = {
        "then_branch": _native_branch(model, session),
        "else_branch": _portable_branch(model, portable.graph),
    }
    outputs = [value.name for value in graph.output]
    graph.node.extend(
        [question, helper.make_node("If", [is_native], outputs, f"{_OWN}either", **branches)]
    )
    return model


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {each.domain: each.version for each in model.opset_import}


def _passing_on(inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
    """A region whose every output is its first input."""
    nodes = [helper.make_node("Identity", inputs[:1], [name]) for name in outputs]
    program = write_program(
        nodes, inputs, outputs, lambda node: Operation("Identity", [*node.input])
    )
    return regions.make_node(outputs[0], inputs, outputs, onnx.GraphProto(node=nodes), program)


def _define(
    model: onnx.ModelProto,
    calls: Sequence[onnx.NodeProto],
    inputs: Sequence[str],
    outputs: Sequence[str],
    nodes: Sequence[onnx.NodeProto],
) -> None:
    """Say what `calls`, which are of one kind, mean without the library."""
    if (name := calls[0].op_type) == regions.REGION:
        name += f"_{sum(each.name.startswith(f'{name}_') for each in model.functions)}"
    for call in calls:
        call.op_type = name
    attributes = sorted({attribute.name for call in calls for attribute in call.attribute})
    model.functions.append(
        helper.make_function(
            native.DOMAIN, name, inputs, outputs, nodes, model.opset_import, attributes
        )
    )


def _with_own_outputs(graph: onnx.GraphProto, prefix: str) -> None:
    """Rename the outputs, each of which a node must make."""
    made = {name for node in graph.node for name in node.output}
    names = {value.name: prefix + value.name for value in graph.output if value.name in made}
    for node in graph.node:
        protos.rename(node, names)
    for value in graph.output:
        if value.name not in made:
            graph.node.append(helper.make_node("Identity", [value.name], [prefix + value.name]))
        value.name = prefix + value.name


def _calls(session: onnx.ModelProto) -> dict[_Kind, list[onnx.NodeProto]]:
    calls: dict[_Kind, list[onnx.NodeProto]] = {}
    for graph in (body for body in protos.bodies(session) if isinstance(body, onnx.GraphProto)):
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
        for call in (node for node in graph.node if node.domain == native.DOMAIN):
            kind = _Kind(call.op_type, len(call.input), tuple(types[name] for name in call.output))
            calls.setdefault(kind, []).append(call)
    return calls


def _native_branch(model: onnx.ModelProto, session: onnx.ModelProto) -> onnx.GraphProto:
    for kind, calls in _calls(session).items():
        _stub(model, kind, calls)
    del session.graph.input[:]
    _with_own_outputs(session.graph, f"{_OWN}native/")
    return session.graph


def _stub(model: onnx.ModelProto, kind: _Kind, calls: Sequence[onnx.NodeProto]) -> None:
    """Its outputs have the right types, and shapes that no inference or folding can find out."""
    outputs = [f"y{number}" for number in range(len(kind.output_types))]
    flat = helper.make_tensor("", onnx.TensorProto.INT64, [1], [-1])
    nodes = [
        helper.make_node("RandomUniform", [], ["drawn"], shape=[1]),
        helper.make_node("NonZero", ["drawn"], ["places"]),
        helper.make_node("Constant", [], ["flat"], value=flat),
        helper.make_node("Reshape", ["places", "flat"], ["sizes"]),
        helper.make_node("ConstantOfShape", ["sizes"], ["zeros"]),
    ]
    for name, to in zip(outputs, kind.output_types, strict=True):
        nodes.append(helper.make_node("Cast", ["zeros"], [name], to=to))
    _define(model, calls, [f"x{number}" for number in range(kind.input_count)], outputs, nodes)


def _portable_branch(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.GraphProto:
    weights = [tensor for tensor in graph.initializer if protos.is_external(tensor)]
    inputs = [value.name for value in graph.input] + [tensor.name for tensor in weights]
    arguments, constants = list(inputs), []
    for tensor in (each for each in graph.initializer if not protos.is_external(each)):
        if onnx.numpy_helper.to_array(tensor).nbytes < _LEAST_HOISTED_BYTES:
            constants.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            inputs.append(tensor.name)
            tensor.name = f"{_OWN}portable/{tensor.name}"
            arguments.append(tensor.name)
            model.graph.initializer.append(tensor)
    _with_own_outputs(graph, f"{_OWN}portable/")
    outputs = [value.name for value in graph.output]
    call = _passing_on(arguments, outputs)
    _define(model, [call], inputs, outputs, [*constants, *graph.node])
    return helper.make_graph([call], "portable", [], list(graph.output), weights)
