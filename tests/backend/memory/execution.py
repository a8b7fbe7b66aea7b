"""Run a session graph with each tensor where its plan has it, in one real buffer."""

import numpy as np
import onnx
import onnxruntime as ort

from graphkiln.ir import protos, regions, slicing
from graphkiln.runtime.manifest import INTERLOCK


def _session(piece, bundle):
    options = ort.SessionOptions()
    for library in bundle.glob("session/*.so"):
        options.register_custom_ops_library(str(library))
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(piece.SerializeToString(), options, ["CPUExecutionProvider"])


def execute(bundle, memory, feed):
    """ONNX Runtime's kernels write straight into the buffer. Views are not run at all."""
    regions.expand(model := onnx.load(bundle / "session/model.onnx"))
    graph, planned = model.graph, {tensor.name: tensor for tensor in memory.tensors}
    protos.keep_nodes(graph, [node for node in graph.node if not node.name.startswith(INTERLOCK)])
    raw = np.full(memory.peak_bytes + 64, 0xA5, np.uint8)
    arena = raw[-raw.ctypes.data % 64 :][: memory.peak_bytes]
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values |= feed

    def declare(name):
        if name not in values:
            return onnx.ValueInfoProto(name=name)
        dtype = onnx.helper.np_dtype_to_tensor_dtype(values[name].dtype)
        return onnx.helper.make_tensor_value_info(name, dtype, None)

    def slot(tensor):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(
            getattr(onnx.TensorProto, tensor.dtype.upper())
        )
        return arena[tensor.offset : tensor.offset + tensor.bytes].view(dtype).reshape(tensor.shape)

    groups = [[index] for index in range(len(graph.node))]
    pieces = slicing.cut(model, groups, declare, every_output=True) if groups else ()
    for node, piece in zip(graph.node, pieces, strict=True):
        made = [planned[name] for name in node.output if name]
        if made[0].view_of is not None and made[0].shape is not None:
            (view,) = made
            is_ours = view.offset is not None
            values[view.name] = slot(view) if is_ours else values[view.view_of].reshape(view.shape)
            continue
        session = _session(piece, bundle)
        binding = session.io_binding()
        for name in (arg.name for arg in session.get_inputs()):
            binding.bind_cpu_input(name, values[name])
        slots = {t.name: slot(t) for t in made if t.offset is not None and t.bytes}
        for name in (arg.name for arg in session.get_outputs()):
            if (array := slots.get(name)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        session.run_with_iobinding(binding)
        names = (arg.name for arg in session.get_outputs())
        values |= dict(zip(names, binding.copy_outputs_to_cpu(), strict=True)) | slots
    return [values[value.name] for value in graph.output]
