"""Whether two models are the same graph, whatever their inner names and the order of their nodes.

Both are walked together from their outputs, which pairs their nodes one to one. Nodes that no
output depends on are then paired by what they compute.
"""

from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from graphkiln.ir import composites, tensors, walk
from graphkiln.ir.attributes import FILLINGS, WINDOWED, attribute_key
from graphkiln.ir.operators import Opset, constant

_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def first_difference(a: ir.Model, b: ir.Model) -> str | None:
    """Where the models differ, as early in `a` as that shows; None if they do not."""
    for kind in ("inputs", "outputs"):
        ours, theirs = (getattr(model.graph, kind) for model in (a, b))
        if (names := [v.name for v in ours]) != (others := [v.name for v in theirs]):
            return f"the {kind} are {names} in the first and {others} in the second"
        for x, y in zip(ours, theirs, strict=True):
            if _declared(x) != _declared(y):
                both = f"{_declared(x)} in the first and {_declared(y)} in the second"
                return f"{kind[:-1]} {x.name!r} is {both}"
            if kind == "inputs" and _content(x.const_value) != _content(y.const_value):
                return f"input {x.name!r} has another default"
    pending: list[tuple[ir.Graph, ir.Graph, str]] = [(a.graph, b.graph, "")]
    seen = set()
    for ours, theirs, prefix in pending:
        comparison = _Comparison(a, b, ours, theirs)
        if difference := comparison.run():
            return prefix + difference
        for pair in comparison.functions:
            if pair not in seen:
                seen.add(pair)
                pending.append((pair[0].graph, pair[1].graph, f"in function {pair[0].name!r}, "))
    return None


def _declared(value: ir.Value) -> str:
    sizes = (
        size if isinstance(size, int) else repr(size.value or "?") for size in value.shape or ()
    )
    shape = "" if value.shape is None else f"[{', '.join(map(str, sizes))}]"
    return f"{value.type}{shape} {(value.type and value.type.denotation) or ''}".strip()


def _content(tensor: ir.TensorProtocol | None) -> Hashable:
    return None if tensor is None else tensors.identity(tensor)


def _source(value: ir.Value | None) -> str:
    if value is None or (tensor := constant(value)) is not None:
        return "left out" if value is None else f"the constant {value.name!r}, {_shown(tensor)}"
    node = value.producer()
    return f"the input {value.name!r}" if node is None else f"{value.name!r} from {node.op_type}"


def _shown(tensor: ir.TensorProtocol | None) -> str:
    assert tensor is not None
    head = f"{tensor.dtype.name.lower()}{list(tensor.shape.numpy())}"
    return f"{head} {tensor.numpy().tolist()}" if tensor.size <= 8 else head


class _Side:
    """One model's main graph, or one of its functions."""

    def __init__(self, model: ir.Model, root: ir.Graph) -> None:
        self.model, self.root = model, root
        self.opset = Opset({**model.opset_imports, **root.opset_imports})
        self._contents: dict[ir.Value, Hashable] = {}

    def content(self, value: ir.Value | None) -> Hashable:
        """A key for the data of a constant; None for any other value."""
        if value is not None and value not in self._contents:
            self._contents[value] = _content(constant(value))
        return value and self._contents[value]

    def operator(self, node: ir.Node) -> str:
        """What the node runs. A function's name is an inner name."""
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            tag = function.metadata_props.get(composites.COMPOSITE)
            return "a call of a function" if tag is None else f"the composite {tag!r}"
        version = self.opset.imports.get(node.domain)
        return f"{'.'.join(filter(None, node.op_identifier()))} of opset {version}"

    def attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        """The node's attributes, with a function's defaults and without an operator's."""
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            defaults = {a.name: a for a in function.attributes.values() if a.value is not None}
            # A reference to an attribute that is not set leaves the default in force.
            hidden = {a.name for a in node.attributes.values() if a.is_ref()} & defaults.keys()
            return {**defaults, **node.attributes, **{f"default {n}": defaults[n] for n in hidden}}
        signature = self.opset.signature(node)
        known = {} if signature is None else signature.defaults
        return {
            name: attribute
            for name, attribute in node.attributes.items()
            if name not in known or known[name] != self.opset.attribute(node, name)
            if not _is_implied(node, attribute)
        }


def _is_implied(node: ir.Node, attribute: ir.Attr) -> bool:
    if node.domain or node.op_type not in WINDOWED or attribute.type != ir.AttributeType.INTS:
        return False
    return not attribute.is_ref() and set(attribute.value) == {FILLINGS.get(attribute.name)}


def _operands(node: ir.Node) -> Sequence[ir.Value | None]:
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def _key(attribute: ir.Attr | None) -> Hashable:
    if attribute is None or (attribute.type in _GRAPHS and not attribute.is_ref()):
        return attribute and attribute.type
    return attribute.type, attribute_key(attribute)


