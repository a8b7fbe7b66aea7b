"""The public functions that edit or compare model files. None of them optimises or runs a model."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graphkiln.driver import admission, faults, outlining
from graphkiln.files import output
from graphkiln.ir import inline, limits
from graphkiln.ir.equality import first_difference
from graphkiln.ir.load import Loaded, load
from graphkiln.ir.read import invalid
from graphkiln.ir.save import save
from graphkiln.ir.validate import GraphError
from graphkiln.options import MAX_GROUP_SIZE, File, Options
from graphkiln.report import Equality, Outlines
from graphkiln.rewrite import prepare, regions
from graphkiln.runtime.manifest import PORTABLE
from graphkiln.scratch import scratch_folder


@contextlib.contextmanager
def _edited(model: File, out: File) -> Iterator[tuple[Loaded, Path]]:
    """Yield the model as it is written and a scratch folder, and save it if nothing is raised."""
    with (
        limits.admitted(model) as source,
        output.installed(Path(out), Options(emit="graph"), source) as folder,
        faults.explaining_faults(source),
        tempfile.TemporaryDirectory(dir=folder) as work,
    ):
        loaded = load(source, Path(work), as_written=True)
        admission.check_nothing_is_lost(loaded)
        try:
            yield loaded, Path(work)
        except GraphError as error:
            raise invalid(source, str(error)) from None
        save(loaded.model, folder / PORTABLE, external=bool(loaded.data_files))


def fuse(
    model: File,
    out: File,
    *,
    patterns: Any = (),
    max_group_size: int = MAX_GROUP_SIZE,
    test_shapes: Mapping[str, Sequence[int]] | None = None,
) -> Outlines:
    """Write `model` to `out` with each fusion group as a local function.

    Args:
        model: An ONNX file, with any external data beside it.
        out: The ONNX file to write.
        patterns: As for `compile`. Their matches become composites first.
        max_group_size: The most operators in a group.
        test_shapes: Sizes of inputs, by name, at which the hidden bytes are counted.
    """
    given = {"patterns": patterns, "max_group_size": max_group_size, "fuse_groups": True}
    options = Options.parse(output.with_patterns_read(given) | {"test_shapes": test_shapes or {}})
    with _edited(model, out) as (loaded, _):
        graph, shapes = loaded.model, options.test_shapes
        prepare.check_shapes(graph.graph, shapes, "test_shapes")
        records = outlining.outline_patterns(graph, options.patterns) if options.patterns else []
        fusion = outlining.outline_groups(graph, options.max_group_size, shapes)
    return Outlines(patterns=records, fusion=fusion)


def defuse(model: File, out: File, *, all: bool = False) -> int:
    """Inline our fusion groups and composites, or `all` local functions. Return how many calls."""
    with _edited(model, out) as (loaded, _):
        return inline.inline(loaded.model, lambda function: all or inline.is_ours(function))


def extract(
    model: File, out: File, *, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> None:
    """Write the part of `model` that makes the tensors `outputs` of the tensors `inputs`.

    Without `inputs` it starts at those of the model's own that it needs. Without `outputs` it ends
    at the model's.
    """
    with _edited(model, out) as (loaded, _):
        regions.extract(loaded.model, _names(inputs), _names(outputs))


def replace(
    model: File,
    out: File,
    replacement: File,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> None:
    """Write `model` with the graph of `replacement` between the tensors `inputs` and `outputs`.

    They are given in the order of the replacement's own, and by default have the same names.
    """
    with _edited(model, out) as (loaded, work), limits.admitted(replacement) as source:
        admission.check_nothing_is_lost(other := load(source, work, as_written=True))
        ends = (None if names is None else _names(names) for names in (inputs, outputs))
        regions.replace(loaded.model, other.model, *ends)


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def structural_equal(a: File | onnx.ModelProto, b: File | onnx.ModelProto) -> Equality:
    """Compare two models, ignoring inner names and the order of nodes.

    The result is true if they are the same. If not, its `difference` says where they first differ.
    """
    with scratch_folder() as scratch, contextlib.ExitStack() as held:

        def opened(model: File | onnx.ModelProto, name: str) -> ir.Model:
            if isinstance(model, onnx.ModelProto):
                Path(scratch, name).write_bytes(model.SerializeToString())
                model = Path(scratch, name)
            return load(held.enter_context(limits.admitted(model)), scratch).model

        return Equality(difference=first_difference(opened(a, "a"), opened(b, "b")))
