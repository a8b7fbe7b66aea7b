"""Models, and a stand-in timer, so that no test depends on the machine's speed."""

import numpy as np

from graphkiln.search.precision.mix_model import FULL
from graphkiln.search.timing import Race, Timer
from tests.graphs import normal, write

SECONDS = {FULL: 10, "int8 by tensor": 2, "int8 balanced": 3, "int8 by row": 4, "int8 by block": 6}


class FixedTimer(Timer):
    """The profiler still runs, and says which layers and schemes there are."""

    def __init__(self, speed_up=2.0, seconds=SECONDS):
        self.speed_up, self.seconds = speed_up, seconds

    def race(self, baseline, candidate):
        return Race([self.speed_up] * 9, [1.0] * 9)

    def profile(self, *arguments):
        return [
            {key: self.seconds.get(key[1], 5) if isinstance(key, tuple) else 1 for key in run}
            for run in super().profile(*arguments)
        ]


def dense(*shape, seed):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def feed_forward(path, **settings):
    """Two layers: a MatMul with its bias, and two matmuls of one tensor."""
    text = """g (float[b,s,64] x) => (float[b,s,32] y) {
        p = MatMul(x, w1)  t = Add(p, b1)  h = Relu(t)
        u = MatMul(h, w2)  v = MatMul(h, w3)  y = Add(u, v) }"""
    weights = {"w1": dense(64, 96, seed=1), "b1": normal(96, seed=2)}
    weights |= {"w2": dense(96, 32, seed=3), "w3": dense(96, 32, seed=4)}
    return write(path, text, **weights | settings)


def residual(path):
    text = """g (float[b,16,h,w] x) => (float[b,16,?,?] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)  m = MaxPool<kernel_shape=[2,2]>(r)
        c = Conv<pads=[1,1,1,1]>(m, w2)  s = Add(c, m)  t = Relu(s)  y = Conv(t, w3) }"""
    kernels = {"w1": (16, 16, 3, 3), "w2": (16, 16, 3, 3), "w3": (16, 16, 1, 1)}
    weights = {name: dense(*kernels[name], seed=i) for i, name in enumerate(kernels)}
    return write(path, text, b1=normal(16), **weights)


def feeds(*shapes):
    return [{"x": normal(*shape, seed=10 + i)} for i, shape in enumerate(shapes)]


def l2(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
