"""What a test does when a program or a download that it needs is missing."""

import os

import pytest


def missing(what):
    """Skip the test and say why; in CI, where everything is installed, fail it."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide this: {what}")
    pytest.skip(what)
