"""`graphkiln export`."""

from pathlib import Path
from typing import Annotated

import typer

from graphkiln.errors import invalid_options
from graphkiln_cli.arguments import Bundle, GraphName
from graphkiln_cli.terminal import say_rows


def export(
    bundle: Bundle,
    pretrained: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A folder for optimum, sentence-transformers and onnxruntime-genai."
        ),
    ] = None,
    slim: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A bundle with only what load_session opens.")
    ] = None,
    triton: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A Triton model repository to add the model to."),
    ] = None,
    model: GraphName = None,
    name: Annotated[
        str | None, typer.Option(help="The model's name in Triton.", show_default="the bundle's")
    ] = None,
    session: Annotated[
        bool,
        typer.Option(
            "--session", help="Give Triton the session's graph, for a host like its target."
        ),
    ] = False,
    mounted_at: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where Triton sees the repository, as in its container."),
    ] = None,
) -> None:
    """Write a bundle as a model's folder, as a slim bundle, or for Triton."""
    if [pretrained, slim, triton].count(None) != 2:
        raise invalid_options("give one of --pretrained, --slim and --triton")
    if triton is None and (model or name or session or mounted_at):
        raise invalid_options("--model, --name, --session and --mounted-at need --triton")
    from graphkiln.ir import sources
    from graphkiln.tools.exports import pretrained as for_loaders
    from graphkiln.tools.exports import slim as for_hosts
    from graphkiln.tools.exports import triton as for_triton

    with sources.unpacked(bundle) as folder:
        if pretrained is not None:
            made = for_loaders.export(folder, pretrained)
        elif slim is not None:
            made = for_hosts.export(folder, slim)
        else:
            assert triton is not None
            name = name or for_triton.name_for(Path(model) if model else bundle)
            made = for_triton.export(
                folder, triton, name, model=model, session=session, mounted_at=mounted_at
            )
    say_rows([*(("note", note) for note in made.notes), ("wrote", str(made.folder))])
