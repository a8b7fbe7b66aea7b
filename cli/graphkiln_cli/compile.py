"""`graphkiln compile`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import graphkiln
from graphkiln.errors import Code, GraphkilnError
from graphkiln_cli.arguments import (
    ApiKey,
    AsJson,
    CaFile,
    MaxGroupSize,
    Model,
    Patterns,
    Samples,
    Server,
    Timeout,
    parse_pairs,
    parse_shapes,
    repeatable,
)
from graphkiln_cli.startup import prepare_short_run
from graphkiln_cli.terminal import say_rows, summary_rows


def compile(
    model: Model,
    out: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="A folder for the bundle, or a path ending in .onnx for the portable graph alone.",
        ),
    ],
    server: Server = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
    timeout: Timeout = None,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Have the service compile even if it has the result.")
    ] = False,
    target: Annotated[
        str,
        typer.Option(help="cpu, cpu:generic, webgpu, cuda or openvino: see `graphkiln targets`."),
    ] = "cpu",
    provider_option: Annotated[
        list[str] | None,
        repeatable("--provider-option", "NAME=VALUE", "Set an option of the target's provider."),
    ] = None,
    place: Annotated[
        list[str] | None,
        repeatable("--place", "SELECTOR=DEVICE", "Pin nodes by name, operator or composite."),
    ] = None,
    fallback: Annotated[
        bool, typer.Option(help="Let nodes back off to the CPU, or make that an error.")
    ] = True,
    segments: Annotated[
        int | None, typer.Option(help="Also cut the model into this many standalone stages.")
    ] = None,
    memory_budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep activations within this much, as in 512MiB."),
    ] = None,
    sample: Samples = None,
    verify: Annotated[bool, typer.Option(help="Run the result against the original.")] = True,
    require_verified: Annotated[
        bool, typer.Option("--require-verified", help="Fail if the verdict is unverified.")
    ] = False,
    input_shape: Annotated[
        list[str] | None,
        repeatable("--input-shape", "NAME:SIZES", "Fix an input's sizes, as in x:1,3,224,224."),
    ] = None,
    test_shape: Annotated[
        list[str] | None,
        repeatable("--test-shape", "NAME:SIZES", "Verify at these sizes, without fixing them."),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(help="Build the session for this many threads.")
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Race alternative sessions, and keep the fastest.")
    ] = False,
    tune_seconds: Annotated[
        float | None,
        typer.Option(help="The time budget of --tune and of --precision.", show_default="120"),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="int8|fp16", help="Lower the session's precision. Needs two samples."),
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The relative L2 error that --precision may cause.")
    ] = None,
    patterns: Patterns = None,
    fuse_groups: Annotated[
        bool, typer.Option("--fuse-groups", help="Make a local function of each fusion group.")
    ] = False,
    max_group_size: MaxGroupSize = None,
    opset: Annotated[int | None, typer.Option(help="Upgrade the model to this opset.")] = None,
    skip: Annotated[
        list[str] | None, repeatable("--skip", "RULE", "Leave out a rule of `graphkiln rules`.")
    ] = None,
    keep: Annotated[
        list[str] | None, repeatable("--keep", "TENSOR", "Make a tensor a further output.")
    ] = None,
    dump_ir: Annotated[
        bool, typer.Option("--dump-ir", help="Also write the graph as text after each stage.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Optimise a model, build a session for it, and verify both."""
    prepare_short_run()
    options: dict[str, Any] = {
        "samples": sample or (),
        "target": target,
        "provider_options": parse_pairs("--provider-option", "NAME=VALUE", provider_option),
        "place": parse_pairs("--place", "SELECTOR=DEVICE", place),
        "fallback": fallback,
        "segments": segments,
        "memory_budget": memory_budget,
        "verify": verify,
        "require_verified": require_verified,
        "input_shapes": parse_shapes("--input-shape", input_shape),
        "test_shapes": parse_shapes("--test-shape", test_shape),
        "threads": threads,
        "tune": tune,
        **({} if tune_seconds is None else {"tune_seconds": tune_seconds}),
        "precision": precision,
        "max_error": max_error,
        "patterns": patterns or (),
        "fuse_groups": fuse_groups,
        **({} if max_group_size is None else {"max_group_size": max_group_size}),
        "opset": opset,
        "skip": skip or (),
        "keep": keep or (),
        "dump_ir": dump_ir,
    }
    if not server and (api_key or ca_file or timeout is not None):
        raise GraphkilnError(
            Code.INVALID_OPTIONS, "--api-key, --ca-file and --timeout need --server"
        )
    rows = [("wrote", str(out))]
    if server:
        with graphkiln.Client(server, api_key=api_key, ca_file=ca_file, timeout=timeout) as client:
            remote = client.compile(model, out, no_cache=no_cache, **options)
        rows.insert(0, ("cache", f"{remote.compilation.cache}, as {remote.compilation.id}"))
    report = remote if server else graphkiln.compile(model, out, **options)
    if as_json:
        print(report.model_dump_json(indent=2, ensure_ascii=True))
    else:
        say_rows(summary_rows(report) + rows)
