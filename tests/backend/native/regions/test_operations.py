"""The library's plain operators against ONNX Runtime's own, on random operands.

`REGION_SEEDS=5000 pytest ...` tries more of them.
"""

import math
import os

import numpy as np
import onnx
import pytest
from onnx import helper

from graphkiln.backend.native.regions.joining import join
from graphkiln.ir.native import DOMAIN
from tests.backend.native.libraries import Batch, assert_same_bits, open_with

SEEDS = int(os.environ.get("REGION_SEEDS", "60"))
ENDS = [2**63 - 1, -(2**63), 2**31 - 1]


class Draw:
    """Operands that mostly fit their operator."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick("float32", "float32", "int64", "uint8", "float16")
        self.opset = self.pick(9, 12, 21, 21)
        self.rank = self.pick(1, 2, 2, 3, 4)
        sizes = [0, *[1, 2, 3, 5, 8] * 3] if seed % 6 else [1, 3, 37, 70, 301][: 7 - self.rank]
        self.shape = [self.pick(*sizes) for _ in range(self.rank)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def data(self, shape=None):
        return np.asarray(
            self.rng.integers(0, 250, self.shape if shape is None else shape), self.dtype
        )

    def axis(self, rank=None):
        rank = rank or self.rank
        return self.between(-rank * (self.opset > 10), rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.between(1, rank)].tolist()
        return [each - rank * self.pick(0, self.opset > 10) for each in chosen]

    def lists(self, since, **lists):
        """As inputs or as attributes, whichever the opset has."""
        return (
            ([np.int64(each) for each in lists.values()], {})
            if self.opset >= since
            else ([], lists)
        )


def reshape(d):
    shape = [d.pick(size, size, 0) for size in d.pick(d.shape, d.shape, d.shape[::-1])]
    shape[d.axis()] = d.pick(-1, -1, 1)
    allows = {"allowzero": d.pick(0, 1)} if d.opset >= 14 else {}
    return [d.data(), np.int64(shape + [1] * d.pick(0, 1))], allows


def squeeze(d):
    axes = d.axes(d.rank)
    for axis in axes[d.pick(0, 0, 0, 1) :]:
        d.shape[axis] = 1
    more, attributes = d.pick(d.lists(13, axes=axes), ([], {}))
    return [d.data(), *more], attributes


def unsqueeze(d):
    more, attributes = d.lists(13, axes=[d.axis(d.rank + 1) for _ in range(d.pick(1, 1, 2))])
    return [d.data(), *more], attributes


def slice_(d):
    axes = d.axes(d.rank)
    starts, ends = ([d.pick(*[d.between(-9, 9)] * 5, *ENDS) for _ in axes] for _ in "ab")
    more, attributes = d.lists(10, starts=starts, ends=ends, axes=axes)
    steps = np.int64([d.pick(1, 1, -1, 2, -3, 2**40) for _ in axes])
    return [d.data(), *([*more, steps] if more else [])[: d.pick(2, 3, 4, 4)]], attributes


def split(d):
    total = d.shape[axis := d.axis()]
    more, attributes = d.lists(13, split=[first := d.between(0, total), total - first])
    if d.pick(False, True):
        more, attributes = [], {"num_outputs": 2} if d.opset >= 18 else {}
    return [d.data(), *more], attributes | {"axis": axis}


def concat(d):
    parts, axis = [], d.axis()
    for _ in range(d.between(1, 3)):
        shape = list(d.shape)
        shape[axis] = d.pick(0, 1, 4, 40)
        shape[d.axis()] *= d.pick(1, 1, 1, 0 if shape[axis] else 2)
        parts.append(d.data(shape))
    # For an empty part with a length of its own, ONNX Runtime leaves a gap that it never writes.
    return [each for each in parts if each.size or not each.shape[axis]] or parts[:1], {
        "axis": axis
    }


def pad(d):
    mode = d.pick("constant", "constant", "reflect", "edge")
    pads = [d.pick(0, 0, 0, 1, 2, 40, -1) for _ in range(2 * d.rank)]
    if mode == "reflect":  # For more, ONNX Runtime 1.24 reads beyond its input.
        pads = [min(each, max(size - 2, 0)) for each, size in zip(pads, d.shape * 2, strict=True)]
    d.dtype = "float32" if d.opset < 11 or d.dtype == "float16" else d.dtype
    more, attributes = d.lists(11, pads=pads)
    return [d.data(), *more, *[d.data([])] * (bool(more) and d.pick(0, 1))], attributes | {
        "mode": mode
    }


def gather(d):
    size = d.shape[axis := d.axis()]
    indices = d.rng.integers(
        -size, size + (not size or d.pick(0, 0, 0, 1)), d.pick([], [3], [2, 4])
    )
    return [d.data(), np.asarray(indices, d.pick("int32", "int64"))], {"axis": axis}


def expand(d):
    own, wanted = ([d.pick(size, size, 1) for size in d.shape][d.axis() :] for _ in "ab")
    return [d.data(own), np.int64(wanted)], {}


def range_(d):
    d.opset, dtype = 21, d.pick("int32", "int64")
    numbers = d.between(-9, 9), d.between(-40, 40), d.pick(1, -1, 3, -7, 0)
    return [np.array(each, dtype) for each in numbers], {}


def arithmetic(*types, **attributes):
    def draw(d):
        d.opset, own = 21, d.pick("int32", "int64")
        shapes = [[d.pick(size, 1) for size in (2, 3, 4)][d.between(0, 3) :] for _ in types]
        operands = [d.rng.choice([-7, -2, -1, 1, 3, 3, 2**20], shape) for shape in shapes]
        pairs = zip(operands, types, strict=True)
        return [np.asarray(x > 0 if t == "?" else x.astype(own)) for x, t in pairs], attributes

    return draw


CASES = {
    "Concat": concat,
    "ConstantOfShape": lambda d: (
        [np.int64(d.shape)],
        d.pick({}, {"value": onnx.numpy_helper.from_array(d.data([1]))}),
    ),
    "Expand": expand,
    "Flatten": lambda d: ([d.data()], {"axis": d.pick(d.axis(), d.rank)}),
    "Gather": gather,
    "Pad": pad,
    "Range": range_,
    "Reshape": reshape,
    "Shape": lambda d: (
        [d.data()],
        {name: d.between(-5, 5) for name in ("start", "end") if d.opset >= 15},
    ),
    "Size": lambda d: ([d.data()], {}),
    "Slice": slice_,
    "Split": split,
    "Squeeze": squeeze,
    "Transpose": lambda d: ([d.data()], d.pick({}, {"perm": d.rng.permutation(d.rank).tolist()})),
    "Unsqueeze": unsqueeze,
}
FORMULAS = {
    **dict.fromkeys(("Add", "Div", "Max", "Min", "Mod", "Mul", "Sub"), arithmetic(*"ii")),
    **dict.fromkeys(
        ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), arithmetic(*"ii")
    ),
    **dict.fromkeys(("Abs", "Neg"), arithmetic("i")),
    **dict.fromkeys(("And", "Or"), arithmetic(*"??")),
    "Cast": lambda d: arithmetic(d.pick("i", "?"), to=d.pick(6, 7, 9))(d),
    "Not": arithmetic("?"),
    "Where": arithmetic(*"?ii"),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("library")).library()


def declare(name, array, *, has_sizes=False):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(
        name, element, array.shape if has_sizes else [None] * array.ndim
    )


def model_of(operator, feed, attributes, opset):
    """The operator's results stay inside the region, and leave it through an Identity."""
    made = ["a", "b"][: 1 + (operator == "Split")]
    nodes = [helper.make_node(operator, list(feed), made, **attributes)]
    nodes += (helper.make_node("Identity", [name], [name.upper()]) for name in made)
    outputs = [onnx.ValueInfoProto(name=name.upper()) for name in made]
    graph = helper.make_graph(nodes, "g", [declare(*each) for each in feed.items()], outputs)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


