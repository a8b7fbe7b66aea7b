"""Layers whose formats are inputs, so that one library runs each in every scheme."""

from dataclasses import dataclass

import numpy as np

from graphkiln.backend.native.reduced.formats import AT_POINTS, Choice, Open
from graphkiln.backend.native.reduced.schemes import SCHEMES, Numbers
from graphkiln.ir.tensors import Scratch
from tests.backend.native.cases import feed_for
from tests.backend.native.image_cases import learned
from tests.backend.native.libraries import Native, graph
from tests.graphs import normal

ERRORS = {
    "int16": 6e-4,
    "int16 Winograd": 2e-3,
    "bf16": 6e-3,
    "int8": 0.025,
    "int8 Winograd": 0.15,
    "int8 weights": 0.008,
    "int4": 0.13,
}
"""The most for normally distributed operands. The rounding of float32 is under a hundredth."""

LAYERS = {}
ROWS = "n", 0, 1, 2, 3, 5, 7, 50, 300


def layer(name, inputs, body, sizes, **weights):
    model, (names, *rows) = graph(inputs, body, **weights), sizes
    feeds = [feed_for(model, dict(zip(names, np.atleast_1d(row), strict=True))) for row in rows]
    LAYERS[name] = model, feeds


for _depth, _columns in (7, 5), (24, 48), (133, 70), (3300, 33):
    layer(
        f"linear {_depth}>{_columns}",
        f"float[n,{_depth}] x",
        "y = MatMul(x, w)",
        ROWS if _depth < 1000 else ROWS[:-1],
        w=normal(_depth, _columns, seed=1),
    )
layer(
    "linear with a prologue",
    "float[n,300] x",
    "t = Neg(x) y = Gemm <transB=1, alpha=0.5> (t, w, b)",
    ROWS,
    w=normal(40, 300, seed=1),
    b=normal(40, seed=2),
)
layer(
    "attention",
    "float[n,r,20] x, float[n,20,k] key, float[n,k,37] value, float[n,1,k] mask",
    "s = MatMul(x, key) t = Mul(s, c) u = Add(t, mask) p = Softmax(u) y = MatMul(p, value)",
    ("nrk", (2, 1, 1), (1, 7, 19), (3, 20, 130), (1, 13, 700), (0, 2, 2)),
    c=np.float32(0.2),
)


def convolution(
    name, channels, nodes, sizes=("nhw", (2, 9, 11), (1, 3, 3), (1, 22, 27)), **weights
):
    body = f"t = Transpose <perm=[0,3,1,2]> (x) {nodes} y = Transpose <perm=[0,2,3,1]> (c)"
    layer(name, f"float[n,h,w,{channels}] x", body, sizes, **weights)


convolution(
    "pointwise",
    300,
    "c = Conv(t, w)",
    ("nhw", (2, 5, 9), (1, 3, 3), (1, 22, 27)),
    w=learned(80, 300, 1, 1),
)
convolution("strided pointwise", 21, "c = Conv <strides=[2,3]> (t, w)", w=learned(19, 21, 1, 1))
convolution(
    "strided",
    10,
    "a = Conv <strides=[2,1], dilations=[1,2], pads=[1,2,0,3]> (t, w, b) c = Relu(a)",
    w=learned(32, 10, 2, 3),
    b=normal(32, seed=2),
)
convolution("Winograd", 40, "c = Conv <pads=[1,1,1,1]> (t, w)", w=learned(72, 40, 3, 3))
convolution(
    "transposed",
    12,
    "c = ConvTranspose <strides=[3,2], pads=[0,1,0,0]> (t, w, b)",
    w=learned(12, 17, 2, 3),
    b=normal(17, seed=2) / 10,
)
convolution(
    "separable",
    20,
    "d = Conv <group=20, pads=[1,1,1,1]> (t, v) c = Conv(d, w)",
    v=learned(20, 1, 3, 3),
    w=learned(24, 20, 1, 1),
)


@dataclass
class Reduced:
    native: Native
    formats: Open

    @classmethod
    def of(cls, batch, model):
        formats = Open(Scratch(batch.folder))
        return cls(batch.add(model, formats), formats)

    @property
    def schemes(self):
        return [
            scheme
            for scheme in SCHEMES.values()
            if all(
                site.kind in scheme.kinds
                and (scheme.at_points == Numbers.ABSENT or AT_POINTS in site.members)
                for site in self.formats.sites.values()
            )
        ]

    def weights(self, scheme, largest=127):
        return {
            value.name: Choice(scheme, largest).packed(self.formats.sites[name], member)
            for (name, member), value in self.formats.inputs.items()
        }


def error(have, want):
    assert have.shape == want.shape
    return np.linalg.norm(have.astype(np.float64) - want) / (np.linalg.norm(want) or 1)
