"""ONNX's own operator test cases, compared with what ONNX Runtime makes of the original.

A failure names its case. `OPERATOR_CASE=test_abs pytest ...` runs only that one.
"""

import os
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from graphkiln.ort import kernels
from tests.conformance.judge import assert_faithful, compiled, passes_checker, try_run
from tests.conformance.length import is_long_run
from tests.conformance.observed import assert_facts_hold
from tests.outlines import fused

pytestmark = [pytest.mark.timeout(3600), pytest.mark.slow]
CHOSEN = os.environ.get("OPERATOR_CASE")


def is_random(model):
    return any(
        node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in model.graph.node
    )


@pytest.fixture(scope="module")
def cases():
    """The name, model and feed of every case with repeatable results; the large in a long run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        listed = load_model_tests(kind="node")
    found = []
    for case in sorted(listed, key=lambda case: case.name):
        if CHOSEN and case.name != CHOSEN:
            continue
        model = case.model
        for entry in model.opset_import:
            if entry.domain == "":
                entry.version = min(entry.version, kernels.newest_opset())
        names = [value.name for value in model.graph.input]
        values = (np.asarray(v) if isinstance(v, np.generic) else v for v in case.data_sets[0][0])
        feed = dict(zip(names, values, strict=False))
        is_plain = not any(isinstance(value, onnx.TensorProto) for value in feed.values())
        is_quick = len(model.graph.node) <= 8 and case.model.ByteSize() + bulk(feed) < 50_000
        is_wanted = is_plain and not is_random(model) and (is_quick or is_long_run())
        if is_wanted and oldest(model) >= kernels.OLDEST_OPSET and passes_checker(model, False):
            found.append((case.name, model, feed))
    return found


def bulk(feed):
    return sum(getattr(value, "nbytes", 0) for value in feed.values())


def oldest(model):
    return min((e.version for e in model.opset_import if not e.domain), default=99)


def copy(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def with_constants(model, feed, names):
    """The case with those of `names` that are tensors stored in the model."""
    model = copy(model)
    tensors = {value.name for value in model.graph.input if value.type.HasField("tensor_type")}
    fixed = [name for name in names if name in tensors]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feed[n], n) for n in fixed)
    if model.ir_version >= 4:
        kept = [value for value in model.graph.input if value.name not in fixed]
        del model.graph.input[:]
        model.graph.input.extend(kept)
    return model, {name: value for name, value in feed.items() if name not in fixed}


def with_dynamic_sizes(model, feed):
    model = copy(model)
    for value in (*model.graph.input, *model.graph.output):
        if value.type.HasField("tensor_type"):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    return model, feed


def with_constant_settings(model, feed):
    return with_constants(model, feed, list(feed)[1:])


VARIANTS = {
    "as given": lambda model, feed: (model, feed),
    "all constant": lambda model, feed: with_constants(model, feed, feed),
    "constant settings": with_constant_settings,
    "dynamic": lambda model, feed: with_dynamic_sizes(*with_constant_settings(model, feed)),
}


def check_each(subtests, cases, variant, check):
    """One subtest for each case. Listing the cases takes seconds, too long to do in collection.

    In the quick run, neighbouring variants share the cases out between them.
    """
    ran, step = 0, 1 if CHOSEN or is_long_run() else 2
    for name, *case in cases[list(VARIANTS).index(variant) % step :: step]:
        model, feed = VARIANTS[variant](*case)
        if try_run(model, feed) is not None:
            ran += 1
            with subtests.test(name):
                check(model, feed)
    assert ran >= (1 if CHOSEN else 1000 // step)


@pytest.mark.parametrize("variant", list(VARIANTS)[: None if is_long_run() else 2])
def test_compiled_cases_give_the_same_values(subtests, cases, variant):
    check_each(subtests, cases, variant, lambda m, feed: assert_faithful(m, compiled(m)[0], [feed]))


@pytest.mark.parametrize("variant", list(VARIANTS)[: None if is_long_run() else 1])
@pytest.mark.exhaustive
def test_fused_cases_give_the_same_values(subtests, cases, variant):
    check_each(subtests, cases, variant, lambda model, feed: fused(model, [feed]))


@pytest.mark.parametrize("variant", list(VARIANTS)[0 if is_long_run() else 2 :])
def test_inferred_facts_agree_with_the_run(subtests, cases, variant):
    check_each(subtests, cases, variant, lambda model, feed: assert_facts_hold(model, [feed]))
