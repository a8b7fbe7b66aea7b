"""Say which subgraphs are one instruction. The names in `__all__` are public.

    conv = op.Conv(wildcard(), constant(), group=1)
    found = pattern("conv_bias_relu", optional(op.Relu(conv + constant())))
    graphkiln.compile("model.onnx", "out.onnx", patterns=[found])

A pattern is plain data, whether it was written in Python or in a file.
"""

from graphkiln.pattern_format.data import Pattern
from graphkiln.pattern_format.files import load, schema
from graphkiln.patterns.terms import Term, constant, one_of, op, optional, pattern, wildcard

__all__ = [
    "Pattern",
    "Term",
    "constant",
    "load",
    "one_of",
    "op",
    "optional",
    "pattern",
    "schema",
    "wildcard",
]
