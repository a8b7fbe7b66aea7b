"""The faults whose models have too many weights for text. Each gives a model and its feeds."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize_static

from tests.graphs import normal, parse


def weights(scale, **shapes):
    return {
        name: normal(*shape, seed=seed) * np.float32(scale)
        for seed, (name, shape) in enumerate(shapes.items(), 1)
    }


def annotations():
    """Doc strings, metadata, denotations and quantisation annotations must not be in the way."""
    model = parse("""annotated (float[B,3,8,8] x) => (float[B,2,8,8] y)
        <float[2,3,1,1] w = {1, 2, 3, -1, 0.5, 2}, float[2] g = {1.5, 0.5},
         float[2] b = {0.1, -0.2}, float[1] scale = {0.1}, uint8[1] zero = {3}> {
        [conv] c = Conv (x, w)  [norm] n = BatchNormalization (c, g, b, b, g)
        [act] r = Relu (n)  [out] y = Identity (r) }""")
    for node in model.graph.node:
        node.doc_string = f"about {node.name}"
        node.metadata_props.add(key="namespace", value=f"net/{node.name}")
    for value in (*model.graph.input, *model.graph.output):
        meanings = "DATA_BATCH", "DATA_CHANNEL", "DATA_FEATURE", "DATA_FEATURE"
        for axis, meaning in zip(value.type.tensor_type.shape.dim, meanings, strict=True):
            axis.denotation = meaning
        note = model.graph.quantization_annotation.add(tensor_name=value.name)
        note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
        note.quant_parameter_tensor_names.add(key="ZERO_POINT_TENSOR", value="zero")
    return model, [{"x": normal(2, 3, 8, 8)}]


def nms_finds_nothing():
    """A detector that keeps no box on random inputs must be right on an image that has one."""
    template = np.sign(normal(1, 3, 3, 3, seed=1))
    text = """detector (float[1,3,16,16] x) => (float[K,4] kept)
        <int64[1] most = {50}, float[1] iou = {0.5}, float[1] least = {0.6}, int64 two = {2},
         int64[3] fours = {1, 4, -1}, int64[3] ones = {1, 1, -1}, float[1] prior = {-6}> {
        features = Tanh (x)  corners = Conv (features, box_weights)  flat = Reshape (corners, fours)
        boxes = Transpose <perm = [0, 2, 1]> (flat)
        logits = Conv <pads = [1, 1, 1, 1]> (features, score_weights, prior)
        row = Reshape (logits, ones)  scores = Sigmoid (row)
        chosen = NonMaxSuppression (boxes, scores, most, iou, least)
        index = Gather <axis = 1> (chosen, two)  table = Squeeze <axes = [0]> (boxes)
        kept = Gather (table, index) }"""
    model = parse(text, 12, 8, box_weights=normal(4, 3, 1, 1, seed=2), score_weights=template / 4)
    x = normal(1, 3, 16, 16)
    x[0, :, 4:7, 4:7] = template[0] * 5
    return model, [{"x": x}]


def qdq_cnn():
    """A CNN that ONNX Runtime has quantised must be right to one step, with its integer kernels."""
    text = """cnn (float[1,3,16,16] x) => (float[1,10] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w, b)  r = Relu (c)
        d = Conv <pads = [1, 1, 1, 1]> (r, v, b)  s = Add (d, r)  t = Relu (s)
        p = GlobalAveragePool (t)  f = Flatten (p)  y = Gemm (f, fc) }"""
    arrays = weights(0.2, w=(32, 3, 3, 3), b=(32,), fc=(32, 10)) | weights(0.04, v=(32, 32, 3, 3))
    feeds = [{"x": normal(1, 3, 16, 16, seed=seed)} for seed in range(4)]
    pending = iter(feeds)
    reader = SimpleNamespace(get_next=lambda: next(pending, None))
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "qdq.onnx")
        onnx.save(parse(text, 17, 8, **arrays), source)
        quantize_static(source, result, reader, per_channel=True, activation_type=QuantType.QInt8)
        return onnx.load(result), feeds


def scaled_layer():
    """A factor in front of a layer must not keep the layer from being quantised."""
    text = """scaled (float[B,64] x) => (float[B,32] y) <float k = {0.125}> {
        s = Mul (x, k)  p = MatMul (s, w)  h = Add (p, b)  r = Relu (h)  y = MatMul (r, v) }"""
    return parse(text, 17, 8, **weights(0.3, w=(64, 48), b=(48,), v=(48, 32))), [
        {"x": normal(3, 64)}
    ]


def tied_table():
    """A table that is also the last layer's weights must not be stored twice once quantised."""
    text = """tied (int64[B] ids) => (float[B,900] y) {
        e = Gather (w, ids)  h = Tanh (e)  t = Transpose (w)  p = MatMul (h, t)  y = Add (p, b) }"""
    return parse(text, 17, 8, **weights(0.3, w=(900, 64), b=(900,))), [
        {"ids": np.int64([0, 899, 7])}
    ]


def topk_near_ties():
    """A detector that ends in TopK over nearly equal scores must keep the same boxes."""
    layers = " ".join(
        f"c{i} = Conv <pads = [1, 1, 1, 1]> (s{i}, w{i}) "
        f"n{i} = BatchNormalization (c{i}, g, b, mu, var) "
        f"h{i} = Sigmoid (n{i})  s{i + 1} = Mul (n{i}, h{i})"
        for i in range(4)
    )
    text = f"""detector (float[1,3,64,64] s0) => (float[1,300,5] y)
        <int64[3] flat = {{1, 5, -1}}, int64[2] parts = {{4, 1}}, int64[1] k = {{300}},
         int64[3] four = {{1, 1, 4}}, float[5] prior = {{0, 0, 0, 0, -8}}> {{
        {layers} head = Conv (s4, wh, prior)  rows = Reshape (head, flat)
        last = Transpose <perm = [0, 2, 1]> (rows)  offsets, logits = Split <axis = 2> (last, parts)
        boxes = Add (offsets, anchors)  scores = Sigmoid (logits)
        best, index = TopK <axis = 1> (scores, k)  tiled = Tile (index, four)
        kept = GatherElements <axis = 1> (boxes, tiled)  y = Concat <axis = 2> (kept, best) }}"""
    filters = {f"w{i}": (16, 16 if i else 3, 3, 3) for i in range(4)}
    arrays = weights(0.04, **filters, wh=(5, 16, 1, 1)) | weights(1, g=(16,), b=(16,), mu=(16,))
    arrays["var"] = abs(normal(16, seed=9)) + 0.5
    arrays["anchors"] = np.random.default_rng(0).uniform(0, 640, (1, 4096, 4)).astype(np.float32)
    return parse(text, 17, 8, **arrays), [{"s0": normal(1, 3, 64, 64)}]


def winograd_exact_zero():
    """A partial convolution's mask update, a Conv with ones and then == 0, must find its holes."""
    text = """mask_update (float[1,256,24,24] mask) => (float[1,256,24,24] y) <float zero = {0}> {
        count = Conv <pads = [1, 1, 1, 1]> (mask, ones)  is_hole = Equal (count, zero)
        is_valid = Not (is_hole)  y = Cast <to = 1> (is_valid) }"""
    mask = np.ones((1, 256, 24, 24), np.float32)
    mask[:, :, 5:18, 6:19] = 0
    return parse(text, 17, 8, ones=np.ones((256, 256, 3, 3), np.float32)), [{"mask": mask}]
