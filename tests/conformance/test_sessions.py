"""Every trap and fault gives a right session, whatever verification saw and wherever it opens.

Each is compiled by default, without verification, and with one sample of ones. Each of those
bundles is opened here, and on the oldest ONNX Runtime that we allow: by `load_session`, by its
fallback, and as the portable graph that the manifest names.
"""

import os
import pickle
import subprocess
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphkiln
from tests.conformance import built_faults, deployed
from tests.conformance.judge import assert_same_values, try_run
from tests.conformance.test_traps import TRAPS
from tests.conformance.text_models import read
from tests.devices import HOME
from tests.graphs import parse
from tests.needs import missing

ROOT = Path(__file__).parents[2]
FAULTS = sorted(Path(__file__).with_name("faults").glob("*.onnxtxt"))


@dataclass
class Case:
    make: Callable
    """Gives the model and its feeds."""
    is_verified: bool = False
    """Whether its verdict must be `verified`. Any other's session must be right all the same."""
    options: dict = field(default_factory=dict)
    meaning: onnx.ModelProto | None = None
    """What it is compared with, if ONNX Runtime does not run the model itself."""
    compare: Callable = lambda model, want, have: assert_same_values(want, have)
    needs_locale: bool = False


def within_one_step(model, want, have):
    """Integer kernels round once where the original rounds each float."""
    (last,) = (node for node in model.graph.node if node.output[0] == "y")
    (step,) = (each for each in model.graph.initializer if each.name == last.input[1])
    np.testing.assert_allclose(have, want, 0, 1.001 * onnx.numpy_helper.to_array(step))


def same_boxes(_, want, have):
    """Rows may swap, and the last may be others, where their scores are all but equal."""
    want, have = want[0][0], have[0][0]
    np.testing.assert_allclose(have[:, 4], want[:, 4], 0, 2e-7)
    sure = have[have[:, 4] > want[-1, 4] + 4e-7]
    assert len(sure) >= 100
    assert np.isclose(sure[:, None], want, 1e-5, 2e-7).all(-1).any(-1).all()


CASES = {path.stem: Case(partial(read, path), is_verified=True) for path in TRAPS}
CASES |= {path.stem: Case(partial(read, path)) for path in FAULTS}
CASES |= {
    "annotations": Case(built_faults.annotations),
    "nms-finds-nothing": Case(built_faults.nms_finds_nothing),
    "qdq-cnn": Case(built_faults.qdq_cnn, compare=within_one_step),
    "scaled-layer": Case(built_faults.scaled_layer),
    "tied-table": Case(built_faults.tied_table),
    "topk-near-ties": Case(built_faults.topk_near_ties, compare=same_boxes),
    "winograd-exact-zero": Case(built_faults.winograd_exact_zero, options={"threads": 1}),
}
CASES["string-normalizer-locale"].needs_locale = True
CASES["opset6-prelu-upgrade"].options = {"opset": 13}
CASES["opset6-prelu-upgrade"].meaning = parse("""g (float[1,2,2,2] x) => (float[1,2,2,2] y)
    <float[2,1,1] slope = {0.1, 0.5}> { y = PRelu (x, slope) }""")


@pytest.fixture(scope="module")
def oldest():
    """A function that runs a bundle in a process with the oldest ONNX Runtime, and numpy alone."""
    if not (HOME / "oldest/installed").exists():
        yield lambda *_: missing("`make devices` installs the oldest ONNX Runtime")
        return
    command = [HOME / "oldest/bin/python", "-P", deployed.__file__]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as host:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        version = pickle.load(host.stdout).split(".")
        floors = {f"onnxruntime>={'.'.join(version[:count])}" for count in (2, 3)}
        assert floors.intersection(project["dependencies"])

        def ask(bundle, feeds):
            pickle.dump((bundle, feeds), host.stdin)
            host.stdin.flush()
            return pickle.load(host.stdout)

        yield ask


def open_original(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def ones(model, feed):
    """Ones in the shapes of `feed`. Where the original refuses that, only its floats are ones."""
    is_bfloat16 = any(each.dtype == np.uint16 for each in feed.values())
    if is_bfloat16:
        return {name: np.ones(each.shape, np.float32) for name, each in feed.items()}
    every = {k: np.full_like(v, "1" if v.dtype == object else 1) for k, v in feed.items()}
    floats = feed | {name: each for name, each in every.items() if each.dtype.kind == "f"}
    return floats if try_run(model, every) is None else every


def test_all_faults_are_found():
    assert len(FAULTS) >= 16


@pytest.mark.parametrize("name", CASES)
def test_the_session_is_right_in_four_ways(name, subtests, oldest, tmp_path):
    case = CASES[name]
    model, feeds = case.make()
    onnx.save(model, source := tmp_path / "model.onnx")
    ways = {"by default": {}, "without verification": {"verify": False}}
    if case.needs_locale and try_run(model, feeds[0]) is None:  # No session of it opens here.
        for options in ways.values():
            report = graphkiln.compile(source, tmp_path / "bundle", **options)
            assert report.summary.verdict == "unverified"
        return
    if feeds:  # No input fits a model whose sizes are declared as 0, so it only has to open.
        ways["with ones"] = {"samples": [ones(case.meaning or model, feeds[0])]}
    original = open_original(case.meaning or model)
    wanted = [deployed.outputs(original, feed) for feed in feeds]

    def assert_right(results):
        assert not isinstance(results, str), results
        for want, have in zip(wanted, results, strict=True):
            case.compare(model, want, have)

    for way, options in ways.items():
        bundle = tmp_path / way
        with subtests.test(way):
            report = graphkiln.compile(source, bundle, measure=False, **options, **case.options)
            # On an even image, one last digit reorders hundreds of tied scores. Verification
            # cannot tell that from a fault, and leaves the layer to ONNX Runtime.
            if (name, way) != ("topk-near-ties", "with ones"):
                assert not [blame for blame in report.blamed if blame.owner == "graphkiln"]
            if case.is_verified and not options:
                assert report.summary.verdict == "verified", report.summary.reason
            assert_right(deployed.answer(deployed.loaded, bundle, feeds))
            assert_right(deployed.answer(deployed.from_manifest, bundle, feeds))
        with subtests.test(f"{way}, on the oldest ONNX Runtime"):
            for results in oldest(bundle, feeds).values():
                assert_right(results)
