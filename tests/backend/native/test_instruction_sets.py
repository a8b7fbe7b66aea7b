"""The kernels for each instruction set under the sanitizers, emulated where the host lacks it."""

import io
import math
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphkiln.backend.native import toolchain
from tests.backend.native.cases import CASES, SPECIALS, ints
from tests.backend.native.libraries import STRICT, Batch, assert_same_bits, graph, host_isa
from tests.backend.native.recurrent_cases import LAYERS
from tests.conformance.judge import assert_same_values
from tests.graphs import normal, run
from tests.needs import missing, program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SWEPT = [
    name
    for name in CASES
    if (" of float" not in name and " of int" not in name and " over " not in name)
    or name.startswith(("Div(", "Less(", "Cast", "Mean over", "Max over"))
]
# The runner is asked for one output: here the first of a layer's, or the last, by turns.
RECURRENT = [
    replace(layer, outputs=layer.outputs.split()[-(number % 2)], sizes=layer.sizes[:6])
    for number, layer in enumerate(LAYERS)
]
FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("kernels"))
    models = {name: CASES[name].model for name in SWEPT}
    models |= {name: graph("float[n] x", f"y = {name}(x)") for name in FUNCTIONS}
    models |= {layer: layer.model() for layer in RECURRENT}
    models["look-up"] = graph("float[n,1] x, int64[m,1] i, float[m,1,k] z", LOOK_UP)
    return {name: batch.add(model) for name, model in models.items()}


LOOK_UP = "t = Gather(x, i) y = Add(t, z)"


@pytest.fixture(scope="module", params=toolchain.INSTRUCTION_SETS)
def isa(request):
    isa = toolchain.INSTRUCTION_SETS[request.param]
    if isa.name == "avx512" and host_isa() != isa:
        pytest.skip("this CPU lacks AVX-512, and so does QEMU")
    return isa


def emulator_of(machine):
    """With Debian's C library for that machine. Zig takes over a minute to build a static one."""
    root = Path(f"/usr/{machine}-linux-gnu")
    if not (root / "lib/libc.so.6").exists():
        package = f"libc6-{'arm64' if machine == 'aarch64' else 'amd64'}-cross"
        missing(f"{root} has no C library; Debian's {package} installs it")
    return [program(f"qemu-{machine}-static"), "-cpu", "max", "-L", root]


def sanitized(isa, folder, *sources, library=None, flags=()):
    """The command of a program that is made of `sources` and the kernel library."""
    is_host = isa.machine == platform.machine()
    emulator = [] if is_host else emulator_of(isa.machine)
    flags = [
        *flags,
        "-fsanitize=undefined",
        "-fsanitize-trap=undefined",
        *["-fsanitize=address"] * is_host,
    ]
    objects = [
        each for each in toolchain.objects(isa, flags, folder, library) if each != "operators.o"
    ]
    cache = toolchain.cache_folder()
    common = [*isa.flags(), *toolchain.FLAGS, *STRICT, *flags, f"-I{toolchain.SOURCES}"]
    for source in sources:
        objects.append(f"{source.stem}.o")
        toolchain.compile_c([*common, "-O1", "-c", source, "-o", objects[-1]], folder, cache)
    link = [*objects, "-lm", "-o", "program"]
    if is_host:  # Zig has no run-time library for the address sanitizer.
        subprocess.run([program("gcc"), "-fsanitize=address", *link], cwd=folder, check=True)
    else:
        toolchain.compile_c([*isa.flags(), "-O2", "-s", *link], folder, cache)
    return [*emulator, folder / "program"]


@pytest.fixture(scope="module")
def runner(isa, made, tmp_path_factory):
    """The command of `runner.c`, with all the kernels."""
    folder = tmp_path_factory.mktemp("runner")
    (folder / "kernels.c").write_text(made["Exp"].batch.code())
    return sanitized(isa, folder, folder / "kernels.c", Path(__file__).with_name("runner.c"))


def test_the_library_agrees_with_scalar_loops_at_every_size(isa, tmp_path):
    command = sanitized(isa, tmp_path, Path(__file__).with_name("sweep.c"))
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 1_000_000  # The elements that it has compared.


def call(runner, native, feeds):
    """The output of a model that is one kernel, for each feed."""
    saved = onnx.load(native.path).graph
    (node,), request = saved.node, io.BytesIO()
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in saved.initializer}
    for feed in feeds:
        request.write(np.int64(list(native.batch.sources).index(node.op_type)).tobytes())
        for array in map((weights | feed).get, node.input):
            request.write(np.int64([array.ndim, *array.shape]).tobytes() + array.tobytes())
    done = subprocess.run(runner, input=request.getvalue(), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stderr.decode()[:3000]}")
    reply = io.BytesIO(done.stdout)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(saved.output[0].type.tensor_type.elem_type)

    def take(dtype, count):
        return np.frombuffer(reply.read(count * np.dtype(dtype).itemsize), dtype)

    shapes = (take(np.int64, take(np.int64, 1)[0]) for _ in feeds)
    return [take(dtype, math.prod(shape)).reshape(shape) for shape in shapes]


def test_each_kernel_is_right_and_stays_in_bounds(subtests, made, runner):
    for name in SWEPT:
        with subtests.test(name):
            case = CASES[name]
            for feed, have in zip(case.feeds, call(runner, made[name], case.feeds), strict=True):
                check = assert_same_bits if case.is_exact else assert_same_values
                check(run(case.model, feed)[0], have, str([each.shape for each in feed.values()]))


def test_each_recurrent_layer_is_right_and_stays_in_bounds(made, runner):
    for layer in RECURRENT:
        feeds = layer.feeds()
        for feed, have in zip(feeds, call(runner, made[layer], feeds), strict=True):
            assert_same_values(run(made[layer].original, feed)[0], have, str(layer))


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_is_checked_before_it_is_used(made, runner, index):
    feed = {"x": normal(3, 1), "z": normal(1, 1, 40)} | ints(i=[[index]])
    with pytest.raises(RuntimeError, match="status 1: Gather: an index is out of bounds"):
        call(runner, made["look-up"], [feed])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_five_units_in_the_last_place(made, runner, name):
    spread = np.arange(0, 2**32, 20011).astype(np.uint32).view(np.float32)
    x = np.concatenate([SPECIALS, np.linspace(-105, 105, 200_000, dtype=np.float32), spread])
    (have,) = call(runner, made[name], [{"x": x}])
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](x.astype(np.float64))
        want = exact.astype(np.float32)
    is_special = ~np.isfinite(want) | (exact == 0)
    assert_same_bits(want[is_special], have[is_special])
    errors = np.abs(have[~is_special] - exact[~is_special]) / np.spacing(np.abs(want[~is_special]))
    assert errors.max() <= 5, x[~is_special][errors.argmax()]
