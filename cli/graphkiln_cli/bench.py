"""`graphkiln bench`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from graphkiln_cli.arguments import AsJson, Bundle, GraphName, repeatable
from graphkiln_cli.shapes import parse_shapes
from graphkiln_cli.terminal import counted, say, say_rows, spell_time, spell_timing

_NOT_FOUND = "not found, so the bundle's portable graph raced in its place; give --original"


def bench(
    bundle: Bundle,
    model: GraphName = None,
    original: Annotated[
        Path | None,
        typer.Option(help="The model. By default it is sought here and beside the bundle."),
    ] = None,
    sample: Annotated[
        list[str] | None, repeatable("--sample", "FILE", "Inputs, as for compile.")
    ] = None,
    test_shape: Annotated[
        list[str] | None,
        repeatable(
            "--test-shape", "NAME:SIZES", "Generate inputs of these sizes.", "--test-input-shape"
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For both.", show_default="as compiled")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to race.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Race a bundle's session against ONNX Runtime's default session of the original, here."""
    import graphkiln.tools.bench

    shapes = parse_shapes("--test-shape", test_shape, bundle)
    with warnings.catch_warnings(record=True) as caught:
        result = graphkiln.tools.bench.bench(
            bundle, original, sample or (), shapes, threads, seconds, model
        )
    for each in caught:
        say(f"warning: {each.message}", error=True)
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
        return
    timing, opening = result.timing, (result.original_open_ms, result.compiled_open_ms)
    cores = counted(result.threads, "thread") if result.threads else "a thread for each core"
    say_rows(
        [
            ("original", result.original or _NOT_FOUND),
            ("speed", spell_timing(timing)),
            (
                "spread",
                f"{timing.low:.2f}x to {timing.high:.2f}x in half of {timing.rounds} rounds",
            ),
            ("opening", " -> ".join(map(spell_time, opening))),
            ("outputs", f"relative L2 error {result.relative_error:.2g}"),
            ("on", f"{result.provider}, {cores}"),
        ]
    )
