"""`graphkiln worker`."""

from pathlib import Path
from typing import Annotated

import typer


def worker(
    redis_url: Annotated[
        str | None, typer.Option(help="The service's Redis. Required, or GRAPHKILN_REDIS_URL.")
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(help="The service's data folder.", show_default="~/.local/share/graphkiln"),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="A target to offer; repeat for more.", show_default="all of this host's"),
    ] = None,
) -> None:
    """Compile jobs for a service, one at a time."""
    from graphkiln_workers import standalone
    from graphkiln_workers.settings import Settings

    settings = Settings.load(redis_url=redis_url, data_dir=data_dir)
    standalone.run(settings, standalone.new_name(), target or ())
