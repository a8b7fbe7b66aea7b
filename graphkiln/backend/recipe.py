"""The choices that go into building a session, and the knobs with which tuning varies them."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

from graphkiln.backend.native.convolutions import Schedule
from graphkiln.backend.native.reduced.formats import Formats
from graphkiln.backend.optimisers import NOTHING, Allowance
from graphkiln.ort.session import NO_PREPACKING
from graphkiln.rewrite import Rule, Sweep
from graphkiln.runtime import capacity, optimisers
from graphkiln.runtime.manifest import UNOPTIMISED, SessionSpec
from graphkiln.targets.target import Target

T = TypeVar("T")


class Kind(enum.Enum):
    """The kinds of thing that a recipe can go without."""

    RULE = enum.auto()
    """One of our rewrite rules."""
    NATIVE_KERNEL = enum.auto()
    """One of our own kernels, by the name that its build step gave it."""
    NATIVE = enum.auto()
    """All of our own kernels."""
    WINOGRAD = enum.auto()
    """Winograd's method in our kernels, or its larger tiles."""
    OPTIMISER = enum.auto()
    """One of ONNX Runtime's optimisers."""
    DEVICE_KERNEL = enum.auto()
    """The device's kernel for an operator, which then runs on the CPU."""
    EVERYTHING = enum.auto()
    """All lowering, all of our own kernels, and the whole of ONNX Runtime's optimisation."""


class Ingredient(NamedTuple):
    """Something that goes into a session, and can be blamed and left out."""

    kind: Kind
    name: str


NATIVE = Ingredient(Kind.NATIVE, "native kernels")
EVERYTHING = Ingredient(Kind.EVERYTHING, "*")
WINOGRAD_TILES = {
    Ingredient(Kind.WINOGRAD, "Winograd's method in large tiles"): 2,
    Ingredient(Kind.WINOGRAD, "Winograd's method"): 1,
}
"""The largest tile that is left without each. Smaller ones round less."""


@dataclass(frozen=True)
class Recipe:
    """What to do to a graph, and how to open the result."""

    threads: int | None = None
    groups: frozenset[str] = frozenset()
    """Groups of lowering rules."""
    native: bool = False
    """Whether nodes are replaced with kernels of our own."""
    schedule: Schedule = field(default_factory=Schedule)
    """The algorithms and the tile sizes of our convolutions."""
    optimise: bool = True
    """Whether ONNX Runtime's optimisers run at all."""
    prepack: bool = True
    """Whether ONNX Runtime packs weights as the session opens."""
    precision: tuple[Rule | Sweep, ...] = ()
    """Rules that lower the precision of layers. They run first."""
    formats: Formats | None = None
    """Which of our own kernels' layers are in reduced precision."""
    inexact: bool = False
    """Whether the target's `inexact_option` is set."""
    needs: frozenset[str] = frozenset()
    """Features of the CPU without which the results of `precision` are off."""
    disabled_rules: frozenset[str] = frozenset()
    disabled_native_kernels: frozenset[str] = frozenset()
    disabled_optimisers: frozenset[str] = frozenset()
    """Those that stay off even where they are allowed."""
    disabled_device_kernels: frozenset[str] = frozenset()

    @classmethod
    def usual(cls, target: Target, threads: int | None, skip: Iterable[str] = ()) -> Self:
        """What reliably helps on `target`, without the rules `skip`."""
        count = threads or capacity.cores()
        return cls(
            threads=threads,
            groups=frozenset(name for name, most in target.groups.items() if count <= most),
            disabled_rules=frozenset(skip),
            disabled_optimisers=target.slow_optimisers,
            disabled_device_kernels=target.wrong_kernels,
        )

    @property
    def is_approximate(self) -> bool:
        """Whether any layer has less than full precision."""
        return bool(self.precision) or self.formats is not None or self.inexact

    def without(self, ingredients: Iterable[Ingredient]) -> Self:
        """This recipe with more things left out."""
        left_out = set(ingredients)

        def names(kind: Kind) -> set[str]:
            return {each.name for each in left_out if each.kind == kind}

        is_bare = EVERYTHING in left_out
        tiles = (tile for each, tile in WINOGRAD_TILES.items() if each in left_out)
        return replace(
            self,
            schedule=replace(self.schedule, winograd=min([self.schedule.winograd, *tiles])),
            groups=frozenset() if is_bare else self.groups,
            native=self.native and not is_bare and NATIVE not in left_out,
            optimise=self.optimise and not is_bare,
            disabled_rules=self.disabled_rules | names(Kind.RULE),
            disabled_native_kernels=self.disabled_native_kernels | names(Kind.NATIVE_KERNEL),
            disabled_optimisers=self.disabled_optimisers | names(Kind.OPTIMISER),
            disabled_device_kernels=self.disabled_device_kernels | names(Kind.DEVICE_KERNEL),
        )

    def spec(
        self, target: Target, model: str, level: str, allowance: Allowance = NOTHING
    ) -> SessionSpec:
        """How to open `model` on `target` at an optimisation level, as far as the recipe allows.

        Only the optimisers of `allowance` can run, which must be that of the graph they get.
        """
        allowed = allowance.optimisers - self.disabled_optimisers
        spec = replace(
            (target.inexact() if self.inexact else target).spec(model),
            config={} if self.prepack else dict(NO_PREPACKING),
            threads=self.threads,
            # An allowance comes from the graph itself, in which our own kernels need nothing.
            needs=sorted(allowance.needs if allowance.optimisers else self.needs),
            enable_mem_reuse=allowance.may_reuse,
        )
        if level == UNOPTIMISED or not (self.optimise and allowed):
            return spec
        return replace(
            spec.with_config(allowance.config),
            graph_optimization_level=level,
            allowed_optimizers=sorted(allowed),
            disabled_optimizers=optimisers.others(allowed),
            vnni_optimizers=sorted(allowance.with_vnni - self.disabled_optimisers),
        )


