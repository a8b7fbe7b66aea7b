"""Random graphs on feeds that take no care: any real numbers, special ones, and empty tensors."""

import enum
import random

import numpy as np
import onnx
from onnx import helper

from graphkiln.ort import kernels
from tests.conformance.random_graphs import OPSETS, Growing, Reject

GROUP = 4
"""So many seeds in a row have one opset, so that their graphs fit side by side in one model."""
_MAX_ELEMENTS = 20_000


class Kind(enum.Enum):
    """What a feed is like. Steps are made to fit the first."""

    QUARTERS = enum.auto()
    REAL = enum.auto()
    RESIZED = enum.auto()
    SPECIAL = enum.auto()
    EXTREME = enum.auto()
    EMPTY = enum.auto()


_FLOATS = {
    Kind.SPECIAL: (np.nan, np.inf, -np.inf, 0.0, -0.0, -0.0),
    Kind.EXTREME: (3e38, -3e38, 1e20, -1e10, 2**24 + 2, 100, -100, 1e-20, -1e-38, 1e-42, -0.0),
}
_INTEGERS = (2**24 + 1, 2**31 - 1, 1 - 2**31, 1_700_000_000, 2**53 + 1, -(2**40), 2**62)


class Feed(dict):
    """The array of each input."""

    kind: Kind


class Wild(Growing):
    """Its steps may compare or round any value, since the oracle knows what that leaves open."""

    def __init__(self, seed):
        self.seed = seed
        super().__init__(seed)

    def start(self):
        self.opset = random.Random(self.seed // GROUP).choice(
            (*OPSETS, 17, 20, 23, kernels.newest_opset())
        )
        self.has_specials = False
        self.feeds = [Feed() for _ in Kind]
        for feed, kind in zip(self.feeds, Kind, strict=True):
            feed.kind = kind
        rank = self.choice((1, 2, 2, 2, 3, 3, 3, 4, 4))
        sizes = [self.choice((1, 2, 2, 3, 4)) for _ in range(rank - 1)]
        sizes.append(self.choice((1, 2, 3, 4, 4, 8, 17)))
        dynamic = [axis for axis in range(rank) if self.chance(0.25 if axis == rank - 1 else 0.6)]
        dtype = self.choice((np.float32,) * 12 + (np.int64, np.int32, np.float64))
        self.input(self.shapes(sizes, dynamic), dtype)

    def name(self):
        self.count += 1
        return f"s{self.seed}_{self.count}"

    def imports(self):
        return [*super().imports(), helper.make_opsetid("ai.onnx.ml", 1)]

    def admits(self, array):
        return array.size <= _MAX_ELEMENTS and array.ndim <= 5 and max((0, *array.shape)) <= 2000

    def pick(self, accept=lambda array: True, exact=False):
        return super().pick(accept)

    def data(self, shape, dtype=np.float32):
        if np.dtype(dtype).kind == "f" and self.chance(0.5):
            return np.asarray(self.numbers.standard_normal(tuple(shape)), dtype)
        return super().data(shape, dtype)

    def shapes(self, sizes, dynamic):
        """A shape for each feed. They differ from `sizes` along the axes `dynamic`."""
        shapes = [list(sizes) for _ in self.feeds]
        for shape, feed in zip(shapes, self.feeds, strict=True):
            for axis in dynamic if feed.kind not in (Kind.QUARTERS, Kind.REAL) else ():
                if feed.kind == Kind.RESIZED or self.chance(0.3):
                    shape[axis] = self.choice((1, 1, 2, 5, 7))
            if feed.kind == Kind.EMPTY and dynamic:
                shape[self.choice(dynamic)] = 0
        return shapes

    def input(self, shapes, dtype=np.float32):
        """A new input with one shape for each feed, and values of that feed's kind."""
        pairs = zip(self.feeds, shapes, strict=True)
        return self.given([self._fill(feed.kind, shape, np.dtype(dtype)) for feed, shape in pairs])

    def given(self, arrays):
        """A new input with these values. Its dynamic axes mostly share their names with others'."""
        name = self.name()
        if len({array.ndim for array in arrays}) > 1:
            raise Reject
        declared = [
            sizes[0]
            if len(set(sizes)) == 1 and self.chance(0.93)
            else self.choice((None, *[f"axis{axis}_of_{self.seed}"] * 3))
            for axis, sizes in enumerate(zip(*(array.shape for array in arrays), strict=True))
        ]
        element = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, declared))
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        self.arrays[name] = list(arrays)
        return name

    def like(self, name, sizes=lambda shape: shape, dtype=None):
        """A new input of the shape `sizes(shape of name)` on each feed."""
        if len({each.ndim for each in self.arrays[name]}) > 1:
            raise Reject
        shapes = [sizes(each.shape) for each in self.arrays[name]]
        return self.input(shapes, dtype or self.array(name).dtype)

    def _fill(self, kind, shape, dtype):
        shape = tuple(shape)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < self.choice((0.2, 0.7, 0.7)))
        if dtype.kind == "i":
            array = super().data(shape, dtype)
            rare = [n for n in _INTEGERS if abs(n) < np.iinfo(dtype).max + 1]
            rare = rare if kind == Kind.EXTREME else ()
        elif kind == Kind.QUARTERS:
            return super().data(shape, dtype)
        else:
            array = np.asarray(self.numbers.standard_normal(shape) * 2, dtype)
            rare = _FLOATS.get(kind, ())
        # Few enough that some rows have none.
        for _ in range(self.choice((0, 1, 2, 2, 4, array.size // 4)) if rare and array.size else 0):
            array.flat[self.random.randrange(array.size)] = self.choice(rare)
        return array


def side_by_side(graphs):
    """One model and its feeds, from several of one opset. Each keeps to the feeds that it runs."""
    whole = onnx.ModelProto()
    whole.CopyFrom(graphs[0][0])
    for model, _ in graphs[1:]:
        whole.graph.MergeFrom(model.graph)
        whole.functions.extend(model.functions)
    count = max(len(feeds) for _, feeds in graphs)
    return whole, [
        {name: array for _, feeds in graphs for name, array in feeds[i % len(feeds)].items()}
        for i in range(count)
    ]
