"""As `native`, for public models that no kernel was developed with."""

from benchmarks import native
from benchmarks.corpus import HELD_OUT
from benchmarks.workspace import Workspace


def run(workspace: Workspace) -> None:
    """Print the tables."""
    native.compare(workspace, list(HELD_OUT), "Held-out models", is_whole=False)
