"""What the pipeline needs to know about a device."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.errors import Code, GraphkilnError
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
    precisions: tuple[str, ...]
    """The lower precisions that it has fast kernels for."""
    largest_weight: int = 127
    """The greatest magnitude of an int8 weight with which those kernels stay exact."""
    int8_needs: tuple[str, ...] = ()
    """The features of a processor that this takes, beyond the fingerprint."""

    def check_precision(self, precision: str | None) -> None:
        """Raise `invalid_options` for a precision that would gain nothing here."""
        if precision is not None and precision not in self.precisions:
            meant = "GPU" if precision == "fp16" else "CPU"
            offer = f"{self.name} offers {', '.join(self.precisions)}"
            message = f"precision: {precision} is for {meant} targets; {offer}"
            raise GraphkilnError(Code.INVALID_OPTIONS, message)

    @property
    def device(self) -> str:
        """The name without its variant."""
        return self.name.partition(":")[0]
