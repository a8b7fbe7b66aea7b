"""What the API process, the worker and the runner say to each other."""

import json
import struct

from graphkiln.errors import GraphkilnError

SERVICE = "graphkiln.Sessions"
METHOD = "Call"
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
PING_MS = 5000

# The first byte of a request, and of a reply.
DESCRIBE, INFER = b"D", b"I"
DONE, FAILED = b"+", b"-"

LENGTH = struct.Struct("<Q")
"""On a pipe, this comes before each."""


def failure(error: GraphkilnError) -> bytes:
    return FAILED + json.dumps([error.code, error.message]).encode()


def opened(reply: bytes) -> bytes:
    """The reply's message. Raises its error."""
    if reply[:1] == FAILED:
        raise GraphkilnError(*json.loads(reply[1:]))
    return reply[1:]
