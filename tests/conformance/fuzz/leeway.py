"""Run a model as another right implementation might, to show what ONNX leaves open.

The nodes run one at a time in ONNX Runtime, and each float tensor is computed twice:

  strict  as IEEE 754 has it, operator by operator. It ends at a sum of real numbers, whose order is
          open, and at an approximated function.
  loose   with a random rounding error at each operator, and with overflow coming earlier or later,
          as when a compiler merges two factors or fuses a formula.

An operator that compares, rounds or ranks reads the strict value wherever there is one. So no
change of rounding is excused before such an operator, unless the original's own is open.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkiln.ort.session import OrtError, open_plain
from tests.conformance.random_steps import names_read

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "LeakyRelu", "PRelu"}
_SUMS = {"Conv", "ConvTranspose", "CumSum", "Gemm", "MatMul", "Sum"}
_SUMS |= {"ReduceL1", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_NORMS = {"LayerNormalization", "RMSNormalization", "ReduceL2", "InstanceNormalization"}
# Implementations of these are exact to a rounding error of 1, however small the result is.
_COARSE = {"Celu", "Cos", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LogSoftmax", "Mish"}
_COARSE |= {"GRU", "LSTM", "Selu", "Sigmoid", "Sin", "Softplus"}
_APPROXIMATED = _COARSE | _NORMS | {"Asinh", "Atan", "Exp", "Log", "Pow", "Softmax", "Softsign"}
_APPROXIMATED |= {"AveragePool", "BatchNormalization", "GlobalAveragePool", "Mean"}
_APPROXIMATED |= {"ReduceProd", "Resize", "Tanh"}
_WHOLE = {"Binarizer", "Ceil", "Floor", "Hardmax", "Round", "Sign"}
_STEPS = _WHOLE | {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN"}
_STEPS |= {"Less", "LessOrEqual", "Mod", "QuantizeLinear", "TopK"}
# ONNX gives NaN no place in their order. What ONNX Runtime does depends on where the NaN lies.
_EXTREMES = {"GlobalMaxPool": 1, "MaxPool": 1, "ReduceMax": 1, "ReduceMin": -1}
_RANKING = {*_EXTREMES, "ArgMax", "ArgMin", "Hardmax", "TopK"}
# Either zero is the greater of the two, and either starts a sum. ONNX Runtime's Where loses -0.
_ANY_ZERO = _SUMS | _APPROXIMATED | {*_EXTREMES, "Clip", "Max", "Min", "Relu", "Sign", "Where"}
_ULPS = 4


class Value(NamedTuple):
    """A tensor or a sequence. If nothing may round it differently, both are the same object."""

    strict: Any
    loose: Any

    @classmethod
    def of(cls, value):
        return cls(value, value)

    @property
    def best(self):
        return self.loose if self.strict is None else self.strict


class Runs:
    """Of one model on one feed, by seed. Each computes only what it is asked for, and that once."""

    def __init__(self, model, feed):
        self._model, self._runs = model, {}
        self._producers = {name: node for node in model.graph.node for name in node.output}
        stored = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self._given = {name: Value.of(array) for name, array in (stored | feed).items()}

    def value(self, name, seed):
        """None if an operator on the way refuses what it is given."""
        if seed not in self._runs:
            self._runs[seed] = _Run(self._model, seed), dict(self._given)
        run, scope = self._runs[seed]

        def compute(name):
            if name not in scope:
                node = self._producers[name]
                for each in names_read([node]):
                    compute(each)
                run.nodes([node], scope, ())
            return scope[name]

        with np.errstate(all="ignore"), contextlib.suppress(OrtError):
            return compute(name)
        return None


def _is_real(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _is_whole(value):
    return not _is_real(value) or bool(((value == np.round(value)) & (abs(value) <= 64)).all())


def _across(function, values):
    """Apply a function of arrays to both versions of `values`."""
    loose = function([each.loose for each in values])
    if all(each.strict is each.loose for each in values):
        return Value.of(loose)
    is_strict = all(each.strict is not None for each in values)
    return Value(function([each.strict for each in values]) if is_strict else None, loose)


@functools.lru_cache(4096)
def _session(node, types, imports):
    node = onnx.NodeProto.FromString(node)
    inputs = [
        (helper.make_tensor_sequence_value_info if is_list else helper.make_tensor_value_info)(
            name, helper.np_dtype_to_tensor_dtype(dtype), None
        )
        for name, is_list, dtype in types
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    graph = helper.make_graph([node], "node", inputs, outputs)
    opsets = [helper.make_opsetid(*each) for each in imports]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return open_plain(model.SerializeToString(), threads=1)


class _Run:
    def __init__(self, model, seed):
        self.numbers = np.random.default_rng(seed)
        self.imports = tuple((each.domain, each.version) for each in model.opset_import)
        self.functions = {each.name: each for each in model.functions}
        self.range = ("same", "narrower", "same", "wider")[seed % 4]

    def graph(self, graph, scope):
        return self.nodes(graph.node, dict(scope), [each.name for each in graph.output])

    def nodes(self, nodes, scope, results):
        for node in nodes:
            inputs = [scope[name] for name in node.input if name]
            scope.update(zip(node.output, self.node(node, inputs, scope), strict=True))
        return [scope[name] for name in results]

    def node(self, node, inputs, scope):
        if (function := self.functions.get(node.op_type)) is not None:
            actuals = dict(zip(function.input, inputs, strict=True))
            return self.nodes(function.node, actuals, function.output)
        graphs = {each.name: each.g for each in node.attribute if each.HasField("g")}
        match node.op_type:
            case "If":
                return self.graph(graphs["then_branch" if inputs[0].best else "else_branch"], scope)
            case "Loop":
                return self.loop(graphs["body"], inputs, scope)
            case "Scan":
                return self.scan(graphs["body"], inputs, scope)
            case "Constant":
                return [Value.of(numpy_helper.to_array(node.attribute[0].t))]
            case "SequenceEmpty":
                return [Value.of([])]
        return self.operator(node, inputs)

    def iterate(self, body, inputs, scope):
        return self.graph(
            body, scope | {v.name: x for v, x in zip(body.input, inputs, strict=True)}
        )

    def loop(self, body, inputs, scope):
        trips, going, *state = inputs
        gathered = [[] for _ in body.output[1 + len(state) :]]
        for index in range(int(trips.best)):
            if not going.best:
                break
            going, *results = self.iterate(body, [Value.of(np.array(index)), going, *state], scope)
            state, rows = results[: len(state)], results[len(state) :]
            gathered = [[*each, row] for each, row in zip(gathered, rows, strict=True)]
        types = (each.type.tensor_type.elem_type for each in body.output[1 + len(state) :])
        empty = (Value.of(np.zeros(0, helper.tensor_dtype_to_np_dtype(each))) for each in types)
        pairs = zip(gathered, empty, strict=True)
        return [*state, *(_across(np.stack, rows) if rows else none for rows, none in pairs)]

    def scan(self, body, inputs, scope):
        """With one scanned input."""
        *state, scanned = inputs
        gathered = []
        for index in range(len(scanned.loose)):
            row = _across(lambda arrays, index=index: np.asarray(arrays[0][index]), [scanned])
            results = self.iterate(body, [*state, row], scope)
            state = results[: len(state)]
            gathered.append(results[len(state) :])
        return [*state, *(_across(np.stack, rows) for rows in zip(*gathered, strict=True))]

    def operator(self, node, inputs):
        op, compute = node.op_type, self.kernel(node)
        is_strict = all(each.strict is not None for each in inputs)
        if op in ("Shape", "Size"):
            return [Value.of(each) for each in compute([inputs[0].best])]
        if op in ("Cast", "CastLike") and not _is_real(
            (cast := compute([x.best for x in inputs]))[0]
        ):
            return [Value.of(self.any_if_out_of_range(inputs[0].best, cast[0]))]
        if op in _STEPS:
            results = compute([each.best for each in inputs])
            is_strict |= op in _WHOLE
            return [Value(y if is_strict or not _is_real(y) else None, y) for y in results]
        loose = [each.loose for each in inputs]
        if op in _ARITHMETIC | _SUMS | _APPROXIMATED and _is_real(loose[0]):
            is_count = op in _SUMS and is_strict and all(_is_whole(each.strict) for each in inputs)
            is_square = op == "Pow" and np.array_equal(inputs[1].strict, 2)
            is_strict &= op in _ARITHMETIC or is_count or is_square
            strict = compute([each.strict for each in inputs])[0] if is_strict else None
            return [Value(strict, self.rounded_otherwise(op, compute, loose))]
        if all(each.strict is each.loose for each in inputs):
            return [Value.of(each) for each in compute(loose)]
        results = compute(loose)
        stricts = compute([each.strict for each in inputs]) if is_strict else [None] * len(results)
        return [
            Value(strict, y) if _is_real(y) or isinstance(y, list) else Value.of(y)
            for strict, y in zip(stricts, results, strict=True)
        ]

    def kernel(self, node):
        """The operator as a function of arrays, with a random choice of what is open about it."""
        alone = helper.make_node(
            node.op_type,
            [name and f"x{number}" for number, name in enumerate(node.input)],
            [f"y{number}" for number in range(len(node.output))],
            domain=node.domain,
        )
        alone.attribute.extend(node.attribute)
        op, names, key = node.op_type, list(filter(None, alone.input)), alone.SerializeToString()

        is_interpolated = any(a.name == "mode" and a.s != b"nearest" for a in node.attribute)

        def plain(arrays):
            feed = dict(zip(names, arrays, strict=True))
            tensors = [t for each in arrays for t in (each if isinstance(each, list) else [each])]
            types = tuple(
                (name, True, (each or tensors)[0].dtype)
                if isinstance(each, list)
                else (name, False, each.dtype)
                for name, each in feed.items()
            )
            return _session(key, types, self.imports).run_directly(None, feed)

        def compute(arrays):
            if op == "SequenceLength":  # An empty list does not tell its type.
                return [np.array(len(arrays[0]))]
            results = self.ranked(op, plain, arrays) if op in _RANKING else plain(arrays)
            if op == "Resize" and is_interpolated and not np.isfinite(y := results[0]).all():
                # ONNX does not say whether a neighbour whose weight is 0 takes part.
                other = np.asarray(self.numbers.choice([np.nan, 0]), y.dtype)
                results[0] = np.where(~np.isfinite(y) & self.coins(y), other, y)
            if op == "Conv" and np.isinf(arrays[0]).any():
                # A runtime may fill its blocks with channels whose weights are 0.
                y = results[0]
                results[0] = np.where(np.isinf(y) & self.coins(y), np.nan, y)
            if op in _ANY_ZERO and _is_real(y := results[0]) and not y.all():
                results[0] = np.where((y == 0) & self.coins(y), -y, y)
            return results

        return compute

    def coins(self, like):
        return self.numbers.random(like.shape) < self.numbers.integers(3) / 2

    def ranked(self, op, compute, arrays):
        x, *others = arrays
        if not _is_real(x):
            return compute(arrays)
        anywhere = np.where(self.coins(x), np.inf, -np.inf).astype(x.dtype)
        y, *rest = compute([np.where(np.isnan(x), anywhere, x), *others])
        if op in _EXTREMES and np.isnan(x).any():
            marks = np.asarray(np.isnan(x) * _EXTREMES[op], x.dtype)
            has_nan = compute([marks, *others])[0] == _EXTREMES[op]
            # A running extreme that meets a NaN may keep it, or start again from the next element.
            y = np.where(has_nan & self.coins(y), np.nan if self.numbers.integers(2) else 0, y)
        if op == "TopK" and np.isnan(x).any():
            y = np.where(np.isinf(y) & self.coins(y), np.nan, y)
        if op.endswith("MaxPool"):  # A runtime may start from the lowest finite number.
            lowest = np.finfo(y.dtype).min
            y = np.where(y <= lowest, np.where(self.coins(y), lowest, -np.inf), y).astype(y.dtype)
        return [y, *rest]

    def any_if_out_of_range(self, x, y):
        """ONNX leaves the cast of a float undefined if the integer cannot hold it."""
        if not _is_real(x) or y.dtype == bool:
            return y
        limits = np.iinfo(y.dtype)
        fits = (x >= float(limits.min)) & (x < float(limits.max))
        anything = self.numbers.choice([limits.min, limits.max, 0], y.shape).astype(y.dtype)
        return np.where(fits, y, anything)

    def shaken(self, x, floor=0):
        """`x` with a relative error, and an absolute one of `floor` rounding errors of 1."""
        if not _is_real(x):
            return x
        limits = np.finfo(x.dtype)
        size = np.maximum(abs(x), floor or limits.tiny / limits.eps)
        moved = (x + self.numbers.uniform(-_ULPS, _ULPS, x.shape) * limits.eps * size).astype(
            x.dtype
        )
        moves = (x != 0) | (self.coins(x) if floor else False)  # A zero may also be exact.
        return np.where(np.isfinite(moved) & moves, moved, x)

    def rounded_otherwise(self, op, compute, arrays):
        count = 1 if op in ("Pow", "Resize") else len(arrays)
        operands = [*map(self.shaken, arrays[:count]), *arrays[count:]]
        largest = np.finfo(arrays[0].dtype).max
        huge = largest ** (0.48 if op in _NORMS else 0.8)

        def overflown(x):
            is_huge = _is_real(x) and np.isfinite(x) & (abs(x) > huge)
            return np.where(is_huge, x * np.inf, x) if np.any(is_huge) else x

        def moderate(x):
            return np.where(np.isfinite(x), np.clip(x, -9, 9), x) if _is_real(x) else x

        if self.range == "narrower":
            operands = list(map(overflown, operands))
        (y,) = compute(operands)
        if self.range == "narrower":
            y = overflown(y)
        elif self.range == "wider" and not np.isfinite(y).all():
            (tame,) = compute([*map(moderate, operands[:count]), *operands[count:]])
            has_overflown = ~np.isfinite(y) & np.isfinite(tame)
            y = np.where(has_overflown, np.sign(np.nan_to_num(y, nan=1)) * largest, y)
        elif op in _SUMS and abs(operands[0]).max(initial=0) > huge:
            # In another order, a partial sum may overflow where the sum of magnitudes does.
            (bound,) = compute([abs(x) if _is_real(x) else x for x in operands])
            other = self.numbers.choice([-np.inf, np.inf, np.nan])
            y = np.where(np.isfinite(y) & ~np.isfinite(bound) & self.coins(y), other, y)
        return self.shaken(np.asarray(y, arrays[0].dtype), op in _COARSE)
