"""`graphkiln compile`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import graphkiln
from graphkiln.errors import invalid_options
from graphkiln_cli import progress, resources
from graphkiln_cli.arguments import (
    ApiKey,
    AsJson,
    CaFile,
    Model,
    Samples,
    Server,
    Timeout,
    read_options,
)
from graphkiln_cli.flags import given_options, with_option_flags
from graphkiln_cli.terminal import say_rows, summary_rows


@with_option_flags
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
    sample: Samples = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Optimise a model, build a session for it, and verify both."""
    options = (read_options(options_file) if options_file else {}) | given_options(flags)
    if not server and (api_key or ca_file or timeout is not None or name):
        raise invalid_options("--api-key, --ca-file, --timeout and --name need --server")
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
            report: graphkiln.Report = remote
        else:
            with resources.limited():
                report = graphkiln.compile(model, out, **options)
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
        raise invalid_options("--name hosts a session: make -o a folder")
