"""What a kernel learns of its session's threads."""

import numpy as np
import onnx
import pytest

from graphkiln.backend.native import toolchain
from graphkiln.ir.native import DOMAIN
from tests.backend.native.libraries import STRICT, host_isa, open_with

CODE = """
#include "library.h"

static Error count(Call *call) {
    void *data = NULL;
    TRY(get_output(call, 0, 1, (int64_t[]){1}, &data));
    *(int64_t *)data = thread_count(call);
    return NULL;
}

const Kernel KERNELS[] = {{"Count", count, 1, 1, (const int[]){7, 7}}};
const int KERNEL_COUNT = 1;
"""
MODEL = f"""
<ir_version: 10, opset_import: ["" : 21, "{DOMAIN}" : 1]>
g (int64[1] x) => (int64[1] y) {{ y = {DOMAIN}.Count(x) }}
"""


@pytest.fixture(scope="module")
def count_in_session(tmp_path_factory):
    library = toolchain.build_library(CODE, host_isa(), tmp_path_factory.mktemp("pool"), STRICT)
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    return lambda threads: open_with(library, model, threads).run(None, {"x": np.int64([0])})[0][0]


def test_a_session_of_one_thread_counts_one_whatever_the_cores(count_in_session):
    assert count_in_session(1) == 1


@pytest.mark.parametrize("threads", [2, 3, 12])
def test_a_pool_is_counted(count_in_session, threads):
    """A busy host may hide the count from one session, and hybrid CPUs ask for four times it."""
    assert any(count_in_session(threads) in (threads, 4 * threads) for _ in range(50))
