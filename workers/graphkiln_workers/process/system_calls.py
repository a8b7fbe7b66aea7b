"""The system calls that a confined process loses to seccomp: what Landlock does not govern."""

import errno
import socket

import seccompy
from seccompy import ArgCmp, CmpOp

_REFUSED = (
    *("connect", "accept", "accept4"),
    # Its operations would not pass through this filter.
    "io_uring_setup",
    *("ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd"),
    *("keyctl", "add_key", "request_key", "bpf", "perf_event_open", "userfaultfd"),
    *("unshare", "setns", "open_by_handle_at"),
    # Landlock lets these change any file of the user's.
    "truncate",
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "utimensat", "futimesat", "file_setattr"),
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat"),
)
_SOCKET_TYPE_MASK = 0xF
# x86-64 has a second number for each call, which seccompy does not cover: the same one with this
# bit, or for some calls one from a range of their own.
_X32, _X32_ONLY = 1 << 30, range(512, 548)


def can_filter() -> bool:
    try:
        return seccompy.supported()
    except OSError:  # A container's own filter may refuse the question.
        return False


def restrict() -> None:
    """Filter the calls of every thread of this process, and of all that it starts."""
    rules = seccompy.Filter(flags=seccompy.FilterFlag.TSYNC)
    # CUDA's driver makes a Unix socket as it starts. Without `connect` and `accept`, only one for
    # datagrams could reach anything.
    for call in ("socket", "socketpair"):
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            of_kind = ArgCmp(1, CmpOp.MASKED_EQ, kind, _SOCKET_TYPE_MASK)
            rules.allow(call, args=[ArgCmp(0, CmpOp.EQ, socket.AF_UNIX), of_kind])
    rules.allow("prlimit64", args={0: 0})  # Its own limits, and no other process's.
    refused = _numbers("socket", "socketpair", "prlimit64", *_REFUSED)
    for number in refused:
        rules.errno(number, errno.EACCES)
    if seccompy.arch() == "x86_64":
        for number in (*refused, *_X32_ONLY):
            rules.errno(_X32 | number, errno.ENOSYS)
    rules.load()


def _numbers(*calls: str) -> list[int]:
    """Arm has only the newer form of some calls."""
    older = {"chmod", "chown", "lchown", "utime", "utimes", "futimesat"}
    absent = set() if seccompy.arch() == "x86_64" else older
    return [seccompy.syscall_nr(call) for call in calls if call not in absent]
