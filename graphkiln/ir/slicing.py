"""Cut a `ModelProto` into models that, run in order, do what it does. This needs onnx alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import onnx

from graphkiln.ir import protos

Declare = Callable[[str], onnx.ValueInfoProto]

_SPACER = "graphkiln/spacer"
_ZERO = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [], [0])


def cut(
    model: onnx.ModelProto,
    groups: Sequence[Sequence[int]],
    declare: Declare,
    *,
    every_output: bool = False,
) -> Iterator[onnx.ModelProto]:
    """Yield a model for each group of node indices, with the weights and functions that it uses.

    `declare` describes a tensor between two of them. It is asked only as each model is made.
    Inputs that no node reads go to the first model, and outputs that no node makes to the last.
    """
    graph = model.graph
    nodes = [[graph.node[index] for index in group] for group in groups]
    made = [_listed(name for node in each for name in node.output) for each in nodes]
    read = [_listed(name for node in each for name in protos.reads(node)) for each in nodes]
    inputs, outputs = ({each.name: each for each in ends} for ends in (graph.input, graph.output))
    dense = {tensor.name: tensor for tensor in graph.initializer}
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    passed_on = _without(outputs, {name for names in made for name in names})
    read[-1] |= passed_on
    read[0] |= _without(inputs, {name for names in read for name in names})
    needed = [_without(names, own) for names, own in zip(read, made, strict=True)]
    exported = {*outputs, *(name for names in needed for name in names)}
    for index, own in enumerate(nodes):
        piece = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        piece.graph.name = f"{graph.name}/{index}"
        piece.graph.node.extend(own)
        for name in needed[index]:
            if name in dense:
                piece.graph.initializer.append(dense[name])
            elif name in sparse:
                piece.graph.sparse_initializer.append(sparse[name])
            if name in inputs or (name not in dense and name not in sparse):
                piece.graph.input.append(inputs.get(name) or declare(name))
        results = [name for name in made[index] if every_output or name in exported]
        results += passed_on if index == len(nodes) - 1 else ()
        piece.graph.output.extend(outputs.get(n) or declare(n) for n in results or made[index])
        piece.functions.extend(_called(own, functions))
        yield piece


def _listed(names: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(filter(None, names))


def _without(names: Iterable[str], others: Mapping[str, None] | set[str]) -> dict[str, None]:
    return _listed(name for name in names if name not in others)


def _called(
    nodes: Iterable[onnx.NodeProto], functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
) -> Iterable[onnx.FunctionProto]:
    found: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    pending = list(nodes) if functions else []
    while pending:
        node = pending.pop()
        pending += (inner for graph in protos.subgraphs(node) for inner in graph.node)
        if (key := (node.domain, node.op_type, node.overload)) in functions and key not in found:
            found[key] = functions[key]
            pending += functions[key].node
    return found.values()


def separate_random_streams(model: onnx.ModelProto, taken: set[int]) -> None:
    """Keep the model's random numbers apart from those of other models.

    ONNX Runtime seeds a node by its index, so two random operators at the same index of two
    sessions would give equal numbers. Idle nodes move each to an index that is not yet `taken`.
    """
    for number, body in enumerate(protos.bodies(model)):
        nodes, count, spacer = [], 0, f"{_SPACER}/{number}/{len(taken)}"
        for node in body.node:
            is_seeded = any(each.name == "seed" for each in node.attribute)
            if node.op_type in protos.RANDOM_OPERATORS and not is_seeded:
                while count in taken:
                    nodes.append(onnx.helper.make_node("Identity", [spacer], [f"{spacer}/{count}"]))
                    count += 1
                taken.add(count)
            nodes.append(node)
            count += node.op_type != "Constant"  # It becomes a weight before nodes are numbered.
        if len(nodes) > len(body.node):
            source = onnx.helper.make_node("Constant", [], [spacer], value=_ZERO)
            protos.keep_nodes(body, [source, *nodes])


def is_spacer(node: onnx.NodeProto) -> bool:
    """Whether `separate_random_streams` has added it."""
    return node.output[0].startswith(_SPACER)


class Boundary:
    """Declares tensors by type and rank alone: a size that is declared wrong would fail a run."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._types = {
            value.name: value.type for value in graph.value_info if value.type.ByteSize()
        }

    def learn(self, types: Mapping[str, str]) -> None:
        """Take types, as a session spells them, for the tensors that have none."""
        self._types |= {n: parse_type(text) for n, text in types.items() if n not in self._types}

    def declare(self, name: str) -> onnx.ValueInfoProto:
        """What is known of the tensor `name`, which may be nothing."""
        value = onnx.ValueInfoProto(name=name, type=self._types.get(name))
        if value.type.HasField("tensor_type"):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        return value


def parse_type(text: str) -> onnx.TypeProto:
    """Read a type such as `seq(map(int64,tensor(float)))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return onnx.helper.make_sequence_type_proto(parse_type(inner))
    if kind == "optional":
        return onnx.helper.make_optional_type_proto(parse_type(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return onnx.helper.make_map_type_proto(_element_type(key), parse_type(value))
    if kind == "sparse_tensor":
        return onnx.helper.make_sparse_tensor_type_proto(_element_type(inner), None)
    return onnx.helper.make_tensor_type_proto(_element_type(inner or kind), None)


def _element_type(name: str) -> int:
    return int(onnx.TensorProto.DataType.Value(name.upper()))
