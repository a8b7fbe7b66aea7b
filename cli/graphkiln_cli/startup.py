"""Tune the command's own process. The library does none of this to a host program."""

import atexit
import gc
import importlib
import logging
import signal
import sys
from types import FrameType, ModuleType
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
    # What onnx-ir warns of in a broken model, the loader reports as an error.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)


def _hang_up(number: int, frame: FrameType | None) -> None:
    # A terminal that closes sends the signal twice, and the second must not cut the clean-up short.
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def prepare_short_run() -> None:
    """Set up a process that handles one model and exits."""
    # Being terminated cleans up, and cancels a remote compile, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # So does losing the terminal, except under nohup.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _hang_up)
    for name in _DEFERRED:
        sys.modules.setdefault(name, _Deferred(name))
    # Modules and graphs are many small objects that live to the end; collecting only rescans them.
    gc.set_threshold(500_000, 20, 100)
    atexit.register(gc.freeze)
