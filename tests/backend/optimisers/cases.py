"""Small graphs that ONNX Runtime fuses, and how to run them with and without its optimisers."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import onnx

from graphkiln import targets
from graphkiln.backend.optimisers import allowance
from graphkiln.backend.recipe import Recipe
from graphkiln.ir import protos
from graphkiln.ort.session import open_plain, open_session

SIZES = {"N": 2, "H": 5, "W": 6}


@dataclass(frozen=True)
class Case:
    """`constants` are in ONNX's text format; one without a value gets random numbers."""

    inputs: str
    constants: str
    body: str
    outputs: str = "y"
    opset: int = 17

    def but(self, *changes):
        """The same, with each text in an odd place replaced by the next."""
        parts = {name: getattr(self, name) for name in ("inputs", "constants", "body")}
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert any(old in text for text in parts.values()), old
            parts = {name: text.replace(old, new) for name, text in parts.items()}
        return replace(self, **parts)

    def model(self):
        rng, given = np.random.default_rng(0), [c.strip() for c in self.constants.split(";") if c]
        model = onnx.parser.parse_model(
            f"""<ir_version: 10, opset_import: ["" : {self.opset}, "com.microsoft" : 1]>
            case ({self.inputs}) => ({self.outputs}) <{", ".join(given)}> {{ {self.body} }}"""
        )
        for value in model.graph.value_info:
            tensor = onnx.numpy_helper.from_array(random_like(value, rng), value.name)
            model.graph.initializer.append(tensor)
        del model.graph.value_info[:]
        return onnx.shape_inference.infer_shapes(model)


def random_like(value, rng, sizes=SIZES):
    tensor = value.type.tensor_type
    shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype.kind in "iu":
        return rng.integers(0 if dtype.kind == "u" else -127, 128, shape).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def feed_for(model, sizes=SIZES):
    rng = np.random.default_rng(1)
    return {value.name: random_like(value, rng, sizes) for value in model.graph.input}


def optimised(model, folder, for_any_cpu=True):
    """A session as any host opens the portable graph, its operators, and its spec."""
    onnx.save(model, path := folder / "model.onnx")
    allowed = allowance(path, folder, for_any_cpu=for_any_cpu)
    spec = Recipe(threads=1).spec(targets.resolve("cpu"), path.name, "ORT_ENABLE_ALL", allowed)
    session = open_session(folder, spec, optimized_model_filepath=str(folder / "saved.onnx"))
    nodes = protos.nodes(protos.read_graph(folder / "saved.onnx"))
    return session, Counter(node.op_type for node in nodes), spec


def original(model, feed):
    return open_plain(model.SerializeToString(), 1).run_directly(None, feed)


RMS_NORM = Case(
    "float[N,8,8] x",
    "float two = {2}; float eps = {0.5}; float[8] g",
    """p = Pow(x, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, eps)  r = Sqrt(e)
    n = Div(x, r)  y = Mul(n, g)""",
    opset=14,
)
LAYER_NORM = Case(
    "float[N,8,8] x",
    "float two = {2}; float eps = {0.5}; float[8] g; float[8] b",
    """m = ReduceMean<axes=[-1]>(x)  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean<axes=[-1]>(p)
    e = Add(v, eps)  r = Sqrt(e)  n = Div(c, r)  s = Mul(n, g)  y = Add(s, b)""",
    opset=14,
)
RESIDUAL = Case(
    "float[N,8,8] x",
    "float[8] g; float[8] b; float[8] k",
    "z = Sin(x)  t = Add(z, k)  a = Add(t, x)  y = LayerNormalization<axis=-1>(a, g, b)",
)
GELU = Case(
    "float[N,8] z",
    "float root = {1.4142135}; float one = {1}; float half = {0.5}; float[8] b",
    """x = Add(z, b)  d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)
    y = Mul(m, half)""",
)
TANH_GELU = Case(
    "float[N,8] z",
    """float three = {3}; float k = {0.044715}; float c = {0.7978845608}; float one = {1};
    float half = {0.5}""",
    """x = Neg(z)  p = Pow(x, three)  q = Mul(p, k)  s = Add(x, q)  u = Mul(s, c)  t = Tanh(u)
    a = Add(t, one)  h = Mul(x, half)  g = Mul(h, a)  y = Neg(g)""",
)
SWISH = Case("float[N,8] x", "float k = {1.702}", "a = Mul(x, k)  s = Sigmoid(a)  y = Mul(x, s)")
LINEAR = Case(
    "float[N,8] x", "float[8,8] w; float[8] b", "m = MatMul(x, w)  a = Add(m, b)  y = Tanh(a)"
)
SCALED = Case(
    "float[N,8,8] x, float[N,8,8] z",
    "float k = {0.125}; float l = {3}",
    "a = Mul(x, k)  m = MatMul(a, z)  y = Div(m, l)",
)
TRANSPOSED = Case(
    "float[N,8,8] x, float[N,8,8] z", "", "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, z)"
)
CONVOLUTIONS = Case(
    "float[N,16,H,W] x",
    "float[16,16,1,1] w; float[16,16,1,1] v; float[16] b",
    """c = Conv(x, w, b)  r = Relu(c)  d = Conv(r, v, b)  a = Add(d, r)  s = Sigmoid(a)
    y = MaxPool<kernel_shape=[2,2]>(s)""",
)
CAST_WEIGHTS = Case("float[N,8] x", "float16[8,8] h", "w = Cast<to=1>(h)  y = MatMul(x, w)")

