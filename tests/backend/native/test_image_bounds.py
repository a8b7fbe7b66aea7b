"""The kernels for images under the sanitizers, at each vector width, cut up for many cores."""

from pathlib import Path

import onnx
import pytest

from graphkiln.backend.native import toolchain
from tests.backend.native.image_cases import IMAGES
from tests.backend.native.libraries import Batch, host_isa
from tests.backend.native.test_instruction_sets import call, sanitized
from tests.conformance.judge import assert_same_values
from tests.graphs import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
# Their inputs and results are stored with the channels last.
SINGLE = [name for name in IMAGES if name.startswith("Conv")]
WIDE = "-DLANES=16", f'-DVECTOR_HEADER="{HERE / "wide_vectors.h"}"'
FILES = (
    "convolution",
    "depthwise",
    "direct",
    "filter",
    "patches",
    "scratch",
    "tile",
    "window_tile",
    "winograd",
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("images"))
    made = {name: batch.add(IMAGES[name].model) for name in SINGLE}
    for native in made.values():  # What follows the kernel only copies.
        model = onnx.load(native.path, load_external_data=False)
        del model.graph.node[1:]
        onnx.save(model, native.path)
    return made


@pytest.mark.parametrize("name", toolchain.INSTRUCTION_SETS)
def test_each_convolution_is_right_and_stays_in_bounds(subtests, made, name, tmp_path, monkeypatch):
    isa, flags = toolchain.INSTRUCTION_SETS[name], ()
    if name == "avx512" and host_isa() != isa:
        isa, flags = host_isa(), WIDE
    code = made[SINGLE[0]].batch.code().replace(".cache_share = 70", ".cache_share = 5")
    assert ".cache_share = 5" in code
    monkeypatch.setenv("THREADS", "64")
    (tmp_path / "kernels.c").write_text(code)
    library = [toolchain.SOURCES / f"{each}.c" for each in FILES]
    sources = tmp_path / "kernels.c", HERE / "runner.c"
    runner = sanitized(isa, tmp_path, *sources, library=library, flags=flags)
    for each in SINGLE:
        with subtests.test(each):
            case = IMAGES[each]
            for feed, have in zip(case.feeds, call(runner, made[each], case.feeds), strict=True):
                (want,) = run(case.model, feed)  # A single channel may stand anywhere.
                assert_same_values(want.squeeze(), have.squeeze(), str(feed["x"].shape))