class _Comparison:
    def __init__(self, a: ir.Model, b: ir.Model, ours: ir.Graph, theirs: ir.Graph) -> None:
        self.functions: list[tuple[ir.Function, ir.Function]] = []
        self._a, self._b = _Side(a, ours), _Side(b, theirs)
        self._position = {node: index for index, node in enumerate(walk.nodes(ours))}
        self._partner: dict[object, object] = {}
        self._graphs: list[tuple[ir.Graph, ir.Graph]] = []
        self._pending: list[tuple[ir.Node, ir.Node]] = []
        self._differences: list[tuple[int, str]] = []

    def run(self) -> str | None:
        self._enter(self._a.root, self._b.root, len(self._position), "the graph")
        for ours, theirs in self._graphs:
            self._drain()
            if not self._differences:
                self._pair_unread(ours, theirs)
        return min(self._differences, key=lambda each: each[0])[1] if self._differences else None

    def _drain(self) -> None:
        while self._pending:
            self._compare(*self._pending.pop())

    def _pair(self, x: object, y: object) -> None:
        self._partner[x], self._partner[y] = y, x

    def _enter(self, ours: ir.Graph, theirs: ir.Graph, position: int, name: str) -> None:
        if (len(ours.inputs), len(ours.outputs)) != (len(theirs.inputs), len(theirs.outputs)):
            self._differences.append((position, f"{name} has other numbers of inputs or outputs"))
            return
        self._graphs.append((ours, theirs))
        for pair in ((ours, theirs), *zip(ours.inputs, theirs.inputs, strict=True)):
            self._pair(*pair)
        for x, y in zip(ours.outputs, theirs.outputs, strict=True):
            self._follow(x, y, position, f"output {x.name!r} of {name}")

    def _follow(self, x: ir.Value | None, y: ir.Value | None, position: int, place: str) -> None:
        """Compare two values as far as their producers, which are then pending."""
        ours, theirs = walk.producer(x), walk.producer(y)
        contents = self._a.content(x), self._b.content(y)
        remark = ""
        if x is None or y is None or any(contents):
            is_same = contents[0] == contents[1] and (x is None) == (y is None)
            remark = ", with other data" if all(contents) else ""
        elif ours is None or theirs is None:
            is_same = self._partner.get(x) is y
        elif ours in self._partner or theirs in self._partner:
            is_same = self._partner.get(ours) is theirs and x.index() == y.index()
            remark = ", which is not its counterpart"
        else:
            is_same = x.index() == y.index() and self._partner.get(ours.graph) is theirs.graph
            self._pair(ours, theirs)
            self._pending.append((ours, theirs))
        if not is_same:
            text = f"{place} is {_source(x)} in the first, and {_source(y)} in the second{remark}"
            self._differences.append((position, text))

    def _compare(self, ours: ir.Node, theirs: ir.Node) -> None:
        position, name = self._position[ours], walk.describe(ours)
        for what, x, y in self._features(ours, theirs):
            self._differences.append(
                (position, f"{name}: {what} {x} in the first, {y} in the second")
            )
            break
        else:
            for key, attribute in ours.attributes.items():
                if attribute.type in _GRAPHS and not attribute.is_ref():
                    pair = (
                        [a.value] if a.type == _GRAPHS[0] else a.value
                        for a in (attribute, self._b.attributes(theirs)[key])
                    )
                    for graphs in zip(*pair, strict=False):
                        self._enter(graphs[0], graphs[1], position, f"{key} of {name}")
            if (function := self._a.model.functions.get(ours.op_identifier())) is not None:
                self.functions.append((function, self._b.model.functions[theirs.op_identifier()]))
        for index, (first, second) in enumerate(
            zip(_operands(ours), _operands(theirs), strict=False)
        ):
            self._follow(first, second, position, f"input {index} of {name}")

    def _features(self, ours: ir.Node, theirs: ir.Node) -> Iterator[tuple[str, object, object]]:
        """How two nodes differ in themselves."""
        if (x := self._a.operator(ours)) != (y := self._b.operator(theirs)):
            yield "it is", x, y
        first, second = self._a.attributes(ours), self._b.attributes(theirs)
        for name in sorted({*first, *second}):
            if _key(first.get(name)) != _key(second.get(name)):
                shown = (
                    str(a[name].value)[:80] if name in a else "its default" for a in (first, second)
                )
                yield f"{name} is", next(shown), next(shown)
        counts = ([*map(len, (_operands(n), n.outputs, walk.subgraphs(n)))] for n in (ours, theirs))
        for what, own, other in zip(("inputs", "outputs", "subgraphs"), *counts, strict=True):
            if own != other:
                yield f"the number of its {what} is", own, other

    def _pair_unread(self, ours: ir.Graph, theirs: ir.Graph) -> None:
        first, second = self._unread(self._a, ours), self._unread(self._b, theirs)
        for pair in zip(first, second, strict=False):
            self._pair(*pair)
            self._pending.append(pair)
        for nodes, others, which in ((first, second, "first"), (second, first, "second")):
            if len(nodes) > len(others):
                example = walk.describe(nodes[-1])
                text = f"the {which} has more nodes that nothing reads, such as {example}"
                self._differences.append((-1, text))
        self._drain()

    def _unread(self, side: _Side, graph: ir.Graph) -> list[ir.Node]:
        """The graph's nodes that nothing reads, in an order that depends on what they compute."""
        keys: dict[ir.Node, int] = {}

        def key(value: ir.Value | None) -> Hashable:
            if value is None or side.content(value):
                return side.content(value)
            source = value.producer() or value
            if source in self._partner:
                return id(source if side is self._a else self._partner[source]), value.index()
            return keys.get(source), value.index(), walk.consumer_count(value)  # type: ignore[arg-type]

        left = [
            n for n in graph if n not in self._partner and not any(map(side.content, n.outputs))
        ]
        for node in left:
            attributes = frozenset((name, _key(a)) for name, a in side.attributes(node).items())
            function = side.model.functions.get(node.op_identifier())
            bodies = [*walk.subgraphs(node), *([] if function is None else [function.graph])]
            inner = [
                each.op_type for body in bodies for each in walk.nodes(body) if not each.domain
            ]
            reads = frozenset(map(key, walk.reads(node)))
            operands = tuple(map(key, _operands(node)))
            keys[node] = hash((side.operator(node), attributes, operands, reads, *sorted(inner)))
        return sorted(
            (n for n in left if not any(map(walk.is_read, n.outputs))), key=keys.__getitem__
        )
