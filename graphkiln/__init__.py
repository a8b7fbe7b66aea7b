"""Compile ONNX models into verified graphs and ONNX Runtime sessions.

The names in `__all__` are the public interface; every other submodule is private. They are imported
on first use, so that `load_session` works on a host that has only numpy and onnxruntime.
"""

import importlib
from typing import TYPE_CHECKING, Any

from graphkiln import telemetry
from graphkiln.errors import GraphkilnError
from graphkiln.version import __version__

if TYPE_CHECKING:
    from graphkiln import patterns
    from graphkiln.api import compile, verify
    from graphkiln.client.async_client import AsyncClient
    from graphkiln.client.client import Client
    from graphkiln.options import Options
    from graphkiln.report import Report
    from graphkiln.runtime.exported import session_options
    from graphkiln.runtime.recording import record
    from graphkiln.runtime.session import HostMismatchWarning, load_session
    from graphkiln.tools.editing import defuse, extract, fuse, replace, structural_equal

__all__ = [
    "AsyncClient",
    "Client",
    "GraphkilnError",
    "HostMismatchWarning",
    "Options",
    "Report",
    "__version__",
    "compile",
    "defuse",
    "extract",
    "fuse",
    "load_session",
    "patterns",
    "record",
    "replace",
    "session_options",
    "structural_equal",
    "verify",
]

_HOMES = {
    "AsyncClient": "graphkiln.client.async_client",
    "Client": "graphkiln.client.client",
    "HostMismatchWarning": "graphkiln.runtime.session",
    "Options": "graphkiln.options",
    "Report": "graphkiln.report",
    "compile": "graphkiln.api",
    "load_session": "graphkiln.runtime.session",
    "record": "graphkiln.runtime.recording",
    "session_options": "graphkiln.runtime.exported",
    "verify": "graphkiln.api",
    **dict.fromkeys(
        ("defuse", "extract", "fuse", "replace", "structural_equal"), "graphkiln.tools.editing"
    ),
}

telemetry.turn_off()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "patterns":
            return importlib.import_module("graphkiln.patterns")
        if name not in _HOMES:
            raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