_GRIDS = """float sx = {0.02}; uint8 zx = {128}; float sy = {0.25}; uint8 zy = {128};
    float[4] sw = {0.01, 0.02, 0.03, 0.04}; int8[4] zw = {0, 0, 0, 0};
    float[4] sb = {0.0002, 0.0004, 0.0006, 0.0008}; int32[4] qb = {9000, -9000, 5000, 100}"""
_IN = "qx = QuantizeLinear(x, sx, zx)  dx = DequantizeLinear(qx, sx, zx)"
_OUT = "qy = QuantizeLinear(o, sy, zy)  y = DequantizeLinear(qy, sy, zy)"
_WEIGHTS = "w = DequantizeLinear<axis=0>(qw, sw, zw)  b = DequantizeLinear<axis=0>(qb, sb)"
QUANTISED_CONV = Case(
    "float[N,4,H,W] x", f"{_GRIDS}; int8[4,4,1,1] qw", f"{_IN} {_WEIGHTS} o = Conv(dx, w, b) {_OUT}"
)
QUANTISED_GEMM = Case(
    "float[N,4] x",
    f"{_GRIDS}; int8[4,4] qw",
    f"{_IN} {_WEIGHTS} o = Gemm<transB=1>(dx, w, b) {_OUT}",
)
QUANTISED_MATMUL = Case(
    "float[N,4] x",
    f"{_GRIDS}; int8[4,4] qw",
    f"{_IN} w = DequantizeLinear<axis=1>(qw, sw, zw)  o = MatMul(dx, w) {_OUT}",
)
FLOAT_BIAS = Case(
    "float[N,4,H,W] x",
    f"{_GRIDS}; int8[4,4,1,1] qw; float[4] b; uint8 low = {{0}}",
    f"""{_IN} w = DequantizeLinear<axis=0>(qw, sw, zw)  c = Conv(dx, w, b)  o = Relu(c)
    qy = QuantizeLinear(o, sy, low)  y = DequantizeLinear(qy, sy, low)""",
)
QUANTISED_POOL = Case(
    "float[N,4,H,W] x",
    "float sx = {0.02}; uint8 zx = {128}",
    f"{_IN} p = MaxPool<kernel_shape=[2,2]>(dx)  y = Transpose<perm=[0,1,3,2]>(p)",
)
DYNAMIC = Case(
    "float[N,8] x",
    "int8[8,8] w; int8 zw = {0}; float sw = {0.01}; float[8] b",
    """q, sx, zx = DynamicQuantizeLinear(x)  m = MatMulInteger(q, w, zx, zw)  c = Cast<to=1>(m)
    s = Mul(sx, sw)  p = Mul(c, s)  y = Add(p, b)""",
)
