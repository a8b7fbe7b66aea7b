"""Random graphs, ONNX's operator cases and the traps, with nothing to hide a wrong kernel.

`NATIVE_SEEDS=1000:3000 pytest ...` tries other random graphs.
"""

import itertools
import os

import pytest

from tests.backend.native.libraries import Batch
from tests.backend.native.steps import random_model
from tests.conformance.fuzz.oracle import Oracle
from tests.conformance.judge import assert_same_values, try_run
from tests.conformance.length import is_long_run
from tests.conformance.test_operator_cases import VARIANTS, cases  # noqa: F401
from tests.conformance.test_traps import TRAPS, read

SEEDS = range(*map(int, os.environ.get("NATIVE_SEEDS", "0:100").split(":")))


def assert_like_original(model, feed, have):
    assert_same_values(try_run(model, feed), have)


def assert_oracle_agrees(model, feed, have):
    """It knows what is open, such as whether a ReduceMax keeps a NaN."""
    oracle = Oracle(model, feed, try_run(model, feed))
    assert [oracle.fault(*each) for each in enumerate(have)] == [None] * len(oracle.wanted)


def check_all(subtests, folder, models, check=assert_like_original):
    """Compare each named model with its original, and return how many have kernels."""
    batch, made = Batch(folder), []
    for name, model, feeds in models:
        with subtests.test(f"{name} compiles"):
            if feeds and (native := batch.add(model)).forms:
                made.append((name, native, feeds))
    batch.library()
    for name, native, feeds in made:
        with subtests.test(name):
            sessions = [native.session()]
            sessions += [native.joined_session()] if native.joined()[1] else []
            for feed, session in itertools.product(feeds, sessions):
                check(native.original, feed, session.run(None, feed))
    return len(made)


@pytest.mark.parametrize("first", SEEDS[::100])
def test_random_graphs(subtests, tmp_path, first):
    models = ((f"seed {seed}", *random_model(seed)) for seed in range(first, first + 100))
    assert check_all(subtests, tmp_path, models, assert_oracle_agrees) >= 50


def test_traps(subtests, tmp_path):
    assert check_all(subtests, tmp_path, ((path.stem, *read(path)) for path in TRAPS)) >= 25


@pytest.mark.slow
@pytest.mark.parametrize("variant", list(VARIANTS) if is_long_run() else ["dynamic"])
def test_operator_cases(subtests, tmp_path, cases, variant):  # noqa: F811
    varied = ((name, *VARIANTS[variant](*case)) for name, *case in cases)
    models = ((n, model, [feed]) for n, model, feed in varied if try_run(model, feed) is not None)
    assert check_all(subtests, tmp_path, models) >= (0 if variant == "all constant" else 200)
