"""What the pipeline needs to know about a device."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphkiln.errors import invalid_options, suggest
from graphkiln.runtime.host import Fingerprint
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.providers import CPU_PROVIDER

CPU = "cpu"


class UnavailableError(Exception):
    """Why a device does not start on this host."""


class InexactOption(NamedTuple):
    """A provider option that lowers the precision of all matmuls and convolutions at once."""

    name: str
    value: str
    precision: str
    """What the report calls their scheme."""


@dataclass(frozen=True)
class Target:
    """A device, and how far a graph may be fitted to it ahead of time."""

    name: str
    fingerprint: Fingerprint
    build_level: str
    """The optimisation level at which the session graph is saved."""
    load_level: str
    """The optimisation level at which the saved graph is opened."""
    precisions: tuple[str, ...]
    """The lower precisions that it has fast kernels for."""
    groups: Mapping[str, float] = field(default_factory=dict)
    """The groups of lowering rules that suit it, in the order in which tuning tries them.

    Each has the most threads on which it reliably helps: 0 if only a race can tell.
    """
    groups_with_native: frozenset[str] = frozenset()
    """Further groups, which only the few nodes that our own kernels leave may be given."""
    instruction_sets: tuple[str, ...] = ()
    """Those that it has a native library for. The first is the one that this host runs."""
    other_isas: tuple[str, ...] = ()
    """Further kinds of CPU that it is for, unless its graph is laid out for the fingerprint's."""
    tunable_optimisers: tuple[str, ...] = ()
    """Those of ONNX Runtime's that tuning switches."""
    slow_optimisers: frozenset[str] = frozenset()
    """Those that are off unless tuning finds otherwise."""
    wrong_kernels: frozenset[str] = frozenset()
    """Operators that the device must leave to the CPU."""
    features: frozenset[str] = frozenset()
    """Features of the CPU, beyond the fingerprint, that a session may come to need."""
    largest_weight: int = 127
    """The greatest magnitude of an int8 weight with which its kernels stay exact."""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    settable: Mapping[str, str] = field(default_factory=dict)
    """The provider options that users may set, with a pattern for each. None takes a path."""
    inexact_option: InexactOption | None = None
    """Only the search for lower precision sets it, since no session with it could be verified."""
    compiles: bool = False
    """Whether it compiles nodes on load, which fixes order, memory and inputs' defaults."""

    def spec(self, model: str = "") -> SessionSpec:
        """How to open `model` on the target just as it is."""
        provider = self.fingerprint.provider
        if provider == CPU_PROVIDER:
            return SessionSpec(model)
        options = [dict(self.provider_options), {}]
        return SessionSpec(model, providers=[provider, CPU_PROVIDER], provider_options=options)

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
            raise invalid_options(f"provider_options: {fault}")
        inexact = self.inexact_option and self.inexact_option[:2]
        exact = dict(each for each in options.items() if each != inexact)
        return replace(self, provider_options={**self.provider_options, **exact})

    def inexact(self) -> "Target":
        """This target with its `inexact_option` set."""
        assert self.inexact_option is not None
        name, value, _ = self.inexact_option
        return replace(self, provider_options={**self.provider_options, name: value})

    @property
    def device(self) -> str:
        """The name without its variant."""
        return self.name.partition(":")[0]
