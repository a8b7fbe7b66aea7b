"""`graphkiln fuse`, `defuse` and `extract`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln_cli.arguments import AsJson, Model, repeatable
from graphkiln_cli.flags import flag
from graphkiln_cli.shapes import parse_shapes
from graphkiln_cli.terminal import counted, outline_rows, say_rows

Out = Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")]


def fuse(
    model: Model,
    out: Out,
    patterns: Annotated[list[Path] | None, flag("patterns")] = None,
    max_group_size: Annotated[int | None, flag("max_group_size")] = None,
    test_shape: Annotated[
        list[str] | None,
        repeatable("--test-shape", "NAME:SIZES", "Count the hidden bytes at these sizes."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a local function of each fusion group, and change nothing else."""
    limit = {} if max_group_size is None else {"max_group_size": max_group_size}
    shapes = parse_shapes("--test-shape", test_shape, model)
    made = graphkiln.fuse(model, out, patterns=patterns or (), test_shapes=shapes, **limit)
    if as_json:
        print(made.model_dump_json(indent=2, ensure_ascii=True))
    else:
        say_rows([*outline_rows(made), ("wrote", str(out))])


def defuse(
    model: Model,
    out: Out,
    everything: Annotated[
        bool, typer.Option("--all", help="Inline every other local function too.")
    ] = False,
) -> None:
    """Inline fusion groups and composites: the inverse of fuse."""
    calls = graphkiln.defuse(model, out, all=everything)
    say_rows([("inlined", counted(calls, "call")), ("wrote", str(out))])


def extract(
    model: Model,
    out: Out,
    inputs: Annotated[
        list[str] | None,
        repeatable("--from", "TENSOR", "Start at this tensor, not at the model's inputs."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        repeatable("--to", "TENSOR", "End at this tensor, not at the model's outputs."),
    ] = None,
) -> None:
    """Write the part of a model between named tensors as a model of its own."""
    with warnings.catch_warnings(record=True) as caught:
        graphkiln.extract(model, out, inputs=inputs or (), outputs=outputs or ())
    say_rows([*(("warning", str(each.message)) for each in caught), ("wrote", str(out))])
