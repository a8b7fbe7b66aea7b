"""Each scheme under the sanitizers, for each instruction set, and on a CPU with no dot product."""

from pathlib import Path

import onnx
import pytest

from graphkiln.backend.native import toolchain
from graphkiln.backend.native.reduced.schemes import SCHEMES
from tests.backend.native.libraries import Batch, host_isa
from tests.backend.native.reduced.cases import ERRORS, LAYERS, Reduced, error
from tests.backend.native.test_instruction_sets import call, sanitized
from tests.graphs import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
# An emulator takes long over more.
MOST_ELEMENTS = 30_000


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("reduced"))
    made = {name: Reduced.of(batch, model) for name, (model, _) in LAYERS.items()}
    for layer in made.values():  # What follows the kernel only copies.
        model = onnx.load(layer.native.path, load_external_data=False)
        del model.graph.node[1:]
        onnx.save(model, layer.native.path)
    return made


@pytest.mark.parametrize("name", toolchain.INSTRUCTION_SETS)
def test_each_scheme_is_right_and_stays_in_bounds(subtests, made, name, tmp_path):
    isa = toolchain.INSTRUCTION_SETS[name]
    if name == "avx512" and host_isa() != isa:
        pytest.skip("this CPU lacks AVX-512, and so does QEMU")
    (tmp_path / "kernels.c").write_text(made["attention"].native.batch.code())
    sources = tmp_path / "kernels.c", HERE.with_name("runner.c"), HERE / "plain_cpu.c"
    library = [each for each in toolchain.SOURCES.glob("*.c") if each.name != "cpu.c"]
    runner = sanitized(isa, tmp_path, *sources, library=library)
    for each, layer in made.items():
        feeds = [feed for feed in LAYERS[each][1] if feed["x"].size < MOST_ELEMENTS]
        wanted = [run(LAYERS[each][0], feed)[0] for feed in feeds]
        ways = [(scheme, 127) for scheme in layer.schemes] + [(SCHEMES["int8"], 63)]
        for scheme, largest in ways:
            with subtests.test(f"{each} in {scheme.name}, up to {largest}"):
                weights = layer.weights(scheme, largest)
                whole = [feed | weights for feed in feeds]
                found = call(runner, layer.native, whole)
                assert max(map(error, found, wanted)) < ERRORS[scheme.name] * 127 / largest
                (plain,) = call(["env", "PLAIN_CPU=1", *runner], layer.native, whole[-2:-1])
                assert error(plain, found[-2]) <= (1e-6 if scheme.name == "bf16" else 0)
