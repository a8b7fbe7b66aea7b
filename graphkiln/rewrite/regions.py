"""The part of a main graph between named tensors: keep it alone, or put another graph there."""

import warnings
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import Fact, Facts
from graphkiln.analysis.shapes.annotate import Annotator
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.errors import Code, explaining, invalid_options
from graphkiln.ir import inline, walk
from graphkiln.ir.names import Names
from graphkiln.ir.validate import GraphError, validate
from graphkiln.rewrite import prepare

_REPLACEMENT = "graphkiln.replacement"


def _find(model: ir.Model, names: Sequence[str], what: str) -> list[ir.Value]:
    if len(set(names)) < len(names):
        raise invalid_options(f"{what}: {max(names, key=list(names).count)!r} is given twice")
    return prepare.find_tensors(model, names, what)


def _upstream(
    outputs: Sequence[ir.Value], inputs: Sequence[ir.Value]
) -> tuple[set[ir.Node], set[ir.Value]]:
    """The nodes and the values that `outputs` depend on, short of `inputs`."""
    nodes, values, pending = set(), set(inputs), list(outputs)
    while pending:
        if (value := pending.pop()) not in values:
            values.add(value)
            if (node := value.producer()) is not None and node not in nodes:
                nodes.add(node)
                pending += walk.reads(node)
    return nodes, values


def _detach(value: ir.Value, names: Names) -> None:
    """Leave `value` without a source. Its producer makes another value in its place."""
    graph, node = value.graph, value.producer()
    assert graph is not None
    if node is None:
        graph.initializers.pop(value.name or "", None)
    else:
        inputs = list(node.inputs)
        spare = ir.Value(name=names.fresh("unused"))
        outputs = [spare if each is value else each for each in walk.dissolve(node)]
        copy = ir.Node(
            *(node.domain, node.op_type, inputs, node.attributes.values()),
            overload=node.overload,
            outputs=outputs,
            name=node.name,
        )
        graph.insert_before(node, copy)
        walk.unlink(node)
    value.const_value = None


def _remove(node: ir.Node) -> None:
    for each in (node, *walk.inside(node)):
        walk.dissolve(each)
    walk.unlink(node)


def _drop_unread_constants(graph: ir.Graph, among: set[ir.Value] | None = None) -> None:
    for name, value in list(graph.initializers.items()):
        if not walk.is_read(value) and not value.is_graph_input() and (not among or value in among):
            del graph.initializers[name]


