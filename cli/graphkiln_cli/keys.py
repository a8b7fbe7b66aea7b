"""`graphkiln keys`. It works on the service's store itself, and needs no running service."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from graphkiln_cli.arguments import DataDir, StoreUrl
from graphkiln_cli.terminal import say, say_rows

if TYPE_CHECKING:
    from graphkiln_service.auth.keys import Key, Keys

T = TypeVar("T")

app = typer.Typer(help="Make, list, rotate and revoke a service's API keys.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(help="The key's id, from `graphkiln keys list`.")]


def _with_keys(
    data_dir: Path | None, store_url: str | None, action: Callable[["Keys"], Awaitable[T]]
) -> T:
    import asyncio

    from graphkiln_service.auth.keys import Keys
    from graphkiln_workers.settings import Settings
    from graphkiln_workers.store.blobs import BlobStore
    from graphkiln_workers.store.opening import explaining_store, open_store

    async def run() -> T:
        settings = Settings.load(data_dir=data_dir, store_url=store_url)
        return await action(Keys(BlobStore(*open_store(settings))))

    with explaining_store():
        return asyncio.run(run())


def _show(key: "Key", text: str) -> None:
    say(f"key {key.id} of the tenant {key.tenant}; it is shown only now:", error=True)
    say(text)


@app.command()
def add(
    tenant: Annotated[
        str, typer.Argument(help="Whose key it is. `default` has what was stored without keys.")
    ],
    data_dir: DataDir = None,
    store_url: StoreUrl = None,
) -> None:
    """Make a key and print it. From then on the service needs keys."""
    _show(*_with_keys(data_dir, store_url, lambda keys: keys.add(tenant)))


@app.command("list")
def list_keys(data_dir: DataDir = None, store_url: StoreUrl = None) -> None:
    """List the keys' ids, tenants and ends."""

    def describe(key: "Key") -> str:
        made = f"{key.tenant}, made {key.created_at:%F}"
        if key.expires_at is None:
            return made
        return f"{made}, {'ends' if key.is_valid else 'ended'} {key.expires_at:%F %T} UTC"

    found = _with_keys(data_dir, store_url, lambda keys: keys.all())
    say_rows((id, describe(key)) for id, key in found.items())


@app.command()
def rotate(
    id: Id,
    overlap: Annotated[
        int, typer.Option(min=0, max=10**8, help="Seconds for which the old key still works.")
    ] = 3600,
    data_dir: DataDir = None,
    store_url: StoreUrl = None,
) -> None:
    """Print a new key for the same tenant, and end the old one."""

    async def replace(keys: "Keys") -> tuple["Key", str]:
        return await keys.add((await keys.revoke(id, overlap)).tenant)

    _show(*_with_keys(data_dir, store_url, replace))


@app.command()
def revoke(id: Id, data_dir: DataDir = None, store_url: StoreUrl = None) -> None:
    """End a key now."""
    say(f"revoked key {_with_keys(data_dir, store_url, lambda keys: keys.revoke(id)).id}")
