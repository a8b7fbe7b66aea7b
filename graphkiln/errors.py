"""The one error type, and its stable codes."""

import contextlib
import difflib
import enum
from collections.abc import Iterable, Iterator


class Code(enum.StrEnum):
    """Why a request failed. The values are public: callers branch on them."""

    INVALID_MODEL = "invalid_model"
    """The file is empty, cut short, not ONNX or not a valid graph; or its data is missing."""
    UNSUPPORTED_MODEL = "unsupported_model"
    """The model is valid, but beyond graphkiln, this ONNX Runtime or the inference protocol."""
    INVALID_OPTIONS = "invalid_options"
    """An unknown option, a bad value, or options that do not go together."""
    UNKNOWN_TARGET = "unknown_target"
    """No such target starts here, or no worker offers it. The message lists those that do."""
    INVALID_SAMPLE = "invalid_sample"
    """A sample cannot be read, or does not fit the model."""
    INVALID_OUTPUT = "invalid_output"
    """The result cannot be written there, or would overwrite another file."""
    INVALID_BUNDLE = "invalid_bundle"
    """The folder is no bundle, is damaged, or has a newer format."""
    HOST_MISMATCH = "host_mismatch"
    """The session was built for other hardware or another ONNX Runtime."""
    VERIFICATION_FAILED = "verification_failed"
    """No result matched the original, or one that had to be verified is not."""
    PLACEMENT_FAILED = "placement_failed"
    """A node cannot run where it is pinned, or would back off while `fallback` is off."""
    OVER_BUDGET = "over_budget"
    """The memory budget cannot be met. The message gives the lowest that can."""
    TOO_SLOW = "too_slow"
    """The session was not shown to reach `min_speed_up`. The message gives what was measured."""
    TOO_LARGE = "too_large"
    """A request or a model is over a limit, which the message names."""
    INVALID_SETTINGS = "invalid_settings"
    """A variable, or a flag of the service or a worker, cannot be used."""
    COMPILE_FAILED = "compile_failed"
    """The compile could not be done, its process crashed, or three workers died on it."""
    INTERNAL = "internal"
    """A bug. On a service, the log has the details."""

    # These arise only in the service and its client.
    INVALID_REQUEST = "invalid_request"
    """A malformed body, digest, path or parameter; or inputs that a hosted model refuses."""
    UNAUTHENTICATED = "unauthenticated"
    """The API key is missing or not valid."""
    FORBIDDEN = "forbidden"
    """The `Host` or `Origin` is another site's, or another user calls a service without keys."""
    RATE_LIMITED = "rate_limited"
    """The tenant sends too many requests a second."""
    QUEUE_FULL = "queue_full"
    """The tenant has too many unfinished jobs, or too many requests wait for one session."""
    INVALID_RANGE = "invalid_range"
    """A download starts outside its blob."""
    DEADLINE_EXCEEDED = "deadline_exceeded"
    """The client's timeout has passed."""
    DIGEST_MISMATCH = "digest_mismatch"
    """An upload or a download does not have the digest that it should."""
    MISSING_BLOB = "missing_blob"
    """A file must be uploaded first, or again because the store has lost it."""
    NOT_FOUND = "not_found"
    """No such route, compilation, file, blob or name."""
    METHOD_NOT_ALLOWED = "method_not_allowed"
    """The route does not take that method."""
    UNSUPPORTED_MEDIA_TYPE = "unsupported_media_type"
    """The body has a type or an encoding that the route does not take."""
    IDEMPOTENCY_CONFLICT = "idempotency_conflict"
    """The idempotency key was used for a different request."""
    NO_RESULT = "no_result"
    """The compilation has not succeeded, or has no session to host."""
    IN_USE = "in_use"
    """A model cannot be purged while a name is bound to it, or a name to be bound is not free."""
    TIME_LIMIT = "time_limit"
    """A compile or an inference took longer than the worker allows."""
    MEMORY_LIMIT = "memory_limit"
    """A compile or a hosted session needed more memory than the worker allows."""
    CANCELLED = "cancelled"
    """Someone cancelled the client's compilation."""
    UNAVAILABLE = "unavailable"
    """The service, Redis, the store or a worker is away. Try again."""
    INVALID_RESPONSE = "invalid_response"
    """What answers the client is not a graphkiln service, or cannot be trusted."""


class GraphkilnError(Exception):
    """A failure with a stable `code` and a one-line `message` that names the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(str(code), message)
        # A plain string, so that a client can carry a code that only a newer server knows.
        self.code = str(code)
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid_options(message: str) -> GraphkilnError:
    """The error for an option or an argument that cannot be used."""
    return GraphkilnError(Code.INVALID_OPTIONS, message)


def invalid_request(message: str) -> GraphkilnError:
    """The error for a malformed request to a service."""
    return GraphkilnError(Code.INVALID_REQUEST, message)


@contextlib.contextmanager
def explaining(code: Code, what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn another library's errors of these `kinds` into ours, which says `what` and then why."""
    try:
        yield
    except kinds as error:
        raise GraphkilnError(code, f"{what}: {one_line(error)}") from None


@contextlib.contextmanager
def explaining_os(code: Code, what: str) -> Iterator[None]:
    """The same for the system's errors, without the path that they quote: `what` names the file."""
    try:
        yield
    except OSError as error:
        raise GraphkilnError(code, f"{what}: {error.strerror or error}") from None


def one_line(error: BaseException, limit: int = 400) -> str:
    """Shorten another library's error so that it fits inside one of our messages."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """Offer the known name that is nearest to a misspelt one."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean {close[0]!r}?" if close else otherwise
