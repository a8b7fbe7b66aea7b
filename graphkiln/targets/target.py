"""What the pipeline needs to know about a device."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from graphkiln.backend.recipe import Recipe
from graphkiln.errors import Code, GraphkilnError, suggest
from graphkiln.runtime.host import Fingerprint

CPU = "cpu"


class UnavailableError(Exception):
    """Why a device does not start on this host."""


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
    provider_options: Mapping[str, str] = field(default_factory=dict)
    settable: Mapping[str, str] = field(default_factory=dict)
    """The provider options that users may set, with a pattern for each. None takes a path."""
    compiles: bool = False
    """Whether it compiles nodes on load, which fixes order, memory and inputs' defaults."""

    def check(self, precision: str | None, memory_budget: int | None) -> None:
        """Raise `invalid_options` for an option that would have no effect here."""
        if memory_budget is not None and self.compiles:
            message = f"memory_budget: {self.device} decides the order and the memory by itself"
            raise GraphkilnError(Code.INVALID_OPTIONS, message)
        if precision is not None and precision not in self.precisions:
            meant = "GPU" if precision == "fp16" else "CPU"
            offer = f"{self.name} offers {', '.join(self.precisions) or 'none'}"
            message = f"precision: {precision} is for {meant} targets; {offer}"
            raise GraphkilnError(Code.INVALID_OPTIONS, message)

    def with_options(self, options: Mapping[str, str]) -> "Target":
        """This target with a user's provider options, which a provider would not check."""
        for name, value in options.items():
            if name not in self.settable:
                hint = suggest(name, self.settable, f"it has {', '.join(self.settable) or 'none'}")
                fault = f"{self.device} has no option {name!r}; {hint}"
            elif not re.fullmatch(self.settable[name], value):
                fault = f"{name} must match {self.settable[name]}, not {value!r}"
            else:
                continue
            raise GraphkilnError(Code.INVALID_OPTIONS, f"provider_options: {fault}")
        return replace(self, provider_options={**self.provider_options, **options})

    @property
    def device(self) -> str:
        """The name without its variant."""
        return self.name.partition(":")[0]
