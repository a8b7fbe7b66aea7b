"""`graphkiln verify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import graphkiln
from graphkiln_cli.arguments import AsJson, Samples
from graphkiln_cli.flags import flag
from graphkiln_cli.terminal import evidence_rows, output_rows, say, say_rows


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
    max_error: Annotated[
        str | None,
        typer.Option(
            metavar="FLOAT", help="Allow this much error in any output, in place of the tolerances."
        ),
    ] = None,
    error_metric: Annotated[list[str] | None, flag("error_metric")] = None,
    sample: Samples = None,
    as_json: AsJson = False,
) -> None:
    """Check that B gives the outputs of A. Exit status 0 means verified, or within --max-error."""
    # The number may have a unit, which `Options` takes off.
    budget: dict[str, Any] = {"max_error": max_error, "error_metric": error_metric or ()}
    result = graphkiln.verify(
        a, b, samples=sample or (), num_tests=num_tests, rtol=rtol, atol=atol, **budget
    )
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
    else:
        say_rows(output_rows(result) + evidence_rows(result))
        tests = f"{result.samples} sample and {result.generated} generated inputs"
        say(f"{result.verdict}: {result.reason or tests}")
    if not result:
        raise typer.Exit(1)
