"""Opening the service's ports, with a clear error when one cannot be had."""

import errno
import os
import socket

import grpc

from graphkiln.errors import Code, GraphkilnError, one_line


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4 first, as `localhost` may have an IPv6 address on a host that cannot bind one.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except socket.gaierror as error:
        cause = f"{error.strerror}: check --host"
    except UnicodeError:
        cause = "that is not a host name: check --host"
    except OSError as error:
        taken = f"the port is taken: stop what uses it, or choose another with {flag}"
        cause = taken if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
    raise _cannot_listen(host, port, cause)


def listen_grpc(server: grpc.aio.Server, host: str, port: int) -> int:
    """Bind `server`, and return its port."""
    # gRPC does not say why a bind failed, so a plain socket finds out first.
    with listen(host, port, "--grpc-port") as probe:
        address = probe.getsockname()[0]
    try:
        return server.add_insecure_port(authority(address, port))
    except RuntimeError as error:
        raise _cannot_listen(host, port, one_line(error)) from None


def _cannot_listen(host: str, port: int, cause: str) -> GraphkilnError:
    message = f"cannot listen on {authority(host, port)!r}: {cause}"
    return GraphkilnError(Code.INVALID_SETTINGS, message)