def extract(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Cut `model` down to what makes `outputs` of `inputs`. Both default to the model's."""
    graph = model.graph
    starts = _find(model, inputs, "inputs")
    ends = _find(model, outputs, "outputs") or [*graph.outputs]
    _, needed = _upstream(ends, starts)
    others = [value for value in graph.inputs if value in needed and value not in starts]
    if starts and (missing := [value.name for value in others if not value.is_initializer()]):
        listed = ", ".join(map(repr, missing))
        raise invalid_options(
            f"inputs: the outputs also depend on {listed}; add that, or a tensor after it"
        )
    facts = Facts.inferred(model)
    annotator = Annotator(facts)
    for value in (*starts, *ends):
        is_declared = value.is_graph_input() or value.is_graph_output()
        if not is_declared and (value.shape is None or facts.of(value).shape is not None):
            annotator.declare(value)
        if value.type is None and value in starts:
            raise invalid_options(
                f"inputs: the type of {value.name!r} is not known; start elsewhere"
            )
        if value.type is None or (value.shape is None and isinstance(value.type, ir.TensorType)):
            unknown = f"the {'type' if value.type is None else 'rank'} of {value.name!r} is unknown"
            warnings.warn(f"{unknown}: ONNX Runtime accepts that, onnx's checker not", stacklevel=3)
    names = Names(graph)
    for value in starts:
        if not value.is_graph_input():
            _detach(value, names)
    graph.inputs[:], graph.outputs[:] = [*starts, *others], ends
    nodes, _ = _upstream(ends, starts)
    for node in [node for node in graph if node not in nodes]:
        _remove(node)
    _drop_unread_constants(graph)
    inline.drop_unused_functions(model)


def replace(
    model: ir.Model, other: ir.Model, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> None:
    """Make `outputs` of `inputs` with the graph of `other`, which is used up.

    By default they are the tensors with the names that `other` has for its own.
    """
    graph, body = model.graph, other.graph
    _settle_defaults(graph, body, inputs)
    if outputs is None:
        body.outputs[:] = list(dict.fromkeys(body.outputs))
    own = {"inputs": list(body.inputs), "outputs": list(body.outputs)}
    given = {"inputs": inputs, "outputs": outputs}
    starts, ends = (
        _find(model, [v.name or "" for v in own[what]] if names is None else names, what)
        for what, names in given.items()
    )
    _check_fit(model, other, {"inputs": starts, "outputs": ends}, own)
    for value in ends:
        if value.producer() is None or value in starts:
            raise invalid_options(
                f"outputs: {value.name!r} is an input or a constant, not a result"
            )
    names = Names(graph)
    region, read = _upstream(ends, starts)
    kept = {node for node in graph if node not in region}
    for value in ends:
        _detach(value, names)
    graph.append(ir.Node(_REPLACEMENT, "replacement", starts, outputs=ends, name=""))
    with explaining(Code.INVALID_OPTIONS, "the replacement does not fit", GraphError):
        inline.inline(other)
        function = ir.Function(_REPLACEMENT, "replacement", graph=body, attributes=[])
        model.functions[function.identifier()] = function
        kept.add(graph[-1])
        for node in reversed(list(graph)):  # What else reads a part of the region keeps that part.
            if node not in kept and not any(map(walk.is_read, node.outputs)):
                _remove(node)
        inline.inline(model, lambda each: each is function)
        validate(model)
    _drop_unread_constants(graph, read)
    inline.drop_unused_functions(model)
    if model.ir_version >= 4:
        model.ir_version = max(model.ir_version, other.ir_version)


def _settle_defaults(graph: ir.Graph, body: ir.Graph, given: Sequence[str] | None) -> None:
    """An input of the replacement that has a default is either fed, or becomes a constant."""
    known = {value.name for value in walk.defined(graph)}
    are_all_given = given is not None and len(given) == len(body.inputs)
    for value in [value for value in body.inputs if value.is_initializer()]:
        if are_all_given or (given is None and value.name in known):
            del body.initializers[value.name or ""]
        else:
            body.inputs.remove(value)


def _check_fit(
    model: ir.Model,
    other: ir.Model,
    ours: Mapping[str, Sequence[ir.Value]],
    theirs: Mapping[str, Sequence[ir.Value]],
) -> None:
    outer, inner = Facts.inferred(model), Facts.inferred(other)
    for what in ours:
        if len(ours[what]) != len(theirs[what]):
            counts = f"{len(ours[what])} are given, but the replacement has {len(theirs[what])}"
            raise invalid_options(f"{what}: {counts}")
        for a, b in zip(ours[what], theirs[what], strict=True):
            if _conflict(x := outer.of(a), y := inner.of(b)):
                shown = (
                    f"{a.name!r} is {_spell(x)}, but the replacement's {b.name!r} is {_spell(y)}"
                )
                raise invalid_options(f"{what}: {shown}")


def _conflict(a: Fact, b: Fact) -> bool:
    if a.dtype is not None and b.dtype is not None and a.dtype != b.dtype:
        return True
    if a.shape is None or b.shape is None:
        return False
    sizes = zip(a.shape, b.shape, strict=False)
    return a.rank != b.rank or any(is_static((x, y)) and x != y for x, y in sizes)


def _spell(fact: Fact) -> str:
    return (fact.dtype.name.lower() if fact.dtype else "") + fact.spelled_shape
