"""A model as NAME.onnxtxt, whose first line is a comment, with its feeds in NAME.feeds.json."""

import json

import numpy as np
import onnx


def read(path):
    """The model, and the feeds beside it or else three random ones."""
    model = onnx.parser.parse_model(path.read_text(encoding="utf-8"))
    if (listed := path.with_suffix(".feeds.json")).exists():
        specs = json.loads(listed.read_text(encoding="utf-8"))
    else:
        defaults = {tensor.name for tensor in model.graph.initializer}
        specs = [{v.name: declared(v) for v in model.graph.input if v.name not in defaults}] * 3
    rng = np.random.default_rng(0)
    return model, [{name: array(spec, rng) for name, spec in feed.items()} for feed in specs]


def declared(value):
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return {"dtype": dtype.name, "shape": [dim.dim_value for dim in tensor.shape.dim]}


def array(spec, rng):
    dtype = np.dtype(object if spec["dtype"] == "string" else spec["dtype"])
    if "data" in spec:
        return np.array(spec["data"], dtype).reshape(spec["shape"])
    return np.asarray(rng.standard_normal(spec["shape"])).astype(dtype)


def write(path, comment, model, feeds):
    """Save what `read` reads."""
    text = f"# {' '.join(comment.split())}\n{onnx.printer.to_text(model)}\n"
    path.write_text(text, encoding="utf-8")
    specs = [{name: spec_of(each) for name, each in feed.items()} for feed in feeds]
    path.with_suffix(".feeds.json").write_text(json.dumps(specs) + "\n", encoding="utf-8")


def spec_of(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.ravel().tolist()}
