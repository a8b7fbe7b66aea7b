"""`graphkiln serve` and `worker`."""

import gc
import ipaddress
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphkiln.errors import Code, GraphkilnError
from graphkiln_cli.arguments import DataDir, StoreUrl

if TYPE_CHECKING:
    from graphkiln_service.launch.server import Ready

_EXAMPLE = "digits.onnx"


def serve(
    context: typer.Context,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="The REST port; 0 picks a free one.", show_default="8000")
    ] = None,
    grpc_port: Annotated[
        int | None, typer.Option(help="The gRPC port; 0 picks a free one.", show_default="50051")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="How many compiles run at once.", show_default="1")
    ] = None,
    data_dir: DataDir = None,
    store_url: StoreUrl = None,
    redis_url: Annotated[
        str | None, typer.Option(help="A Redis to use, instead of starting one.")
    ] = None,
    no_auth: Annotated[
        bool | None, typer.Option("--no-auth", help="Let in anyone who can reach the address.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(help="A PEM certificate chain, for REST and gRPC.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
) -> None:
    """Run the compile service: REST, gRPC, workers and Redis.

    Each option can also be set as a variable, such as GRAPHKILN_GRPC_PORT.
    """
    _check_system()
    from graphkiln_service.launch import server
    from graphkiln_service.settings import ServiceSettings
    from graphkiln_workers.process.signals import run_until_signalled

    settings = ServiceSettings.load(**context.params)  # Each flag is named after its setting.
    # Requests make many short-lived objects, and the modules that are loaded by now stay.
    gc.freeze()
    gc.set_threshold(50_000)
    run_until_signalled(
        server.serve(settings, lambda ready: _greet(ready, settings.data_dir)), settings
    )


def _check_system() -> None:
    if not hasattr(os, "fork"):
        message = "the service needs fork, which Windows lacks: run it in WSL or in a container"
        raise GraphkilnError(Code.INVALID_SETTINGS, message)


def _greet(ready: "Ready", data_dir: Path) -> None:
    from graphkiln.client.transport import authority

    address = ipaddress.ip_address(ready.host)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ready.host, ready.host)
    secure = "s" * ready.has_tls
    rest = f"http{secure}://{authority(host, ready.port)}"
    model = _EXAMPLE if Path(_EXAMPLE).is_file() else "model.onnx"
    lines = [
        "graphkiln is ready",
        f"  REST     {rest}",
        f"  gRPC     grpc{secure}://{authority(host, ready.grpc_port)}",
        f"  web page {rest}/",
        f"  targets  {', '.join(ready.targets) or 'none until a worker joins'}",
        f"  data     {typer.format_filename(data_dir)}",
        "",
    ]
    if ready.embedded:
        lines += [
            "Running on the embedded store, so the workers are tasks of this process.",
            "With redis-server or valkey-server installed, each gets a process of its own.",
            "",
        ]
    if not address.is_loopback and not ready.needs_keys:
        lines += [f"Warning: anyone who can reach {ready.host} can use this service.", ""]
    elif not address.is_loopback and not ready.has_tls:
        lines += ["Warning: without TLS, keys and models cross the network unencrypted.", ""]
    key = '-H "Authorization: Bearer $GRAPHKILN_API_KEY" ' * ready.needs_keys
    lines += [
        "Compile a model (Ctrl-C here stops the service):",
        f"  curl {key}-F model=@{model} '{rest}/v1/compilations?wait=600'",
    ]
    typer.echo("\n".join(lines))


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
    _check_system()
    from graphkiln_workers import standalone
    from graphkiln_workers.settings import Settings

    settings = Settings.load(redis_url=redis_url, data_dir=data_dir, store_url=store_url)
    standalone.run(settings, standalone.new_name(), target or ())
