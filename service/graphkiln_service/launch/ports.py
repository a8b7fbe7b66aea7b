"""Opening the service's ports, with a clear error when one cannot be had."""

import errno
import os
import socket

import grpc

from graphkiln.client.transport import authority
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln_service.auth.tls import Certificate


def resolve(host: str) -> str:
    """The address that listening on `host` means."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "that is not a host name"
        message = f"cannot listen on {host!r}: {cause}: check --host"
        raise GraphkilnError(Code.INVALID_SETTINGS, message) from None
    # IPv4 first, as `localhost` may have an IPv6 address on a host that cannot bind one.
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(host: str, port: int, flag: str) -> socket.socket:
    address = resolve(host)
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=2048)
    except OSError as error:
        taken = f"the port is taken: stop what uses it, or choose another with {flag}"
        cause = taken if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise _cannot_listen(host, port, cause) from None


def listen_grpc(
    server: grpc.aio.Server, host: str, port: int, certificate: Certificate | None
) -> int:
    """Bind `server`, and return its port."""
    # gRPC does not say why a bind failed, so a plain socket finds out first.
    with listen(host, port, "--grpc-port") as probe:
        address = probe.getsockname()[0]
    try:
        if certificate is not None:
            return server.add_secure_port(authority(address, port), certificate.for_grpc())
        return server.add_insecure_port(authority(address, port))
    except RuntimeError as error:
        raise _cannot_listen(host, port, one_line(error)) from None


def _cannot_listen(host: str, port: int, cause: str) -> GraphkilnError:
    message = f"cannot listen on {authority(host, port)!r}: {cause}"
    return GraphkilnError(Code.INVALID_SETTINGS, message)
