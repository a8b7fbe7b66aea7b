"""`graphkiln worker`."""

from typing import Annotated

import typer

from graphkiln_cli.arguments import DataDir, StoreUrl


def worker(
    redis_url: Annotated[
        str | None, typer.Option(help="The service's Redis. Required, or GRAPHKILN_REDIS_URL.")
    ] = None,
    data_dir: DataDir = None,
    store_url: StoreUrl = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="A target to offer; repeat for more.", show_default="all of this host's"),
    ] = None,
) -> None:
    """Compile jobs for a service, one at a time."""
    from graphkiln_workers import standalone
    from graphkiln_workers.settings import Settings

    settings = Settings.load(redis_url=redis_url, data_dir=data_dir, store_url=store_url)
    standalone.run(settings, standalone.new_name(), target or ())
