"""From a client's arguments and the `GRAPHKILN_*` variables to a transport."""

import math
import os
import re
import ssl
from urllib.parse import urlsplit

from graphkiln.client.transport import Link, Transport
from graphkiln.errors import Code, explaining, invalid_options

_DEFAULT_GRPC_PORT = 50051


def _variable(name: str) -> str | None:
    return os.environ.get(f"GRAPHKILN_{name}") or None


def connect(
    url: str | None,
    api_key: str | None,
    ca_file: str | os.PathLike[str] | None,
    timeout: float | None,
) -> tuple[Transport, Link, float | None]:
    """The transport, what it goes by, and the timeout of a call."""
    key = (api_key or _variable("API_KEY") or "").strip()
    if not re.fullmatch("[!-~]*", key):
        raise invalid_options("the API key has spaces or other characters that no key has")
    link = Link(key or None, os.fspath(ca_file) if ca_file else _variable("CA_FILE"))
    if link.ca_file is not None:
        what = f"cannot read certificates from {link.ca_file!r}"
        with explaining(Code.INVALID_OPTIONS, what, OSError):
            ssl.create_default_context(cafile=link.ca_file)
    given = _variable("TIMEOUT") if timeout is None else timeout
    try:
        seconds = None if given is None else float(given)
    except ValueError:
        seconds = math.nan
    if seconds is not None and not 0 < seconds < math.inf:
        raise invalid_options(f"the timeout must be a number of seconds above 0, not {given!r}")
    return _transport(url or _variable("SERVER") or "", link), link, seconds


def _transport(url: str, link: Link) -> Transport:
    """Each transport imports its library only when it is chosen."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if host and url.isprintable() and " " not in url:
        if parts.scheme in ("http", "https"):
            from graphkiln.client.rest import RestTransport

            return RestTransport(url, link)
        if parts.scheme in ("grpc", "grpcs"):
            from graphkiln.client.rpc import GrpcTransport

            return GrpcTransport(
                host, port or _DEFAULT_GRPC_PORT, link, tls=parts.scheme == "grpcs"
            )
    cause = f"{url!r} is not a server URL" if url else "no server is given or in GRAPHKILN_SERVER"
    raise invalid_options(f"{cause}: write http://HOST:PORT, or https://, grpc:// or grpcs://")
