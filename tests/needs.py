"""What a test does when a program or a download that it needs is missing."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / ".devices/tools/bin"


def missing(what):
    """Skip the test and say why; in CI, where everything is installed, fail it."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide this: {what}")
    pytest.skip(what)


def _python_of(environment, target):
    home = TOOLS.parents[1] / environment
    return (
        home / "bin/python"
        if (home / "installed").exists()
        else missing(f"`make {target}` installs {environment}")
    )


def oldest_python():
    """That of a deployment host, with only numpy and the oldest ONNX Runtime that we allow."""
    return _python_of("oldest", "devices")


def loaders_python():
    """One with optimum, sentence-transformers and onnxruntime-genai."""
    return _python_of("loaders", "loaders")


def program(*names):
    """The path of the first of these that is on PATH, or that `make tools` has installed."""
    places = os.pathsep.join([os.environ.get("PATH", ""), str(TOOLS)])
    found = (shutil.which(name, path=places) for name in names)
    return next(filter(None, found), None) or missing(f"{names[0]} is not installed")
