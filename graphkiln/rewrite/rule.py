"""The two kinds of named edit: rules, which rewrite a match, and sweeps, which walk a graph."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import onnx_ir as ir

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


@dataclass(frozen=True, eq=False)
class Sweep:
    """An edit that needs a view of the whole graph. It makes each change through the editor."""

    name: str
    summary: str
    function: Callable[[Editor], None]


def rule(pattern: Pattern, *, shared: bool = False) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function, which takes the name and the first docstring line from it.

    The function asks by parameter name for the pattern's variables and named nodes, for `node`
    (the root) and for `g` (a `Builder`). The engine only offers it matches whose inner values
    nobody else reads, since their nodes would otherwise stay and their work be done twice. A
    `shared` rule waives that: it is for replacements that cost no more than the root alone.
    """

    def make(function: Callable[..., Replacement]) -> Rule:
        parameters = tuple(inspect.signature(function).parameters)
        return Rule(function.__name__, _summary(function), pattern, function, parameters, shared)

    return make


def sweep(function: Callable[[Editor], None]) -> Sweep:
    """Make a sweep of a function."""
    return Sweep(function.__name__, _summary(function), function)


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
