"""Run a model for its values, and say in plain words why it does not run."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from graphkiln.errors import one_line
from graphkiln.ort.session import Feed, OrtError, Session
from graphkiln.ort.values import from_output

Outputs = list[Any]

_NUMPY_LACKS = re.compile(r"bfloat16|float8|float4|int4|int2")
# ONNX Runtime's status code, the file that it was given, and the place in its own source.
_CLUTTER = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?"
    r"|\S+\.(?:cc|h):\d+ [^(]*\([^()]*\)(?: const)?(?: \[with [^\]]*\])? "
    r"|Non-zero status code returned while running |Status Message: "
)


class Runnable(Protocol):
    """Something that runs a model."""

    def run(self, names: Sequence[str], feed: Feed, /) -> Outputs:
        """Compute the outputs `names`."""


def outputs_of(session: Runnable, names: Sequence[str], feed: Feed) -> Outputs:
    """The outputs `names`, as arrays even where their type is not one of numpy's own."""
    if isinstance(session, Session) and any(_NUMPY_LACKS.search(o.type) for o in session.outputs):
        try:
            made = session.run_part(feed)
            return [from_output(made[name]) for name in names]
        except OrtError:  # Several sessions that run as one pass such tensors on by themselves.
            pass
    return list(map(from_output, session.run(names, feed)))


def plain_words(error: Exception) -> str:
    """An error of ONNX Runtime's in one line, without any paths."""
    return one_line(Exception(_CLUTTER.sub("", str(error))))


def is_numeric(value: Any) -> bool:
    """Whether it is a tensor of numbers or truth values, of one of numpy's own types."""
    return (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isbuiltin == 1
    )
