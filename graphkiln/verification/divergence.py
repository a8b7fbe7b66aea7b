"""Find the first tensor in which two models part."""

import tempfile
from pathlib import Path

import onnx_ir as ir

from graphkiln.errors import GraphkilnError
from graphkiln.ir.load import load
from graphkiln.ir.save import save
from graphkiln.ort.session import OrtError, open_plain
from graphkiln.verification.compare import Tolerance, compare
from graphkiln.verification.reference import Reference

# Inner tensors have no measured noise floor, so only a gross difference counts at first.
_TOLERANCES = (1e-2, 1e-4)


def first_divergence(
    right: Path, wrong: Path, reference: Reference, work: Path, library: Path | None = None
) -> str | None:
    """The earliest tensor of `right` that has the same name in `wrong` and other values.

    `library` has the custom operators of `wrong`.
    """
    try:
        models = [load(path, work).model for path in (right, wrong)]
    except GraphkilnError:
        return None
    made = [{v.name: v for node in model.graph for v in node.outputs if v.name} for model in models]
    names: list[str] = [name for name in made[0] if name in made[1]]
    try:
        sessions = [
            open_plain(
                _exposing(model, [values[name] for name in names], work),
                reference.threads,
                library=library,
            )
            for model, values in zip(models, made, strict=True)
        ]
        for rtol in _TOLERANCES:
            for feed in reference.all_feeds:
                results = (session.run(names, feed) for session in sessions)
                for name, want, got in zip(names, next(results), next(results), strict=True):
                    distances = compare(want, got, (), Tolerance(0, 0))
                    if any(each.error > rtol * each.scale for each in distances):
                        return name
    except OrtError:  # The wrong model may not run at all.
        return None
    return None


def _exposing(model: ir.Model, values: list[ir.Value], work: Path) -> Path:
    model.graph.outputs.extend([value for value in values if not value.is_graph_output()])
    path = Path(tempfile.mkdtemp(dir=work)) / "exposed.onnx"
    save(model, path, external=True)
    return path
