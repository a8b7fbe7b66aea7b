"""`graphkiln cache`."""

import enum
from typing import Annotated

import typer

import graphkiln
from graphkiln.errors import invalid_options
from graphkiln_cli.arguments import ApiKey, AsJson, CaFile, Server, Timeout
from graphkiln_cli.terminal import counted, say_rows, spell_size

_LOCAL = "http://127.0.0.1:8000"


class Action(enum.StrEnum):
    SHOW = "show"
    PRUNE = "prune"
    CLEAR = "clear"
    PURGE = "purge"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.SHOW,
    model: Annotated[
        str | None, typer.Argument(help="For purge: a model's file or digest.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For prune: how much to keep, as in 10GB.")
    ] = None,
    max_age: Annotated[
        float | None, typer.Option(help="For prune: seconds since an entry was last used.")
    ] = None,
    server: Server = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Show, prune or clear your cache on a service, or purge one model from it.

    Purging removes the model's uploads, samples and results. Without a server it is this host's.
    """
    if (model is not None) != (action is Action.PURGE):
        raise invalid_options("purge takes a model, and no other action does")
    if action is not Action.PRUNE and (max_size is not None or max_age is not None):
        raise invalid_options("--max-size and --max-age are for prune")
    with graphkiln.Client(
        server or _LOCAL, api_key=api_key, ca_file=ca_file, timeout=timeout
    ) as client:
        removed = None
        if model is not None:
            removed = client.purge(model)
        elif action is not Action.SHOW:
            removed = client.prune(
                max_bytes=0 if action is Action.CLEAR else max_size, max_age=max_age
            )
        usage = client.cache()
    if as_json:
        print((removed or usage).model_dump_json(indent=2))
        return
    rows = [
        ("results", f"{usage.results:,} of {counted(usage.models, 'model')}"),
        ("size", f"{spell_size(usage.bytes)} in {counted(usage.blobs, 'file')}"),
        (
            "limits",
            f"{spell_size(usage.max_bytes)} for all tenants, {usage.max_age / 86400:g} days unused",
        ),
    ]
    if removed is not None:
        rows.insert(
            0, ("removed", f"{counted(removed.results, 'result')}, {spell_size(removed.bytes)}")
        )
    say_rows(rows)
