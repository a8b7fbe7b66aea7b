"""Random graphs, ONNX's operator cases and the traps, with nothing to hide a wrong kernel.

`NATIVE_SEEDS=1000:3000 pytest ...` tries other random graphs. A few of those fail where ONNX
Runtime departs from the standard: its ReduceMax can lose a NaN.
"""

import os

import pytest

from tests.backend.native.libraries import Batch
from tests.backend.native.steps import random_model
from tests.conformance.judge import assert_same_values, try_run
from tests.conformance.length import is_long_run
from tests.conformance.test_operator_cases import VARIANTS, cases  # noqa: F401
from tests.conformance.test_traps import TRAPS, read

SEEDS = range(*map(int, os.environ.get("NATIVE_SEEDS", "0:100").split(":")))


def check_all(subtests, folder, models):
    """Compare each named model with its original, and return how many have kernels."""
    batch, made = Batch(folder), []
    for name, model, feeds in models:
        with subtests.test(f"{name} compiles"):
            if feeds and (native := batch.add(model)).forms:
                made.append((name, native, feeds))
    batch.library()
    for name, native, feeds in made:
        with subtests.test(name):
            session = native.session()
            for feed in feeds:
                assert_same_values(try_run(native.original, feed), session.run(None, feed))
    return len(made)


@pytest.mark.parametrize("first", SEEDS[::100])
def test_random_graphs(subtests, tmp_path, first):
    models = ((f"seed {seed}", *random_model(seed)) for seed in range(first, first + 100))
    assert check_all(subtests, tmp_path, models) >= 50


def test_traps(subtests, tmp_path):
    assert check_all(subtests, tmp_path, ((path.stem, *read(path)) for path in TRAPS)) >= 25


@pytest.mark.slow
@pytest.mark.parametrize("variant", list(VARIANTS) if is_long_run() else ["dynamic"])
def test_operator_cases(subtests, tmp_path, cases, variant):  # noqa: F811
    varied = ((name, *VARIANTS[variant](*case)) for name, *case in cases)
    models = ((n, model, [feed]) for n, model, feed in varied if try_run(model, feed) is not None)
    assert check_all(subtests, tmp_path, models) >= (0 if variant == "all constant" else 200)
