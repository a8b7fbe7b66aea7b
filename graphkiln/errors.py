"""The one error type, and its stable codes."""

import difflib
import enum
from collections.abc import Iterable


class Code(enum.StrEnum):
    """Why a request failed. The values are public: callers branch on them."""

    INVALID_MODEL = "invalid_model"
    UNSUPPORTED_MODEL = "unsupported_model"
    INVALID_OPTIONS = "invalid_options"
    UNKNOWN_TARGET = "unknown_target"
    INVALID_SAMPLE = "invalid_sample"
    INVALID_OUTPUT = "invalid_output"
    INVALID_BUNDLE = "invalid_bundle"
    HOST_MISMATCH = "host_mismatch"
    VERIFICATION_FAILED = "verification_failed"
    PLACEMENT_FAILED = "placement_failed"
    OVER_BUDGET = "over_budget"
    COMPILE_FAILED = "compile_failed"
    INTERNAL = "internal"

    # These arise only in the service and its client.
    INVALID_REQUEST = "invalid_request"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    RATE_LIMITED = "rate_limited"
    QUEUE_FULL = "queue_full"
    INVALID_RANGE = "invalid_range"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    DIGEST_MISMATCH = "digest_mismatch"
    MISSING_BLOB = "missing_blob"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    UNSUPPORTED_MEDIA_TYPE = "unsupported_media_type"
    TOO_LARGE = "too_large"
    IDEMPOTENCY_CONFLICT = "idempotency_conflict"
    NO_RESULT = "no_result"
    IN_USE = "in_use"
    TIME_LIMIT = "time_limit"
    MEMORY_LIMIT = "memory_limit"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    INVALID_RESPONSE = "invalid_response"
    INVALID_SETTINGS = "invalid_settings"


class GraphkilnError(Exception):
    """A failure with a stable `code` and a one-line `message` that names the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(str(code), message)
        # A plain string, so that a client can carry a code that only a newer server knows.
        self.code = str(code)
        self.message = message

    def __str__(self) -> str:
        return self.message


def one_line(error: BaseException, limit: int = 400) -> str:
    """Shorten another library's error so that it fits inside one of our messages."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """Offer the known name that is nearest to a misspelt one."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean {close[0]!r}?" if close else otherwise
