"""Stop `make test-gpu`, with the reason, where each of its tests would only skip."""

import sys

from graphkiln import targets
from graphkiln.runtime.providers import cuda_architectures


def obstacle(stage):
    """The `driver` can be asked before onnxruntime-gpu is installed, and the `target` after."""
    if not cuda_architectures():
        return "this host has no NVIDIA GPU, or no driver for it"
    return targets.survey()[1].get("cuda") if stage == "target" else None


if __name__ == "__main__":
    if reason := obstacle(sys.argv[1]):
        sys.exit(f"No GPU test was run: {reason}.")
