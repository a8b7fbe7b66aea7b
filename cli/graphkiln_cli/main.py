"""The entry point. Commands import what is heavy only when they run, so `--help` is quick."""

import json
import sys
from typing import Annotated

import typer

from graphkiln.errors import Code, GraphkilnError
from graphkiln.version import __version__
from graphkiln_cli import check, interrupts, keys, shapes
from graphkiln_cli.bench import bench
from graphkiln_cli.cache import cache
from graphkiln_cli.compile import compile
from graphkiln_cli.editing import defuse, extract, fuse
from graphkiln_cli.export import export
from graphkiln_cli.inspect import inspect
from graphkiln_cli.listing import rules, targets
from graphkiln_cli.serve import serve, worker
from graphkiln_cli.startup import prepare_process, prepare_short_run
from graphkiln_cli.terminal import say
from graphkiln_cli.verify import verify

_USAGE_ERRORS = (Code.INVALID_OPTIONS, Code.INVALID_SETTINGS, Code.UNKNOWN_TARGET)
_OWN_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_SHORT_RUNS = (compile, inspect, bench, verify, export, fuse, defuse, extract)
for _command in (*_SHORT_RUNS, rules, targets, cache, serve, worker):
    app.command()(_command)
app.add_typer(keys.app, name="keys")


@app.command("check", help=check.SUMMARY, add_help_option=False, context_settings=_OWN_ARGUMENTS)
def _check(context: typer.Context) -> None:
    raise typer.Exit(check.check(context.args))


def _show_version(asked: bool) -> None:
    if asked:
        say(f"graphkiln {__version__}")
        raise typer.Exit


@app.callback()
def _graphkiln(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Compile ONNX models into verified graphs and ONNX Runtime sessions.

    Exit status: 0 done, 1 failed or different, 2 wrong usage, 130 interrupted.
    """
    if context.invoked_subcommand in {command.__name__ for command in _SHORT_RUNS}:
        prepare_short_run()
        context.with_resource(interrupts.watched())


def main() -> None:
    """Run the command line."""
    prepare_process()
    try:
        app(shapes.spread(sys.argv[1:]), prog_name="graphkiln")
    except SystemExit as ending:
        if ending.code == interrupts.STATUS:
            interrupts.leave()
        raise
    except GraphkilnError as error:
        say(f"error: {error.message}", error=True)
        if "--json" in sys.argv:
            print(json.dumps({"error": {"code": error.code, "message": error.message}}))
        if error.code in (Code.TIME_LIMIT, Code.MEMORY_LIMIT):
            interrupts.leave(1)
        sys.exit(2 if error.code in _USAGE_ERRORS else 1)
