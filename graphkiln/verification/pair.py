"""Compare any two models, such as another tool's output with its input."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from graphkiln.errors import invalid_options
from graphkiln.ir.load import load
from graphkiln.ort import kernels
from graphkiln.ort.session import Session
from graphkiln.report import DIFFERENT, Verification
from graphkiln.runtime.manifest import PORTABLE
from graphkiln.runtime.session import load_session
from graphkiln.verification.compare import Tolerance
from graphkiln.verification.divergence import first_divergence
from graphkiln.verification.reference import Reference
from graphkiln.verification.samples import read_samples


def verify_pair(
    a: Path, b: Path, samples: Sequence[Path], work: Path, tests: int | None, tolerance: Tolerance
) -> Verification:
    """Check that `b`, a model or a bundle, can stand in for the model `a`."""
    if tests is not None and tests < 1:
        raise invalid_options(f"num_tests must be 1 or more, not {tests}")
    for name, value in vars(tolerance).items():
        if value is not None and not 0 <= value < math.inf:
            raise invalid_options(f"{name} must be 0 or more, not {value}")
    session = load_session(b) if b.is_dir() else None
    original, other = load(a, work), load(b / PORTABLE if session else b, work)
    for loaded in (original, other):
        kernels.check_readable(loaded.model, loaded.path.name)
    if (fault := _interface_fault(original.model.graph, other.model.graph)) is not None:
        return Verification(verdict=DIFFERENT, reason=f"{b.name} {fault}")
    feeds = read_samples(samples, original.model.graph)
    reference = Reference(original, work, feeds, {}, tests=tests, tolerance=tolerance)
    # A finished session cannot be seeded, so a bundle with random operators is judged by its
    # portable graph.
    if session is not None and not reference.seeds:
        return reference.check(lambda: Session(session))
    result = reference.check_model(other.path)
    if result.verdict == DIFFERENT and result.outputs:
        tensor = first_divergence(
            reference.seeded(a), reference.seeded(other.path), reference, work
        )
        if tensor is not None:
            result.reason = f"{result.reason}; the first tensor that diverges is {tensor!r}"
    return result


def _interface_fault(original: ir.Graph, other: ir.Graph) -> str | None:
    """What would break a program that was written for `original`. Further outputs do not."""
    for kind, ours, theirs in (
        ("input", original.inputs, other.inputs),
        ("output", original.outputs, other.outputs),
    ):
        names = {value.name for value in theirs}
        if missing := [value.name for value in ours if value.name not in names]:
            return f"has no {kind} {missing[0]!r}"
    known = {value.name for value in original.inputs}
    added = [v.name for v in other.inputs if v.name not in known and not v.is_initializer()]
    return f"needs a further input, {added[0]!r}" if added else None
