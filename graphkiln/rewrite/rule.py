"""The two kinds of named edit: rules, which rewrite a match, and sweeps, which walk a graph."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import onnx_ir as ir

from graphkiln.analysis.exactness import Change
from graphkiln.rewrite.editor import Editor
from graphkiln.rewrite.pattern import Pattern

Replacement = ir.Value | Sequence[ir.Value | None] | None


@dataclass(frozen=True, eq=False)
class Rule:
    """A pattern, and a function that gives what replaces the outputs of its root, or None."""

    name: str
    summary: str
    pattern: Pattern
    function: Callable[..., Replacement]
    parameters: tuple[str, ...]
    shared: bool
    changes: Change = Change.ANYTHING


@dataclass(frozen=True, eq=False)
class Sweep:
    """An edit that needs a view of the whole graph. It makes each change through the editor."""

    name: str
    summary: str
    function: Callable[[Editor], None]
    changes: Change = Change.ANYTHING


def rule(
    pattern: Pattern, *, shared: bool = False, changes: Change = Change.ANYTHING
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function, which takes the name and the first docstring line from it.

    The function asks by parameter name for the pattern's variables and named nodes, for `node`
    (the root) and for `g` (a `Builder`). The engine only offers it matches whose inner values
    nobody else reads, since their nodes would otherwise stay and their work be done twice. A
    `shared` rule waives that: it is for replacements that cost no more than the root alone.

    `changes` says how the replacement may differ in floating point, and the engine refuses it where
    that would show. The function adds to `g.changes` whatever depends on the match.
    """

    def make(function: Callable[..., Replacement]) -> Rule:
        parameters = tuple(inspect.signature(function).parameters)
        name, summary = function.__name__, _summary(function)
        return Rule(name, summary, pattern, function, parameters, shared, changes)

    return make


def exact(
    pattern: Pattern, *, shared: bool = False
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule whose replacement gives the same bits, unless its function says otherwise."""
    return rule(pattern, shared=shared, changes=Change.NOTHING)


def sweep(function: Callable[[Editor], None]) -> Sweep:
    """Make a sweep of a function. `may_fire` refuses it wherever any change would show."""
    return Sweep(function.__name__, _summary(function), function)


def exact_sweep(function: Callable[[Editor], None]) -> Sweep:
    """Make a sweep after which every value has the same bits."""
    return Sweep(function.__name__, _summary(function), function, Change.NOTHING)


def rules_in(*modules: ModuleType) -> list[Rule | Sweep]:
    """The rules and sweeps that these modules define, in the order in which they are written."""
    return [
        each
        for module in modules
        for each in vars(module).values()
        if isinstance(each, Rule | Sweep) and each.function.__module__ == module.__name__
    ]


def _summary(function: Callable[..., object]) -> str:
    return (function.__doc__ or "").strip().split("\n")[0]
