"""What the pipeline needs to know about a device."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.runtime.host import Fingerprint
from graphkiln.targets.recipe import Recipe


@dataclass(frozen=True)
class Target:
    """A device, and how far a graph may be fitted to it ahead of time."""

    name: str
    fingerprint: Fingerprint
    build_level: str
    """The optimisation level at which the session graph is saved."""
    load_level: str
    """The optimisation level at which the saved graph is opened."""
    recipe: Callable[[int | None], Recipe]
    """What reliably helps, given the number of threads if that is known."""
    choices: tuple[str, ...]
    """What tuning may switch."""

    @property
    def device(self) -> str:
        """The name without its variant."""
        return self.name.partition(":")[0]