@pytest.mark.parametrize("operator", CASES | FORMULAS)
def test_an_operator_gives_the_bits_of_onnx_runtimes(library, operator):
    seeds, compared = range(SEEDS // (1 if operator in CASES else 6)), 0
    for seed in seeds:
        draw = Draw(seed)
        operands, attributes = (CASES | FORMULAS)[operator](draw)
        feed = {f"x{number}": each for number, each in enumerate(operands)}
        model = model_of(operator, feed, attributes, draw.opset)
        try:
            wanted = open_with(None, model.SerializeToString()).run(None, feed)
        except Exception:  # Our own may refuse it too, but it must not crash.
            wanted = None
        for output, result in zip(model.graph.output, wanted or operands[:1] * 2, strict=False):
            output.type.CopyFrom(declare("", result, has_sizes=operator in FORMULAS).type)
            model.graph.value_info.add(name=output.name.lower(), type=output.type)
        assert join(model) == [1 + len(model.graph.output)]
        session = open_with(library, model.SerializeToString(), 1 + (math.prod(draw.shape) > 9999))
        where = f"seed {seed}: {attributes} {[x if x.size < 9 else x.shape for x in operands]}"
        try:
            results = session.run(None, feed)
        except Exception as error:
            assert wanted is None, f"{where}: {error}"  # noqa: PT017
            continue
        for want, have in zip(wanted or (), results, strict=False):
            assert_same_bits(want, have, where)
        compared += wanted is not None
    assert compared >= len(seeds) / 3
