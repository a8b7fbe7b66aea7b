"""What the standard says about each operator, in the version that a graph imports."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, cast

import onnx
import onnx_ir as ir

from graphkiln.ir import native, walk
from graphkiln.ir.protos import RANDOM_OPERATORS

UNARY = frozenset(
    {"Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Celu"}
    | {"Cos", "Cosh", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish"}
    | {"LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Shrink"}
    | {"Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh"}
    | {"ThresholdedRelu"}
)
"""Elementwise operators of one input that keep its element type."""

RANKINGS = frozenset({"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK", "Unique"})
"""Operators whose result depends on the order of their input's elements by size."""

COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})

BROADCASTING = COMPARISONS | frozenset(
    {"Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Max", "Mean"}
    | {"Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"}
)
"""Elementwise operators whose inputs broadcast against each other."""

COMMUTATIVE = frozenset(
    {"Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Max", "Min", "Mul", "Or"}
    | {"Xor"}
)

VIEWS = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
"""Operators that change the shape alone: the elements and their order stay."""

MEASURING = frozenset({"Shape", "Size"})
"""Operators that read the shape alone."""

REDUCTIONS = frozenset(
    {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"}
    | {"ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
)

KERNEL_DOMAINS = frozenset(
    {"", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc", native.DOMAIN}
)
"""The domains of a session graph's tensor operators: the standard's, ONNX Runtime's and ours."""

# Operands that were renamed when they changed from attribute to input: (operator, new) -> old.
FORMER_NAMES = {("Pad", "constant_value"): "value", ("TopK", "K"): "k"}
# ONNX Runtime takes `[x]` for a scalar attribute, and in places `x` or `[[x, y]]` for a list.
_SCALARS = frozenset({"constant_value", "delta", "limit", "max", "min", "start"})
_LISTS = frozenset({"axes", "ends", "pads", "scales", "starts", "steps"})


class Runtime(enum.Enum):
    """The value of an attribute that is only known when the model runs."""

    RUNTIME = enum.auto()


RUNTIME: Final = Runtime.RUNTIME


@dataclass(frozen=True)
class Signature:
    """An operator's schema, with the parts that are slow to read from it as plain data."""

    schema: onnx.defs.OpSchema
    inputs: Mapping[str, int]
    attribute_types: Mapping[str, ir.AttributeType]
    defaults: Mapping[str, Any]
    required_inputs: tuple[int, ...]
    required_attributes: tuple[str, ...]

    def spelling(self, name: str) -> str:
        """What this version of the operator calls the attribute `name`."""
        if name in self.inputs:
            return name
        return FORMER_NAMES.get((self.schema.name, name), name)


@functools.cache
def find_signature(domain: str, op_type: str, version: int) -> Signature | None:
    """Look an operator up; None if the standard does not have it at that opset version."""
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    attributes = schema.attributes
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    defaults = {
        name: _plain(ir.serde.deserialize_attribute(attribute.default_value))
        for name, attribute in attributes.items()
        if attribute.default_value.type
    }
    return Signature(
        schema,
        {operand.name: index for index, operand in enumerate(schema.inputs)},
        {name: ir.AttributeType(int(cast(int, each.type))) for name, each in attributes.items()},
        defaults,
        tuple(index for index, operand in enumerate(schema.inputs) if operand.option == single),
        tuple(name for name, attribute in attributes.items() if attribute.required),
    )


def is_same_in(domain: str, op_type: str, *versions: int) -> bool:
    """Whether these opsets have the same version of an operator, or all lack it."""
    signatures = (find_signature(domain, op_type, version) for version in versions)
    return len({each and each.schema.since_version for each in signatures}) == 1


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor that `value` always is. An initializer that is also an input is only a default."""
    return None if value is None or value.is_graph_input() else value.const_value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """The node's input at `index`, or None if it is left out."""
    inputs = node.inputs
    return inputs[index] if index < len(inputs) else None


def is_random(node: ir.Node) -> bool:
    """Whether the node itself may draw random numbers."""
    if node.domain:
        return False
    if node.op_type == "Dropout" and (training := operand(node, 2)) is not None:
        mode = constant(training)
        return mode is None or bool(mode.numpy().any())
    return node.op_type in RANDOM_OPERATORS


class Opset:
    """The operator versions that one graph or function imports."""

    def __init__(self, imports: Mapping[str, int]) -> None:
        self.imports = imports
        self.version = imports.get("", 0)

    def signature(self, node: ir.Node) -> Signature | None:
        """The node's signature; None for custom operators and calls of functions."""
        return find_signature(node.domain, node.op_type, self.imports.get(node.domain, 0))

    def is_plain(self, node: ir.Node) -> bool:
        """Whether the node is a standard operator whose attributes are all known to us."""
        signature = self.signature(node)
        return signature is not None and all(
            name in signature.attribute_types and not attribute.is_ref()
            for name, attribute in node.attributes.items()
        )

    def is_pure(self, node: ir.Node) -> bool:
        """Whether equal inputs are certain to give equal outputs."""
        return all(
            self.is_plain(each) and not is_random(each) for each in (node, *walk.inside(node))
        )

    def attribute(self, node: ir.Node, name: str) -> Any:
        """Read an attribute, or an input that plays its part, as plain Python.

        Many operands (`axes`, `pads`, `min`) are attributes in old opsets and inputs in new ones;
        this hides the difference. One that is left out gives its default, or None. One that is
        computed, or that a function's caller decides, gives `RUNTIME`.
        """
        signature = self.signature(node)
        assert signature is not None
        name = signature.spelling(name)
        if name in signature.inputs:
            value = operand(node, signature.inputs[name])
            if value is None:
                return None
            tensor = constant(value)
            if tensor is None:
                return RUNTIME
            data = tensor.numpy()
            if name in _SCALARS and data.size == 1:
                return data.item()
            return (data.reshape(-1) if name in _LISTS else data).tolist()
        attribute = node.attributes.get(name)
        if attribute is None:
            return signature.defaults.get(name)
        return RUNTIME if attribute.is_ref() else _plain(attribute)


def _plain(attribute: ir.Attr) -> Any:
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
