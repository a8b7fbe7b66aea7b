"""`graphkiln compile`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import graphkiln
from graphkiln.errors import Code, GraphkilnError
from graphkiln_cli import progress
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
    read_options,
    repeatable,
)
from graphkiln_cli.shapes import parse_shapes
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
    name: Annotated[
        str | None, typer.Option(help="Have the service host the session under this name.")
    ] = None,
    options_file: Annotated[
        Path | None,
        typer.Option("--options", metavar="FILE", help="Options in JSON or YAML. Flags win."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="cpu (the default), cpu:generic, webgpu, cuda or openvino."),
    ] = None,
    provider_option: Annotated[
        list[str] | None,
        repeatable("--provider-option", "NAME=VALUE", "Set an option of the target's provider."),
    ] = None,
    place: Annotated[
        list[str] | None,
        repeatable("--place", "SELECTOR=DEVICE", "Pin nodes by name, operator or composite."),
    ] = None,
    fallback: Annotated[
        bool | None,
        typer.Option(
            help="Let nodes back off to the CPU, or make that an error.", show_default="fallback"
        ),
    ] = None,
    segments: Annotated[
        int | None, typer.Option(help="Also cut the model into this many standalone stages.")
    ] = None,
    memory_budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep activations within this much, as in 512MiB."),
    ] = None,
    sample: Samples = None,
    verify: Annotated[
        bool | None,
        typer.Option(help="Run the result against the original.", show_default="verify"),
    ] = None,
    measure: Annotated[
        bool | None,
        typer.Option(help="Time the session against the original.", show_default="measure"),
    ] = None,
    require_verified: Annotated[
        bool, typer.Option("--require-verified", help="Fail if the verdict is unverified.")
    ] = False,
    input_shape: Annotated[
        list[str] | None,
        repeatable(
            "--input-shape",
            "NAME:SIZES",
            "Fix an input's sizes, as in x:1,3,224,224.",
            "--overwrite-input-shape",
        ),
    ] = None,
    test_shape: Annotated[
        list[str] | None,
        repeatable(
            "--test-shape",
            "NAME:SIZES",
            "Verify at these sizes, without fixing them.",
            "--test-input-shape",
        ),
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
    flags: dict[str, Any] = {
        "target": target,
        "provider_options": parse_pairs("--provider-option", "NAME=VALUE", provider_option) or None,
        "place": parse_pairs("--place", "SELECTOR=DEVICE", place) or None,
        "fallback": fallback,
        "segments": segments,
        "memory_budget": memory_budget,
        "verify": verify,
        "require_verified": require_verified or None,
        "measure": measure,
        "input_shapes": parse_shapes("--input-shape", input_shape) or None,
        "test_shapes": parse_shapes("--test-shape", test_shape) or None,
        "threads": threads,
        "tune": tune or None,
        "tune_seconds": tune_seconds,
        "precision": precision,
        "max_error": max_error,
        "patterns": patterns or None,
        "fuse_groups": fuse_groups or None,
        "max_group_size": max_group_size,
        "opset": opset,
        "skip": skip or None,
        "keep": keep or None,
        "dump_ir": dump_ir or None,
    }
    options = read_options(options_file) if options_file else {}
    options |= {option: value for option, value in flags.items() if value is not None}
    if not server and (api_key or ca_file or timeout is not None or name):
        message = "--api-key, --ca-file, --timeout and --name need --server"
        raise GraphkilnError(Code.INVALID_OPTIONS, message)
    _check(out, options, name)
    rows = [("wrote", str(out))]
    with progress.shown() as on_progress:
        options |= {"samples": sample or (), "on_progress": on_progress}
        if server:
            with graphkiln.Client(
                server, api_key=api_key, ca_file=ca_file, timeout=timeout
            ) as client:
                remote = client.compile(model, out, no_cache=no_cache, **options)
                rows.insert(0, ("cache", f"{remote.compilation.cache}, as {remote.compilation.id}"))
                if name:
                    rows.append(("hosted", client.bind(name, remote.compilation.id).name))
        report = remote if server else graphkiln.compile(model, out, **options)
    if as_json:
        print(report.model_dump_json(indent=2, ensure_ascii=True))
    else:
        say_rows(summary_rows(report) + rows)


def _check(out: Path, options: dict[str, Any], name: str | None) -> None:
    """Here, as a file's keys would otherwise pass for arguments such as `samples`."""
    from graphkiln.files import output
    from graphkiln.protocol.identifiers import check_name

    if name:
        check_name(name)
    options |= output.with_patterns_read(options)  # A pipe can be read only once.
    if output.options_for(out, options).emit == "graph" and name:
        raise GraphkilnError(Code.INVALID_OPTIONS, "--name hosts a session: make -o a folder")