@dataclass(frozen=True)
class Knob(Generic[T]):
    """One thing about a recipe that tuning may set to each of `values`."""

    name: str
    values: tuple[T, ...]
    get: Callable[[Recipe], T]
    set: Callable[[Recipe, T], Recipe]

    def label(self, value: T) -> str:
        """What the report, and a stored tuning, call the choice of `value`."""
        if isinstance(value, bool):
            return f"{'with' if value else 'without'} {self.name}"
        return f"with {self.name} {value}"


def knobs(target: Target) -> list[Knob[Any]]:
    """What tuning varies on `target`, in the order in which it tries them."""
    no_prepacking = Knob(
        "flag session.disable_prepacking",
        (False, True),
        lambda recipe: not recipe.prepack,
        lambda recipe, is_set: replace(recipe, prepack=not is_set),
    )
    # Tuning may only drop them, so that it cannot bring in what the user has switched off.
    native = Knob(NATIVE.name, (False,), lambda r: r.native, lambda r, _: r.without([NATIVE]))
    schedule: list[Knob[Any]] = [
        _of_schedule("Winograd tile", "winograd", (1, 2)),
        _of_schedule("cache share", "cache_share", (35, 70, 140)),
    ]
    found = [
        native,
        *schedule,
        *map(_group, target.groups),
        *map(_optimiser, target.tunable_optimisers),
    ]
    return found if target.compiles else [*found, no_prepacking]


def _of_schedule(name: str, member: str, values: tuple[T, ...]) -> Knob[T]:
    def switch(recipe: Recipe, value: T) -> Recipe:
        changes: dict[str, Any] = {member: value}
        return replace(recipe, schedule=replace(recipe.schedule, **changes))

    return Knob(name, values, lambda recipe: getattr(recipe.schedule, member), switch)


def _group(name: str) -> Knob[bool]:
    def switch(recipe: Recipe, is_on: bool) -> Recipe:
        return replace(recipe, groups=recipe.groups | {name} if is_on else recipe.groups - {name})

    return Knob(f"group {name}", (False, True), lambda recipe: name in recipe.groups, switch)


def _optimiser(name: str) -> Knob[bool]:
    def switch(recipe: Recipe, is_on: bool) -> Recipe:
        off = recipe.disabled_optimisers
        return replace(recipe, disabled_optimisers=off - {name} if is_on else off | {name})

    return Knob(
        f"optimiser {name}", (False, True), lambda r: name not in r.disabled_optimisers, switch
    )
