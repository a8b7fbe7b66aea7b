"""From a user's pattern to the rewrite engine's."""

import itertools

import onnx_ir as ir

from graphkiln.ir.operators import COMMUTATIVE
from graphkiln.pattern_format import data, vocabulary
from graphkiln.rewrite.pattern import (
    Absent,
    Const,
    Maybe,
    Named,
    Number,
    OneOf,
    Op,
    Output,
    Pattern,
    Var,
)


class Translation:
    """`root` is the engine's pattern. Each of the user's names is bound to its tensor."""

    def __init__(self, source: data.Pattern) -> None:
        self._nodes = source.nodes
        self._done: dict[str, Pattern] = {}
        self._operators: dict[str, Op] = {}
        self._counter = itertools.count(1)
        self.leaves: list[str] = []
        """The variables of wildcards and constants."""
        self.root = self._named(source.roots[0])

    def _operand(self, operand: str | float | None) -> Pattern:
        if operand is None:
            return Absent()
        if not isinstance(operand, str):
            return Number(operand)
        if operand == data.ANONYMOUS:
            return self._leaf(Var, f"{operand} {next(self._counter)}")
        name, _, output = operand.partition(":")
        whole = self._named(name)
        return Output(self._operators[name], int(output)) if output and int(output) else whole

    def _leaf(self, kind: type[Var], name: str) -> Var:
        self.leaves.append(name)
        return kind(name)

    def _named(self, name: str) -> Pattern:
        if name not in self._done:
            node = self._nodes.get(name, data.PatternNode())
            dtypes = frozenset(ir.DataType(vocabulary.element_type(each)) for each in node.dtypes)
            whole = Named(name, self._bare(name, node), dtypes, node.shape, node.value)
            self._done[name] = Maybe(whole) if node.optional and not node.op else whole
        return self._done[name]

    def _bare(self, name: str, node: data.PatternNode) -> Pattern:
        if node.one_of:
            return OneOf(tuple(map(self._operand, node.one_of)))
        if not node.op:
            return self._leaf(Const if node.constant or node.value is not None else Var, name)
        inputs = list(node.inputs)
        if len(inputs) == 1 and COMMUTATIVE.issuperset(node.operators):
            inputs.append(data.ANONYMOUS)  # The listed one may then be on either side.
        operands = tuple(map(self._operand, inputs))
        attributes = {key: node.attributes[key] for key in sorted(node.attributes)}
        whole = self._operators[name] = Op(
            frozenset(node.operators),
            operands,
            attributes,
            domain=vocabulary.domain_of(node),
            commutative=True if node.commutative is None and node.op == "Sum" else node.commutative,
        )
        return OneOf((whole, operands[0])) if node.optional else whole
