"""What the API process, the worker and the runner say to each other."""

import json
import struct
from typing import NamedTuple, Self

from graphkiln.errors import Code, GraphkilnError

SERVICE = "graphkiln.Sessions"
METHOD = "Exchange"
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
PING_MS = 5000
MAX_RUNS = 8
"""How many requests a session runs at once."""

Message = list[bytes]
"""Its pieces. They stay apart on the way, as each copy of a large whole would stall a process."""
PIECE_BYTES = 1 << 20

# The first byte of a request, and of a reply.
DESCRIBE, INFER, INFER_HTTP = b"D", b"I", b"H"
DONE, FAILED = b"+", b"-"

FRAME = struct.Struct("<QQ")
"""On a pipe, a run's number and a length come before each message. An empty one stops that run."""
OPENING = 0
"""The number of the reply that says whether the session has opened."""

JSON_LENGTH = "Inference-Header-Content-Length"


class HttpHead(NamedTuple):
    """The line before the body, in an `INFER_HTTP` request and in its reply."""

    model: str
    version: str
    json_length: str | None
    """The header `JSON_LENGTH`, if binary tensors follow the JSON."""

    def line(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def split(cls, text: bytes) -> tuple[Self, bytes]:
        line, _, rest = text.partition(b"\n")
        return cls(*json.loads(line)), rest


def in_pieces(whole: bytes) -> Message:
    return [whole[at : at + PIECE_BYTES] for at in range(0, len(whole), PIECE_BYTES)]


def failure(error: GraphkilnError) -> Message:
    return [FAILED + json.dumps([error.code, error.message]).encode()]


def error_in(reply: Message) -> GraphkilnError | None:
    return GraphkilnError(*json.loads(b"".join(reply)[1:])) if reply[0][:1] == FAILED else None


def opened(reply: Message) -> Message:
    """The reply's message. Raises its error."""
    if (error := error_in(reply)) is not None:
        raise error
    return [reply[0][1:], *reply[1:]]


def lost_bundle() -> GraphkilnError:
    message = "the bundle is no longer stored whole: compile the model again"
    return GraphkilnError(Code.NOT_FOUND, message)
