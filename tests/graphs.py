"""Small models written as text, and plain ONNX Runtime to run them."""

import numpy as np
import onnx
import onnxruntime as ort


def parse(text, opset=18, ir_version=10, **weights):
    """Parse a graph in ONNX's text syntax, adding the header if it has none, and `weights`."""
    if not text.lstrip().startswith("<"):
        text = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> {text}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def write(path, text, **settings):
    """Save `parse(text, **settings)` at `path`, and return the path."""
    path.write_bytes(parse(text, **settings).SerializeToString())
    return path


def run(model, feed):
    """Run a model or a file with ONNX Runtime's optimiser off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feed)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
