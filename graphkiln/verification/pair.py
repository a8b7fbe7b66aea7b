"""Compare any two models, such as another tool's output with its input."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from graphkiln.errors import invalid_options
from graphkiln.ir.load import load
from graphkiln.options import Options
from graphkiln.ort import kernels
from graphkiln.ort.session import Session
from graphkiln.report import DIFFERENT, Verification
from graphkiln.runtime.manifest import Manifest
from graphkiln.runtime.session import HostMismatchWarning, choose
from graphkiln.verification.budget import check_budget
from graphkiln.verification.compare import Tolerance
from graphkiln.verification.cutting import SavedSession
from graphkiln.verification.divergence import first_divergence
from graphkiln.verification.reference import Reference, Runnable
from graphkiln.verification.samples import read_samples


def verify_pair(
    a: Path,
    b: Path,
    samples: Sequence[Path],
    work: Path,
    tests: int | None,
    *,
    tolerance: Tolerance,
    budget: Options,
) -> Verification:
    """Check that `b`, a model or a bundle, can stand in for the model `a`.

    Of `budget`, only `max_error` and `error_metric` count.
    """
    if tests is not None and tests < 1:
        raise invalid_options(f"num_tests must be 1 or more, not {tests}")
    for name, value in vars(tolerance).items():
        if value is not None and not 0 <= value < math.inf:
            raise invalid_options(f"{name} must be 0 or more, not {value}")
        if value is not None and budget.max_error:
            raise invalid_options(f"{name} has no effect with max_error; give one of them")
    if budget.max_error and samples and tests is not None:
        raise invalid_options("num_tests has no effect with max_error, as the samples decide")
    chosen, graph = None, b
    if b.is_dir():
        model = a.stem if len(Manifest.read_all(b)) > 1 else None
        chosen, graph = choose(b, model=model), Manifest.read(b, model).portable(b)
    if chosen is not None and chosen.doubt is not None:
        warnings.warn(chosen.doubt, HostMismatchWarning, stacklevel=3)
    original, other = load(a, work), load(graph, work)
    for loaded in (original, other):
        kernels.check_readable(loaded.model, loaded.path.name)
    if (fault := _interface_fault(original.model.graph, other.model.graph)) is not None:
        return Verification(verdict=DIFFERENT, reason=f"{b.name} {fault}")
    feeds = read_samples(samples, original.model.graph)
    if budget.max_error:
        tests = 0 if feeds else tests
        reference = Reference(original, work, feeds, {}, tests=tests, metrics=budget.error_metric)

        def opened() -> Runnable:
            return Session(chosen.session) if chosen else reference.open_other(other.path)

        return check_budget(reference, opened, budget.max_error)
    reference = Reference(original, work, feeds, {}, tests=tests, tolerance=tolerance)
    # A finished session cannot be seeded, so a bundle with random operators is judged by its
    # portable graph.
    if chosen is not None and not reference.seeds:
        return reference.check(lambda: Session(chosen.session), SavedSession(b, chosen.specs))
    if chosen is None and tests is None:
        reference.learn_from(other)
    result = reference.check_model(other.path, is_ours=chosen is not None)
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
