"""Types, shapes and small integer values that hold on every run that succeeds.

A wrong shape becomes a wrong model, so nothing here guesses. Declared inner shapes are ignored,
and two input axes are not taken to be equal because they share a name: ONNX Runtime does not
check that, and exporters give one name to unrelated lengths. The package onnx-shape-inference
guesses in places, and cannot follow one new node at a time.
"""

from graphkiln.analysis.shapes import arithmetic, control, layout, views, windows
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.fact import Fact, Shape
from graphkiln.analysis.shapes.facts import Facts

__all__ = ["Dim", "Fact", "Facts", "Shape", "arithmetic", "control", "layout", "views", "windows"]
