"""Decide whether a compiled model can stand in for its original, without our own verifier."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import graphkiln
from tests.graphs import run

# (rtol, atol); every other element type must match exactly.
TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-7, 1e-9)}


def compiled(model, **options):
    """The portable graph from the rules alone, and how often each rule fired."""
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        source.write_bytes(model.SerializeToString())
        report = graphkiln.compile(source, result, verify=False, **options)
        assert not report.blamed, report.blamed
        fired = Counter()
        for stage in report.stages:
            fired.update({rule.name: rule.fired for rule in stage.rules if rule.fired})
        return onnx.load(result), fired


def try_run(model, feed):
    """The outputs, or None if ONNX Runtime cannot run the model on this feed."""
    try:
        return run(model, feed)
    except Exception:  # Its errors share no base class.
        return None


def passes_checker(model, full):
    try:
        onnx.checker.check_model(model, full_check=full)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def interface(model):
    """What a caller sees. Before IR version 4, initializers are listed as inputs but are none."""
    graph = model.graph
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if model.ir_version >= 4 or each.name not in defaults]
    return {
        "inputs": [(each.name, each.type, each.name in defaults) for each in inputs],
        "outputs": [(each.name, each.type) for each in graph.output],
        "metadata": {entry.key: entry.value for entry in model.metadata_props},
        "opsets": {entry.domain: entry.version for entry in model.opset_import},
        "ir_version": model.ir_version,
    }


def assert_same_values(want, have, where="output"):
    """Compare tensors, sequences, maps and empty optionals."""
    assert type(have) is type(want), where
    if isinstance(want, dict):
        assert have.keys() == want.keys(), where
        assert_same_values(list(want.values()), [have[key] for key in want], where)
    elif isinstance(want, list):
        assert len(have) == len(want), where
        for index, pair in enumerate(zip(want, have, strict=True)):
            assert_same_values(*pair, f"{where}[{index}]")
    else:
        dtype = np.float32 if isinstance(want, float) else None
        want, have = np.asarray(want, dtype), np.asarray(have, dtype)
        assert (have.dtype, have.shape) == (want.dtype, want.shape), where
        if want.dtype.name in TOLERANCES:
            rtol, atol = TOLERANCES[want.dtype.name]
            np.testing.assert_allclose(have, want, rtol, atol, equal_nan=True, err_msg=where)
        else:
            np.testing.assert_array_equal(have, want, err_msg=where)


def assert_faithful(original, result, feeds):
    """The result is valid, has the same interface, is not bloated, and gives the same values."""
    assert feeds
    onnx.checker.check_model(result, full_check=passes_checker(original, full=True))
    assert interface(result) == interface(original)
    assert result.ByteSize() <= 10 * original.ByteSize() + 1_000_000
    for index, feed in enumerate(feeds):
        assert_same_values(run(original, feed), run(result, feed), f"feed {index}, output")


def assert_settled(result):
    """A second compile finds nothing to do."""
    again, fired = compiled(result)
    assert not fired
    assert again.SerializeToString() == result.SerializeToString()
