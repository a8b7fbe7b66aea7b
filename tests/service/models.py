"""Models as bytes. Each call gives a new file, so tests that share a cache start with a miss."""

import io
import uuid

import numpy as np
import onnx

WEIGHTS = np.arange(4096, dtype=np.float32).reshape(4, 1024) / 4096


def _parse(graph, opset=17):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {graph}')
    model.doc_string = uuid.uuid4().hex
    return model


def small(opset=17):
    """relu(x), behind an Identity for the compiler to remove."""
    graph = "g (float[n, 4] x) => (float[n, 4] y) { t = Identity(x)  y = Relu(t) }"
    return _parse(graph, opset).SerializeToString()


def cyclic():
    graph = "g (float[4] x) => (float[4] y) { a = Add(x, b)  b = Relu(a)  y = Neg(b) }"
    return _parse(graph).SerializeToString()


def external(location):
    """x @ WEIGHTS, with the weights in the file `location`."""
    model = _parse("g (float[n, 4] x) => (float[n, 1024] y) { y = MatMul(x, w) }")
    weights = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT)
    weights.dims.extend(WEIGHTS.shape)
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value=location)
    return model.SerializeToString()


def endless():
    """A valid model that never finishes running, and so never finishes being verified."""
    graph = """
        g (float[4] x) => (float[4] y) <int64 trips = {4000000000000000000}, bool go = {1}> {
            y = Loop(trips, go, x) <body = step (int64 i, bool on, float[4] v)
                                               => (bool still, float[4] w) {
                still = Identity(on)
                w = Neg(v)
            }>
        }
    """
    return _parse(graph).SerializeToString()


def hungry():
    """Like `endless`, with 400 MB in use all the while."""
    graph = """
        g (float[1] x) => (float[1] y)
        <int64 trips = {4000000000000000000}, bool go = {1}, int64[1] size = {100000000}> {
            wide = Expand(x, size)
            last = Loop(trips, go, wide) <body = step (int64 i, bool on, float[100000000] v)
                                                     => (bool still, float[100000000] w) {
                still = Identity(on)
                w = Neg(v)
            }>
            y = ReduceMax(last)
        }
    """
    return _parse(graph).SerializeToString()


def sample(**inputs):
    file = io.BytesIO()
    np.savez(file, **inputs)
    return file.getvalue()


def slow():
    """Like `endless`, but it ends."""
    model = onnx.load_from_string(endless())
    model.graph.initializer[0].int64_data[0] = 6_000
    return model.SerializeToString()
