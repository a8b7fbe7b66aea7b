"""The one table from error codes to HTTP and gRPC status."""

from typing import NamedTuple

from grpc import StatusCode

from graphkiln.errors import Code


class Status(NamedTuple):
    http: int
    grpc: StatusCode


_STATUS: dict[str, Status] = {
    Code.INVALID_REQUEST: Status(400, StatusCode.INVALID_ARGUMENT),
    Code.INVALID_OPTIONS: Status(400, StatusCode.INVALID_ARGUMENT),
    Code.UNKNOWN_TARGET: Status(400, StatusCode.INVALID_ARGUMENT),
    Code.DIGEST_MISMATCH: Status(400, StatusCode.INVALID_ARGUMENT),
    Code.UNAUTHENTICATED: Status(401, StatusCode.UNAUTHENTICATED),
    Code.FORBIDDEN: Status(403, StatusCode.PERMISSION_DENIED),
    Code.NOT_FOUND: Status(404, StatusCode.NOT_FOUND),
    Code.METHOD_NOT_ALLOWED: Status(405, StatusCode.UNIMPLEMENTED),
    Code.MISSING_BLOB: Status(409, StatusCode.FAILED_PRECONDITION),
    Code.NO_RESULT: Status(409, StatusCode.FAILED_PRECONDITION),
    Code.IN_USE: Status(409, StatusCode.FAILED_PRECONDITION),
    Code.IDEMPOTENCY_CONFLICT: Status(409, StatusCode.ALREADY_EXISTS),
    Code.TOO_LARGE: Status(413, StatusCode.RESOURCE_EXHAUSTED),
    Code.UNSUPPORTED_MEDIA_TYPE: Status(415, StatusCode.INVALID_ARGUMENT),
    Code.INVALID_RANGE: Status(416, StatusCode.OUT_OF_RANGE),
    Code.UNSUPPORTED_MODEL: Status(422, StatusCode.FAILED_PRECONDITION),
    Code.INVALID_BUNDLE: Status(422, StatusCode.FAILED_PRECONDITION),
    Code.HOST_MISMATCH: Status(422, StatusCode.FAILED_PRECONDITION),
    Code.TIME_LIMIT: Status(422, StatusCode.DEADLINE_EXCEEDED),
    Code.MEMORY_LIMIT: Status(422, StatusCode.RESOURCE_EXHAUSTED),
    Code.RATE_LIMITED: Status(429, StatusCode.RESOURCE_EXHAUSTED),
    Code.QUEUE_FULL: Status(429, StatusCode.RESOURCE_EXHAUSTED),
    Code.INTERNAL: Status(500, StatusCode.INTERNAL),
    Code.UNAVAILABLE: Status(503, StatusCode.UNAVAILABLE),
}


RETRY_SECONDS: dict[str, int] = {Code.UNAVAILABLE: 1, Code.RATE_LIMITED: 1, Code.QUEUE_FULL: 5}
"""For the refusals that pass: when to try again."""


def status_of(code: str) -> Status:
    """The status of a refused request.

    Codes such as `invalid_model` have none: they end a compilation, which is then read with 200.
    """
    return _STATUS.get(code, _STATUS[Code.INTERNAL])
