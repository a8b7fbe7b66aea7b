"""Put kernels into many small models at once, with one library and no verifier behind them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from graphkiln.backend.lowering import Lowering
from graphkiln.backend.native import toolchain
from graphkiln.backend.native.printer import print_library
from graphkiln.backend.native.regions.joining import join
from graphkiln.backend.native.substitution import Kernels
from graphkiln.backend.native.summary import Summary
from graphkiln.ir import protos
from graphkiln.ir.native import DOMAIN
from graphkiln.ir.save import save
from graphkiln.ir.walk import nodes
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime import host
from tests.graphs import parse
from tests.needs import missing

# A model may compare a tensor with itself.
STRICT = "-Wall", "-Wextra", "-Werror", "-Wno-tautological-compare"


def host_isa():
    try:
        return toolchain.for_host(host.host_isa())
    except toolchain.ToolchainError as error:
        return missing(f"no native kernels: {error}")


def graph(inputs, body, outputs="y", opset=21, **weights):
    """A model whose outputs are given by name alone, and are declared by ONNX's inference."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    declared = outputs if "[" in outputs else ""
    model = parse(f"{header} g ({inputs}) => ({declared}) {{ {body} }}", **weights)
    if not declared:
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
        for name in outputs.split():
            tensor = next(each for each in inferred if each.name == name).type.tensor_type
            shape = [None] * len(tensor.shape.dim)
            model.graph.output.append(
                onnx.helper.make_tensor_value_info(name, tensor.elem_type, shape)
            )
    return model


@dataclass
class Native:
    """A model with kernels in the place of its nodes."""

    original: onnx.ModelProto
    path: Path
    forms: list[str]
    """The kind of each kernel that it calls, in order."""
    reasons: dict[str, str]
    """Why the other nodes stay, by operator."""
    batch: "Batch"

    def session(self, threads=1):
        return open_with(self.batch.library() if self.forms else None, str(self.path), threads)

    def joined(self):
        """The file of its graph with regions, and how many nodes each of those holds."""
        sizes = join(model := protos.read_graph(self.path))
        (path := self.path.with_name("joined.onnx")).write_bytes(model.SerializeToString())
        return path, sizes

    def joined_session(self, threads=1):
        return open_with(self.batch.library(), str(self.joined()[0]), threads)


def open_with(library, source, threads=1):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if library:
        options.register_custom_ops_library(str(library))
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


class Batch:
    """Models that share a library. Add them all before the first session is opened."""

    def __init__(self, folder):
        self.folder, self.sources, self._library = folder, {}, None

    def add(self, model, formats=None):
        assert self._library is None
        work = Path(tempfile.mkdtemp(dir=self.folder))
        (work / "in.onnx").write_bytes(model.SerializeToString())
        lowering = Lowering(work / "in.onnx", work, Trace(frozenset()), flat=True)
        kernels = Kernels(self.sources, Summary(), formats=formats)
        kernels.substitute(lowering.manager.facts, lowering.loaded.scratch)
        result = lowering.finish()
        forms = [n.op_type.partition("_")[0] for n in nodes(result.graph) if n.domain == DOMAIN]
        save(result, work / "out.onnx", external=True)
        reasons = {each.operator: each.reason for each in kernels.summary.record({}).others}
        return Native(model, work / "out.onnx", forms, reasons, self)

    def code(self):
        return print_library(list(self.sources.values()))

    def library(self):
        if self._library is None:
            self._library = toolchain.build_library(self.code(), host_isa(), self.folder, STRICT)
        return self._library


def assert_same_bits(want, have, where=""):
    """Equal, with the signs of zeros. One NaN is as good as another."""
    np.testing.assert_array_equal(have, want, err_msg=where, strict=True)
    if want.dtype.kind == "f":
        signs = (np.signbit(each[~np.isnan(want)]) for each in (have, want))
        np.testing.assert_array_equal(*signs, err_msg=where)
