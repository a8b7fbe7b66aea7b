"""The library cuts its work by the number of threads, and that changes no bit of a result."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import benchmarks
from graphkiln.backend.native import toolchain
from tests.backend.native.libraries import (
    STRICT,
    Batch,
    assert_same_bits,
    graph,
    host_isa,
    open_with,
)
from tests.backend.native.quantised.cases import DYNAMIC, PER_COLUMN, nbits, rescaled
from tests.backend.native.recurrent_cases import LINEAR, Layer
from tests.graphs import normal


def of_x(body, *shapes, **settings):
    """A model whose input `x` has these shapes, which differ in their first size."""
    sizes = ",".join(["n", *map(str, shapes[0][1:])])
    return graph(f"float[{sizes}] x", body, **settings), [{"x": normal(*s)} for s in shapes]


def attention():
    """The first row's sums overflow. The others' weights would underflow if they were rescaled."""
    inputs = "float[a,n,16] q, float[a,16,m] k, float[a,m,20] v"
    model = graph(inputs, "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)")
    plain = {"q": normal(3, 131, 16), "k": normal(3, 16, 600), "v": normal(3, 600, 20)}
    extreme = {name: np.zeros_like(array) for name, array in plain.items()}
    extreme["q"][:, 1:, 0], extreme["k"][:, 0, 1:], extreme["v"][:, 1:] = 1, -86, 3e38
    return model, [plain, extreme]


BLOCKS, BLOCK_WEIGHTS = nbits(4, 32, 608, 300, has_zeros=True)
# With AVX-512, the tile for up to four rows is as wide as one thread's task, and cannot be cut.
FEW = 5 if host_isa() == toolchain.INSTRUCTION_SETS["avx512"] else 3
GRU = Layer("GRU", 300, attributes=(LINEAR,))
CASES = {
    "Linear": of_x(
        "t = Neg(x) y = MatMul(t, w)", (1, 800), (29, 800), (301, 800), w=normal(800, 203)
    ),
    "MatMul": of_x(
        "t = Transpose <perm=[0,2,1]> (x) y = MatMul(x, t)", (1, 131, 300), (3, 131, 300)
    ),
    "Attention": attention(),
    "Softmax": of_x("y = Softmax(x)", (301, 203)),
    "Norm": of_x("y = LayerNormalization(x, g)", (301, 203), g=normal(203)),
    "Loop": of_x("t = Tanh(x) u = Mul(t, x) y = ReduceSum(u, a)", (301, 203), a=[0]),
    "GroupNorm": of_x(
        "c = Conv(x, w) i = InstanceNormalization(c, g, g) "
        "y = GroupNormalization <num_groups=5> (i, g, g)",
        (2, 3, 23, 29),
        outputs="float[n,150,23,29] y",
        w=normal(150, 3, 1, 1),
        g=normal(150),
    ),
    "IntegerLinear": (
        graph("float[n,100] x", DYNAMIC + rescaled("y"), **PER_COLUMN),
        [{"x": normal(701, 100)}],
    ),
    "BlockLinear": of_x(BLOCKS, (FEW, 608), (77, 608), outputs="float[n,300] t", **BLOCK_WEIGHTS),
    "GRU": (GRU.model(), [GRU.feed(3, 2), GRU.feed(3, 50)]),
    "copies": of_x(
        "t = Concat <axis=1> (x, x) y = Gather(t, i)", (301, 203), i=np.arange(300, 0, -1)
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The models, and a library whose count of threads can be set and whose tasks are logged."""
    batch = Batch(tmp_path_factory.mktemp("threads"))
    natives = {name: batch.add(model) for name, (model, _) in CASES.items()}
    code = batch.code() + Path(benchmarks.__file__).with_name("tasks.c").read_text()
    with pytest.MonkeyPatch.context() as patch:
        # As flags of the whole build, these would keep it from using the other tests' objects.
        wraps = "-Wl,--wrap=run_tasks", "-Wl,--wrap=thread_count"
        patch.setattr(toolchain, "_LINK_FLAGS", (*toolchain._LINK_FLAGS, *wraps))
        return natives, toolchain.build_library(code, host_isa(), batch.folder, STRICT)


@pytest.mark.parametrize("name", CASES)
def test_more_threads_get_more_tasks_and_the_same_bits(made, name):
    natives, path = made
    assert name in natives[name].forms or name == "copies"
    session, library = open_with(path, str(natives[name].joined()[0])), ctypes.CDLL(path)
    threads, logged = (ctypes.c_int64.in_dll(library, n) for n in ("THREADS", "ENTRY_COUNT"))
    for feed in CASES[name][1]:
        results, tasks = [], []
        # With the finest cut first, what it left out could not be the coarser one's in the arena.
        for count in 64, 16, 1:
            threads.value, logged.value = count, 0
            results.append(session.run(None, feed)[0])
            tasks.append(logged.value)
        assert min(tasks[:2]) > tasks[2]
        assert_same_bits(results[2], results[0])
        assert_same_bits(results[2], results[1])
