"""Why a provider has left a node to the CPU: offer it the node alone, then with other types."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.fact import MAX_CONTENT
from graphkiln.ir import walk
from graphkiln.ir.operators import Opset, constant
from graphkiln.ort import kernels
from graphkiln.ort.session import OrtError
from graphkiln.targets import support
from graphkiln.targets.target import Target

_STAND_INS = (ir.DataType.FLOAT, ir.DataType.INT32)


class Reason(NamedTuple):
    """A code for programs, and a phrase for people."""

    code: str
    detail: str


class SupportProbe:
    """Asks the target's provider about the nodes of one model, once for nodes that are alike."""

    def __init__(self, target: Target, model: ir.Model) -> None:
        self._target, self._model = target, model
        self._opset = Opset(model.opset_imports)
        self._answers: dict[Hashable, bool] = {}

    def why(self, node: ir.Node) -> Reason:
        """The reason why `node` is on the CPU."""
        device, types = self._target.device, [self._dtype(value) for value in node.inputs]
        if not walk.subgraphs(node):
            if self._takes(node, types):
                detail = f"{device} has a kernel, but ONNX Runtime expects the CPU to be faster"
                return Reason("provider_choice", detail)
            for stand_in in _STAND_INS:
                others = self._retyped(node, types, stand_in)
                if (others != types or node.op_type == "Cast") and self._takes(
                    node, others, stand_in
                ):
                    own = [was for was, now in zip(types, others, strict=True) if was != now]
                    own += [self._dtype(node.outputs[0])] if node.op_type == "Cast" else []
                    names = dict.fromkeys(t.name.lower() for t in own if t and t != stand_in)
                    detail = f"{device} has no kernel for {node.op_type} on {' and '.join(names)}"
                    return Reason("element_type", detail)
        version = "" if node.domain else f" of opset {self._opset.version}"
        return Reason("no_kernel", f"{device} has no kernel for this {node.op_type}{version}")

    def _retyped(
        self, node: ir.Node, types: Sequence[ir.DataType | None], stand_in: ir.DataType
    ) -> list[ir.DataType | None]:
        """The inputs' types, with `stand_in` wherever the operator allows it."""
        if (signature := self._opset.signature(node)) is None:
            return [stand_in if dtype == types[0] else dtype for dtype in types]
        formal = signature.schema.inputs
        allowed = (formal[min(index, len(formal) - 1)].types for index in range(len(types)))
        return [
            stand_in if dtype and kernels.type_name(stand_in) in names else dtype
            for dtype, names in zip(types, allowed, strict=True)
        ]

    def _takes(
        self, node: ir.Node, types: Sequence[ir.DataType | None], to: ir.DataType | None = None
    ) -> bool:
        model = self._alone(node, types, to)
        if (key := model.SerializeToString()) not in self._answers:
            try:
                on_cpu = support.nodes_on_cpu(model, self._target.spec())
            except OrtError:
                on_cpu = {""}
            self._answers[key] = not on_cpu
        return self._answers[key]

    def _alone(
        self, node: ir.Node, types: Sequence[ir.DataType | None], to: ir.DataType | None
    ) -> onnx.ModelProto:
        proto = ir.serde.serialize_node(node)
        graph = onnx.GraphProto(name="probe")
        alone = graph.node.add(
            op_type=proto.op_type, domain=proto.domain, attribute=proto.attribute
        )
        for attribute in alone.attribute:
            if attribute.name == "to" and to is not None:
                attribute.i = to
        for index, (value, dtype) in enumerate(zip(node.inputs, types, strict=True)):
            alone.input.append(name := "" if value is None else f"input_{index}")
            if value is None or dtype is None:
                continue
            tensor = constant(value)
            # Small constant inputs stay so. The first operand is always fed, so that work is left.
            is_small = tensor is not None and tensor.size <= MAX_CONTENT
            if index and tensor is not None and is_small and kernels.is_numpy_type(tensor.dtype):
                array = tensor.numpy().astype(dtype.numpy())
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                shape = value.shape if tensor is None else tensor.shape
                sizes = (
                    None if shape is None else [s if isinstance(s, int) else None for s in shape]
                )
                graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, sizes))
        alone.output.extend(
            f"output_{i}" if value.name else "" for i, value in enumerate(node.outputs)
        )
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in alone.output if name)
        imports = [onnx.helper.make_opsetid(*entry) for entry in self._model.opset_imports.items()]
        return onnx.ModelProto(ir_version=8, opset_import=imports, graph=graph)

    @functools.cached_property
    def _facts(self) -> Facts:
        return Facts.inferred(self._model)

    def _dtype(self, value: ir.Value | None) -> ir.DataType | None:
        fact = self._facts.of(value)
        return fact.dtype if fact.is_tensor else None
