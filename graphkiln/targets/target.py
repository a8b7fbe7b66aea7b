"""What the pipeline needs to know about a device."""

from dataclasses import dataclass

from graphkiln.runtime.host import Fingerprint


@dataclass(frozen=True)
class Target:
    """A device, and how far ONNX Runtime may go in fitting a graph to it ahead of time."""

    name: str
    fingerprint: Fingerprint
    build_level: str
    """The optimisation level at which the session graph is saved."""
    load_level: str
    """The optimisation level at which the saved graph is opened."""

    @property
    def device(self) -> str:
        """The name without its variant."""
        return self.name.partition(":")[0]
