"""Find the values in which a small change would show.

`(x / 7) * 1.1` and `x * (1.1 / 7)` differ in the last bit. That is harmless until it reaches a
step: a Floor, a comparison, a tree, or an operator of which we know nothing. There it matters only
if the original promises that bit. It does for elementwise arithmetic, and for sums of what may be
masks or counts. It does not for a sum over learned weights, which every runtime orders in its own
way, so a network's logits keep their fusions in front of an ArgMax.

    x -- Div -- Mul -- Floor          mask -- Conv(ones) -- Equal      x -- Conv(learned) -- ArgMax
         ^^^    ^^^  rounding shows           ^^^^^^^^^^  it shows          it does not

A pass forwards grades each value, and one backwards for each kind of change starts at the operators
that would see it. Both follow branches, loops and functions, taking all calls of one together.
"""

import enum
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.flow import Values, ancestors, copies_of
from graphkiln.analysis.roles import (
    FINITENESS_TESTS,
    INTEGER_LAYERS,
    Role,
    control_operands,
    data_operands,
    role_of,
)
from graphkiln.analysis.shapes import Facts
from graphkiln.ir import walk
from graphkiln.ir.operators import constant, operand


class Change(enum.Flag):
    """The ways in which two forms of one formula may differ in floating point."""

    NOTHING = 0
    ROUNDING = enum.auto()
    """The last bits of a result."""
    OVERFLOW = enum.auto()
    """Which inputs give an infinity or NaN, as when a factor moves in front of a sum."""
    EXACT_ZEROS = enum.auto()
    """A sum of zeros becomes one of terms that cancel, and so a rounding error."""
    SIGN_OF_ZERO = enum.auto()
    ARITHMETIC = ROUNDING | OVERFLOW
    """What any regrouping of a formula changes."""
    ANYTHING = ARITHMETIC | EXACT_ZEROS | SIGN_OF_ZERO


class _Grade(enum.IntEnum):
    """The most that the original promises of any element of a value."""

    NOISY = 0
    ZEROS = 1
    """Some may be exactly zero, and the others are noisy."""
    LEARNED = 2
    """They are exact, but use all their bits, so that a sum of them is noisy."""
    WHOLE = 3
    """They may be counts, whole numbers or simple fractions, of which sums are exact too."""
    MASK = 4
    """They are 0 or 1, so that a matmul with them may only pick rows."""


# A filter that was designed, such as a blur or a cosine transform, has fewer distinct magnitudes.
_MIN_DISTINCT = 16
_SAMPLE = 4096
# A constant up to this size is added to keep a divisor from zero, so the zero still shows.
_EPSILON = 1e-4
_GRADE, _READ_ON = "graphkiln.grade", "graphkiln.read_on"

_SUMS = frozenset({"Add", "Mean", "Sub", "Sum"})
# Exp and Sigmoid are not among these: they turn a zero into 1 or 0.5, which are usual thresholds.
_NONZERO_AT_ZERO = frozenset(
    {"BatchNormalization", "Log", "LogSoftmax", "Reciprocal", "ReduceLogSum", "ReduceLogSumExp"}
    | {"Softmax", "Softplus"}
)
_HALVES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
_NEVER_NEGATIVE_ZERO = frozenset({"Abs", "Cos", "Exp", "Sigmoid", "Softmax", "Softplus"})
_SINGULAR_AT_ZERO = frozenset({"Log", "Reciprocal", "ReduceLogSum", "Sqrt"})


def mark_as_stage(model: ir.Model) -> None:
    """Note that the model's outputs go on to other operators, which count as steps."""
    model.graph.meta[_READ_ON] = True


