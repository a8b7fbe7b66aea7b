"""Which user of this host is at the other end of a TCP connection. Only Linux can say."""

import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path
from typing import TypeAlias

Address: TypeAlias = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_LOOPBACK_INTERFACE = 1
_ALL_BITS = 0xFFFFFFFF
# Linux's nlmsghdr, and inet_diag_req_v2 and inet_diag_msg round a socket's ports and addresses.
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI36sIII")
_REPLY = struct.Struct("=4x4s56xII")


def user_at(peer: Address, own: Address) -> int | None:
    """The user who has the socket that goes from `peer` to `own`, or None if that is not known.

    Nothing is remembered, as a port can pass to another user at any time. A socket that has been
    closed lingers as root's, with no inode, and so counts as nobody's.
    """
    for look_up in (_ask_kernel, _search_table):
        with contextlib.suppress(OSError):
            return look_up(peer, own)
    return None


def user_listening(address: Address) -> int | None:
    """The user whose socket listens on exactly this address, or None if that is not known."""
    return user_at(address, ("::" if ":" in address[0] else "0.0.0.0", 0))


@functools.cache
def can_tell(host: str) -> bool:
    """Whether this system names the user of a connection to the loopback address `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as server,
        socket.create_connection(own := server.getsockname()[:2]) as client,
    ):
        return user_at(client.getsockname()[:2], own) == os.geteuid()


def _ask_kernel(peer: Address, own: Address) -> int | None:
    """One look-up in the kernel's hash table, through sock_diag(7)."""
    if sys.platform != "linux":
        raise OSError("sock_diag is Linux's")
    source, target = _packed(peer[0]), _packed(own[0])
    family = socket.AF_INET if len(source) == 4 else socket.AF_INET6
    ends = struct.pack("!HH16s16s", peer[1], own[1], source, target)
    any_cookie = _ALL_BITS, _ALL_BITS
    request = _REQUEST.pack(
        family, socket.IPPROTO_TCP, _ALL_BITS, ends, _LOOPBACK_INTERFACE, *any_cookie
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))  # No process can then pass a message off as the kernel's.
        kernel.send(header + request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        # A kernel that lacks tcp_diag answers as for a socket that is not there.
        raise OSError("sock_diag has no such socket")
    ports, user, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # For a connection that has gone, the kernel offers a socket that listens on its port.
    return int(user) if inode and ports == ends[:4] else None


def _search_table(peer: Address, own: Address) -> int | None:
    """The slow way, for sandboxes that have no sock_diag."""
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text(encoding="ascii").splitlines()[1:]:
            _, local, remote, _, _, _, _, user, _, inode, *_ = line.split()
            if inode != "0" and _is_at(local, peer) and _is_at(remote, own):
                return int(user)
    return None


def _is_at(field: str, address: Address) -> bool:
    digits, _, port = field.partition(":")
    if int(port, 16) != address[1]:
        return False
    if not address[1]:  # The other end of a socket that listens.
        return True
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return _packed(struct.pack(f"={len(words)}I", *words)) == _packed(address[0])


def _packed(host: str | bytes) -> bytes:
    """An IPv6 socket that speaks IPv4, as gRPC's do, has the IPv4 address."""
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).packed
