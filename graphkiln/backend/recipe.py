"""The choices that go into building a session."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from graphkiln.rewrite import Rule

EVERYTHING = "*"
"""Among the things that are off: all lowering, and the whole of ONNX Runtime's optimisation."""

KERNEL = "kernel for "
"""Among the things that are off, before an operator: the device must leave that to the CPU."""

_NO_PACKING = "session.disable_prepacking"


@dataclass(frozen=True)
class Recipe:
    """What to do to a graph, and how to open the result."""

    groups: frozenset[str] = frozenset()
    """Groups of lowering rules."""
    off: frozenset[str] = frozenset()
    """Rules of ours, optimisers of ONNX Runtime and kernels of a device that must not run."""
    flags: frozenset[str] = frozenset()
    """Session configuration entries that are set to 1."""
    precision: tuple[Rule, ...] = ()
    """Rules that lower the precision of layers. They run first."""

    def without(self, names: Iterable[str]) -> "Recipe":
        """This recipe with more rules and optimisers off."""
        return replace(self, off=self.off.union(names))

    def toggled(self, choice: str) -> tuple[str, "Recipe"]:
        """The recipe with one of `choices` the other way, and a label for that."""
        kind, _, name = choice.partition(" ")
        field = {"group": "groups", "optimiser": "off", "flag": "flags"}[kind]
        members: frozenset[str] = getattr(self, field) ^ {name}
        is_on = (name in members) != (field == "off")
        changes: dict[str, Any] = {field: members}
        return f"{'with' if is_on else 'without'} {choice}", replace(self, **changes)


def choices(groups: Iterable[str], optimisers: Iterable[str]) -> Iterator[str]:
    """What tuning may switch, in the order in which it tries them."""
    yield from (f"group {name}" for name in groups)
    yield from (f"optimiser {name}" for name in optimisers)
    yield f"flag {_NO_PACKING}"
