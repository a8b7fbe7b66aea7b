"""The rewrite engine. A rule is a pattern and a small function; a pass is a list of rules."""

from graphkiln.analysis.exactness import Change
from graphkiln.rewrite.builder import Builder
from graphkiln.rewrite.editor import Editor
from graphkiln.rewrite.pattern import Const, Maybe, Scalar, Var, any_op, one_of, op, optional
from graphkiln.rewrite.rule import Rule, Sweep, exact, exact_sweep, rule, rules_in, sweep

__all__ = [
    "Builder",
    "Change",
    "Const",
    "Editor",
    "Maybe",
    "Rule",
    "Scalar",
    "Sweep",
    "Var",
    "any_op",
    "exact",
    "exact_sweep",
    "one_of",
    "op",
    "optional",
    "rule",
    "rules_in",
    "sweep",
]
