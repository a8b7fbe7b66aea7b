"""Tune the command's own process. The library does none of this to a host program."""

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
from types import ModuleType
from typing import Any

# onnx-ir imports sympy, a third of our start-up, for arithmetic on sizes that we do not use.
_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(ModuleType):
    """Stands in for a module until one of its names is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__path__":
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def prepare_process() -> None:
    """What every command needs, before anything heavy is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # What onnx-ir warns of in a broken model, the loader reports as an error.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)


def prepare_short_run() -> None:
    """Set up a process that handles one model and exits."""
    # Being terminated cleans up, and cancels a remote compile, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in _DEFERRED:
        sys.modules.setdefault(name, _Deferred(name))
    # Modules and graphs are many small objects that live to the end; collecting only rescans them.
    gc.set_threshold(500_000, 20, 100)
    atexit.register(gc.freeze)
