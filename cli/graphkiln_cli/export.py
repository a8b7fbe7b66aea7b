"""`graphkiln export`."""

from pathlib import Path
from typing import Annotated

import typer

from graphkiln_cli.arguments import Bundle
from graphkiln_cli.terminal import say_rows


def export(
    bundle: Bundle,
    triton: Annotated[
        Path, typer.Option(metavar="DIR", help="The Triton model repository to add the model to.")
    ],
    name: Annotated[
        str | None, typer.Option(help="The model's name there.", show_default="the bundle's")
    ] = None,
    session: Annotated[
        bool,
        typer.Option("--session", help="Export the session's graph, for a host like its target."),
    ] = False,
    mounted_at: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where Triton sees the repository, as in its container."),
    ] = None,
) -> None:
    """Write a bundle's graph as the next version of a model for Triton."""
    import graphkiln.tools.triton
    from graphkiln.ir import sources

    name = name or graphkiln.tools.triton.name_for(bundle)
    with sources.bundle(bundle) as folder:
        made = graphkiln.tools.triton.export(
            folder, triton, name, session=session, mounted_at=mounted_at
        )
    say_rows([*(("note", note) for note in made.notes), ("wrote", str(made.folder))])
