"""Models, and a stand-in timer, so that no test depends on the machine's speed."""

import numpy as np

import graphkiln
from graphkiln.backend.native.reduced.schemes import Numbers
from graphkiln.search.precision.mixer import FULL, Layer
from graphkiln.search.timing import Race, Timer
from tests.graphs import normal, run, write
from tests.search.timers import compile_with

SECONDS = {FULL: 10, "int8 by row": 3, "int8 in two terms": 6}
SECONDS |= {Numbers.FLOAT32: 10, Numbers.INT16: 6, Numbers.BFLOAT16: 6.2, Numbers.INT8: 3}
SECONDS |= {Numbers.INT8_WEIGHTS: 8, Numbers.INT4: 2}


class FixedTimer(Timer):
    """The profiler still runs, and says which layers and schemes there are."""

    def __init__(self, speed_up=2.0, seconds=SECONDS):
        self.speed_up, self.seconds = speed_up, seconds

    def race(self, baseline, candidate):
        return Race([self.speed_up] * 9, [1.0] * 9)

    def check_load(self):
        pass

    def profile(self, folder, spec, feeds, account):
        runs = super().profile(folder, spec, feeds, account)
        return [{k: self._of(k, feed) for k in run} for run, feed in zip(runs, feeds, strict=True)]

    def _of(self, key, feed):
        if isinstance(key, Layer):  # Native layers are timed in one scheme at a time.
            return self.seconds.get(max(v[0] for k, v in feed.items() if k.startswith("format")), 5)
        return self.seconds.get(key[1], 5) if isinstance(key, tuple) else 1e-3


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


SAMPLES = feeds((2, 9, 64), (1, 30, 64))


def lowered(model, max_error=0.05, samples=SAMPLES, timer=None, **options):
    """The report, and the errors of the bundle's session as a user would measure them."""
    out = model.with_name("out")
    options |= {"max_error": max_error, "measure": False}
    report = compile_with(timer or FixedTimer(), model, out, samples=samples, **options)
    session = graphkiln.load_session(out, fallback=False)
    return report, [l2(session.run(None, feed)[0], run(model, feed)[0]) for feed in samples]