class Exactness:
    """Which changes would show, for each value of a model as it is now.

    `facts`, if given, tell the types of CastLike nodes.
    """

    def __init__(self, model: ir.Model, facts: Facts | None = None) -> None:
        self._facts = facts
        self._unseen = list(model.graph.outputs) if _READ_ON in model.graph.meta else []
        self._sources: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._roles: dict[ir.Node, Role] = {}
        self._values: set[ir.Value] = set()
        for node in walk.model_nodes(model):
            self._values.update(node.outputs)
            if (copies := copies_of(node, model)) is None:
                self._roles[node] = role_of(node, self._cast_to(node))
                self._unseen += (v for graph in walk.subgraphs(node) for v in graph.outputs)
            for source, target in copies or ():
                if source is not None:
                    self._sources[target].append(source)
        self._grades: dict[ir.Value, _Grade] = {}
        self._showing: dict[Change, set[ir.Value]] = {}
        self._reaching: dict[tuple[frozenset[str], frozenset[str]], set[ir.Value]] = {}
        self._grade_all()
        for kind, (seen, passed) in self._searches().items():
            self._showing[kind] = self._search(seen, passed)

    def shows(self, change: Change, value: ir.Value) -> bool:
        """Whether such a change in a node's output may be seen. It may in one made since."""
        if value not in self._values:
            return bool(change)
        return any(value in self._showing[kind] for kind in change)

    def reaches(self, value: ir.Value, operators: frozenset[str], through: frozenset[str]) -> bool:
        """Whether one of `operators` reads `value`, or what the operators `through` make of it.

        The way may lead into and out of branches, loops and functions.
        """
        if (found := self._reaching.get((operators, through))) is None:
            read = (v for node in self._roles if node.op_type in operators for v in node.inputs)
            found = self._reaching[operators, through] = ancestors(
                read, self._sources, lambda node: node.inputs if node.op_type in through else ()
            )
        return value in found

    def note_replacement(self, old: ir.Value, new: ir.Value, *, is_fresh: bool) -> None:
        """Stay right when the consumers of `old` go over to `new`."""
        if old not in self._values:
            self._values.discard(new)
        elif is_fresh:
            self._values.add(new)
        for values in self._showing.values():
            if old in values:
                values.add(new)

    def _cast_to(self, node: ir.Node) -> int | None:
        if node.op_type == "CastLike" and (like := operand(node, 1)) is not None:
            return (self._facts.of(like).dtype if self._facts else None) or like.dtype
        to = node.attributes.get("to") if node.op_type == "Cast" else None
        return None if to is None or to.is_ref() else to.value

    def _grade(self, value: ir.Value) -> _Grade:
        if (grade := self._grades.get(value)) is not None:
            return grade
        if (tensor := constant(value)) is not None:
            if _GRADE not in value.meta:
                value.meta[_GRADE] = _Grade.LEARNED if _is_learned(tensor) else _Grade.WHOLE
            return _Grade(value.meta[_GRADE])
        if value in self._sources or value.producer() in self._roles:
            return _Grade.NOISY  # Grades only rise, until they settle.
        return _Grade.MASK if value.dtype == ir.DataType.BOOL else _Grade.WHOLE

    def _grade_all(self) -> None:
        targets = defaultdict(list)
        for target, sources in self._sources.items():
            for source in sources:
                targets[source].append(target)
        pending = deque(self._roles)
        queued = set(pending)

        def rise(value: ir.Value, grade: _Grade) -> None:
            copies = [value]
            for each in copies:
                if grade > self._grade(each) and constant(each) is None:
                    self._grades[each] = grade
                    copies += targets.get(each, ())
                    consumers = [n for n in walk.consumers(each) if n in self._roles]
                    pending.extend(n for n in dict.fromkeys(consumers) if n not in queued)
                    queued.update(consumers)

        for source, copies in targets.items():
            for target in copies:
                rise(target, self._grade(source))
        while pending:
            node = pending.popleft()
            queued.discard(node)
            grade = self._result(node, self._roles[node])
            for value in node.outputs:
                rise(value, grade)

    def _result(self, node: ir.Node, role: Role) -> _Grade:
        operands = data_operands(node)
        if role in (Role.STEP, Role.BLIND) or not operands:
            return _Grade.MASK if node.op_type in ("Equal", "OneHot") else _Grade.WHOLE
        grades = list(map(self._grade, operands))
        least = min(*grades, _Grade.WHOLE)
        if role == Role.MOVE:
            return max(grades)
        if role == Role.CLAMP:
            # Among noisy elements, those at a bound are exact.
            given = (g for g, v in zip(grades, operands, strict=True) if constant(v) is None)
            return max(_Grade.LEARNED, *given, least)
        if role == Role.SUM:
            return least if grades[0] >= _Grade.WHOLE else _Grade.NOISY
        if role == Role.LAYER:
            return self._layer_result(node, operands, grades)
        if node.op_type == "DequantizeLinear":
            return _Grade.LEARNED
        if least >= _Grade.LEARNED:
            return least
        computed = [g for g, v in zip(grades, operands, strict=True) if constant(v) is None]
        if node.op_type in _SUMS:  # `mask * image + (1 - mask) * noise` keeps parts of the image.
            return (
                min(max(computed), _Grade.LEARNED) if least and len(computed) > 1 else _Grade.NOISY
            )
        has_zeros = node.op_type == "Relu" or (node.op_type in ("Div", "Mul") and any(computed))
        return _Grade.ZEROS if has_zeros else _Grade.NOISY

    def _layer_result(
        self, node: ir.Node, operands: Sequence[ir.Value], grades: Sequence[_Grade]
    ) -> _Grade:
        if node.op_type in INTEGER_LAYERS:  # These stand for a float layer, rounded at will.
            weights = constant(operand(node, 1))
            return (
                _Grade.NOISY
                if weights is not None and _is_varied(_sample(weights))
                else _Grade.WHOLE
            )
        least = min(*grades, _Grade.WHOLE)
        factors = grades[:2] if node.op_type in ("Conv", "ConvTranspose", "Gemm") else grades
        is_exact = min(factors) >= _Grade.WHOLE or _Grade.MASK in factors
        is_exact = is_exact or any(map(_is_one_term, map(constant, operands[:2])))
        return least if is_exact and least >= _Grade.LEARNED else _Grade.NOISY

    def _searches(
        self,
    ) -> dict[Change, tuple[Callable[[ir.Node], Values], Callable[[ir.Value], bool]]]:
        """For each change: the operands in which a node sees it, and which values can have it."""
        return {
            Change.ROUNDING: (self._rounded, lambda value: self._grade(value) >= _Grade.LEARNED),
            Change.OVERFLOW: (self._tested, lambda value: True),
            Change.EXACT_ZEROS: (self._tested_for_zero, self._keeps_zeros),
            Change.SIGN_OF_ZERO: (self._signed, self._can_be_negative_zero),
        }

    def _search(
        self, seen: Callable[[ir.Node], Values], can_have: Callable[[ir.Value], bool]
    ) -> set[ir.Value]:
        found: set[ir.Value] = set()
        expanded: set[ir.Node | None] = {None}
        pending = [*self._unseen, *(value for node in self._roles for value in seen(node))]
        while pending:
            value = pending.pop()
            if value is None or value in found or not can_have(value):
                continue
            found.add(value)
            pending += self._sources.get(value, ())
            node = value.producer()
            if node is None or node in expanded or self._roles.get(node) in (None, Role.BLIND):
                continue
            expanded.add(node)
            # An overflow in front of a learned layer is one of a network that is already broken.
            if not (seen == self._tested and self._is_learned_layer(node)):
                pending += data_operands(node)
        return found

    def _is_learned_layer(self, node: ir.Node) -> bool:
        weights = (v for v in node.inputs[:2] if v is not None and constant(v) is not None)
        return self._roles[node] == Role.LAYER and _Grade.LEARNED in map(self._grade, weights)

    def _stepped(self, node: ir.Node) -> Values:
        return node.inputs if self._roles[node] == Role.STEP else control_operands(node)

    def _rounded(self, node: ir.Node) -> Values:
        """A cast to 16 bits is a step too: the last digit decides which way a tie goes."""
        return node.inputs[:1] if self._cast_to(node) in _HALVES else self._stepped(node)

    def _tested(self, node: ir.Node) -> Values:
        return node.inputs if node.op_type in FINITENESS_TESTS else ()

    def _tested_for_zero(self, node: ir.Node) -> Values:
        is_root = node.op_type == "Pow" and not _all(node.inputs[1], lambda k: k == k.round())
        if node.op_type in _SINGULAR_AT_ZERO or is_root:
            return node.inputs
        return (*self._stepped(node), *_divisors(node))

    def _signed(self, node: ir.Node) -> Values:
        is_unknown = self._roles[node] == Role.STEP and (node.domain or walk.subgraphs(node))
        is_cast = node.op_type in ("Cast", "CastLike")
        is_text = is_cast and self._cast_to(node) in (None, ir.DataType.STRING)
        return (
            node.inputs if is_unknown or is_text or node.op_type == "BitCast" else _divisors(node)
        )

    def _keeps_zeros(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None or node not in self._roles or self._grade(value) >= _Grade.WHOLE:
            return True
        if node.op_type in _SUMS:
            added = node.inputs
        else:
            added = node.inputs[2:3] if self._roles[node] in (Role.LAYER, Role.SUM) else ()
        return node.op_type not in _NONZERO_AT_ZERO and all(
            constant(each) is None or _all(each, lambda k: abs(k) <= _EPSILON) for each in added
        )

    def _can_be_negative_zero(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None or node not in self._roles:
            return True
        return self._roles[node] != Role.LAYER and node.op_type not in _NEVER_NEGATIVE_ZERO


def _divisors(node: ir.Node) -> Values:
    if node.op_type == "Pow":
        return () if _all(node.inputs[1], lambda k: k >= 0) else node.inputs[:1]
    return {"Div": node.inputs[1:], "Reciprocal": node.inputs}.get(node.op_type, ())


def _all(value: ir.Value | None, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether `value` is a constant whose elements all pass `test`."""
    tensor = constant(value)
    is_number = tensor is not None and tensor.dtype != ir.DataType.STRING
    return tensor is not None and is_number and bool(test(tensor.numpy()).all())


def _sample(tensor: ir.TensorProtocol) -> np.ndarray:
    """Some runs of elements from all over the tensor, so that little of a large file is read."""
    flat = tensor.numpy().reshape(-1)
    run = _SAMPLE // 16
    starts = range(0, flat.size, max(flat.size // 16, run))
    return np.concatenate([flat[:0], *(flat[start : start + run] for start in starts)])


def _is_varied(numbers: np.ndarray) -> bool:
    return len(np.unique(np.abs(numbers.astype(np.float64)))) >= _MIN_DISTINCT


def _is_learned(tensor: ir.TensorProtocol) -> bool:
    """Whether the tensor has many numbers that are no multiples of a simple fraction."""
    if not tensor.dtype.is_floating_point() or tensor.size < _MIN_DISTINCT:
        return False
    with np.errstate(all="ignore"):
        numbers = _sample(tensor).astype(np.float64)
        return _is_varied(numbers[numbers * 256 % 1 != 0])


def _is_one_term(weights: ir.TensorProtocol | None) -> bool:
    """Whether a layer with these weights may only scale, as with a diagonal or a single column."""
    if weights is None or not weights.dtype.is_floating_point() or not weights.size:
        return False
    numbers = _sample(weights)
    terms = np.count_nonzero(numbers) * weights.size / numbers.size
    return bool(terms <= 1.5 * max(weights.shape.numpy(), default=1))
