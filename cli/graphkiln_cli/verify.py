"""`graphkiln verify`."""

from pathlib import Path
from typing import Annotated

import typer

import graphkiln
from graphkiln_cli.arguments import AsJson, Samples
from graphkiln_cli.terminal import output_rows, say, say_rows


def verify(
    a: Annotated[Path, typer.Argument(help="The original model.")],
    b: Annotated[Path, typer.Argument(help="Another model, or a bundle folder.")],
    num_tests: Annotated[
        int | None, typer.Option(help="How many inputs to generate, beside any samples.")
    ] = None,
    rtol: Annotated[float | None, typer.Option(help="Set the relative tolerance.")] = None,
    atol: Annotated[
        float | None, typer.Option(help="Set the absolute tolerance, ignoring the noise floor.")
    ] = None,
    sample: Samples = None,
    as_json: AsJson = False,
) -> None:
    """Check that B gives the outputs of A. The exit status is 0 only if that is verified."""
    result = graphkiln.verify(a, b, samples=sample or (), num_tests=num_tests, rtol=rtol, atol=atol)
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
    else:
        say_rows(output_rows(result))
        tests = f"{result.samples} sample and {result.generated} generated inputs"
        say(f"{result.verdict}: {result.reason or tests}")
    if not result:
        raise typer.Exit(1)
