"""Grow a random model step by step. Each step is run, and taken back if ONNX Runtime refuses it."""

import copy
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkiln.ort import kernels
from graphkiln.ort.session import OrtError, open_plain

OPSETS = (7, 9, 10, 11, 12, 13, 13, 14, 15, 17, 18, 18, 19, 20, 21, 23, 24)
_LIMIT = 200
_MAX_ELEMENTS = 2000


class Reject(Exception):
    """The step does not fit the values that there are."""


class Growing:
    """A graph under construction, with the arrays that its values have on each feed.

    Data and constants are small multiples of a quarter, so that most arithmetic is exact and a
    difference between two runs is a fault and not rounding.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.choice((*OPSETS, kernels.newest_opset()))
        self.has_specials = self.chance(0.2)
        self.nodes, self.initializers, self.functions, self.inputs = [], [], [], []
        self.feeds = [{} for _ in range(4)]
        self.arrays = {}
        self.count = 0
        self.depth = 0
        self.has_open_ranks = False
        self.start()

    def start(self):
        for _ in range(self.choice((1, 2, 2))):
            self._add_input()

    def choice(self, options):
        options = list(options)
        if not options:
            raise Reject
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def data(self, shape, dtype=np.float32):
        whole = self.numbers.integers(-8, 9, tuple(shape))
        return np.asarray(whole / 4 if np.dtype(dtype).kind == "f" else whole).astype(dtype)

    def _add_input(self):
        name = self.name()
        dtype = self.choice((np.float32,) * 8 + (np.int64, np.int32, np.float64))
        sizes = [self.choice((1, 1, 2, 2, 3, 4)) for _ in range(self.choice((1, 2, 2, 3, 3, 4, 4)))]
        if self.feeds[0] and self.chance(0.5):
            sizes = list(next(iter(self.feeds[0].values())).shape)
        declared = [self.choice((size, size, None, f"{name}_{i}")) for i, size in enumerate(sizes)]
        if self.chance(0.03):
            declared[-1] = sizes[-1] = 0
        dynamic = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        for index, feed in enumerate(self.feeds):
            shape = list(sizes)
            for axis in dynamic if index else ():
                shape[axis] = self.choice((1, sizes[axis], sizes[axis], 5))
            if index == 3 and dynamic and not self.inputs:
                shape[self.choice(dynamic)] = 0
            feed[name] = self.data(shape, dtype)
            if self.has_specials and index == 2 and dtype == np.float32 and feed[name].size:
                for special in (np.nan, np.inf, -np.inf):
                    feed[name].flat[self.random.randrange(feed[name].size)] = special
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, declared))
        self.arrays[name] = [feed[name] for feed in self.feeds]

    def array(self, name):
        """What `name` is on the first feed."""
        return self.arrays[name][0]

    def pick(self, accept=lambda array: True, exact=False):
        """A tensor for which `accept` holds, most often a recent one."""
        names = [
            name
            for name, arrays in self.arrays.items()
            if accept(arrays[0]) and not (exact and any(map(_is_inexact, arrays)))
        ]
        name = self.choice(names[-1:] if self.chance(0.55) else names)
        return name, self.array(name)

    def constant(self, array):
        """Store `array` as an initializer, a Constant node or, now and then, an input's default."""
        name, array = self.name(), np.asarray(array)
        tensor = numpy_helper.from_array(array, name)
        if self.opset >= 9 and self.chance(0.3):
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
            return name
        self.initializers.append(tensor)
        if self.chance(0.03):
            self.inputs.append(helper.make_tensor_value_info(name, tensor.data_type, array.shape))
            if len(self.feeds) > 1:
                self.feeds[-1][name] = np.asarray(array + 1) if array.dtype.kind == "f" else array
        return name

    def add(self, op_type, *operands, outputs=None, **settings):
        """Add a node. Each setting becomes an attribute or a constant input, as the opset wants."""
        if not onnx.defs.has(op_type, self.opset):
            raise Reject
        schema = onnx.defs.get_schema(op_type, self.opset)
        formals = [formal.name for formal in schema.inputs]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        attributes = {}
        for key, value in settings.items():
            if value is None:
                continue
            if key in formals:
                index = formals.index(key)
                inputs += [""] * (index + 1 - len(inputs))
                is_ready = isinstance(value, np.ndarray | np.generic)
                inputs[index] = self.constant(value if is_ready else np.array(value, np.int64))
            elif key in schema.attributes and not (isinstance(value, list) and not value):
                attributes[key] = value.item() if isinstance(value, np.generic) else value
            else:
                raise Reject
        names = [self.name() for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names if outputs else names[0]

    def attempt(self, step):
        """Take a step, which returns the tensors that later ones may read; or change nothing."""
        lists = self.nodes, self.initializers, self.functions, self.inputs
        feeds = [copy.copy(feed) for feed in self.feeds]
        before = [list(each) for each in lists], dict(self.arrays), feeds
        try:
            made = step(self)
            self._observe([made] if isinstance(made, str) else made)
        except Reject:
            for current, old in zip(lists, before[0], strict=True):
                current[:] = old
            self.arrays, self.feeds = before[1:]
            return False
        return True

    def _observe(self, names):
        model = self.model([onnx.ValueInfoProto(name=name) for name in names])
        try:
            session = open_plain(model.SerializeToString(), threads=1)
        except OrtError:
            raise Reject from None
        results = [_run(session, feed) for feed in self.feeds]
        kept = [i for i, each in enumerate(results) if each and all(map(self.admits, each))]
        if kept[:1] != [0] or (len(kept) < len(results) and self.chance(0.7)):
            raise Reject
        self.feeds = [self.feeds[index] for index in kept]
        self.arrays = {name: [each[i] for i in kept] for name, each in self.arrays.items()}
        for position, name in enumerate(names):
            self.arrays[name] = [results[index][position] for index in kept]

    def admits(self, array):
        """Whether it is small, and so are its numbers, so that their rounding is not in doubt."""
        if array.size > _MAX_ELEMENTS or array.ndim > 5 or max(array.shape, default=0) > _LIMIT:
            return False
        return array.dtype.kind != "f" or not (np.abs(array[np.isfinite(array)]) > _LIMIT).any()

    def imports(self):
        return [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]

    def model(self, outputs):
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.initializers)
        return helper.make_model(
            graph, ir_version=10, opset_imports=self.imports(), functions=self.functions
        )

    def typed(self, name, like=None):
        """Declare the element type of `name`, which is that of `like` if given."""
        element = helper.np_dtype_to_tensor_dtype(self.array(like or name).dtype)
        return helper.make_tensor_value_info(name, element, None)

    def finish(self):
        """The model, with its last value and some others as outputs, and the feeds that it runs."""
        read = {name for node in self.nodes for name in node.input}
        names = [n for n in self.arrays if self.chance(0.1 if n in read else 0.8)]
        names += [*self.arrays][-1:] * (not names or names[-1] != [*self.arrays][-1])
        outputs = []
        for name in names:
            if self.has_open_ranks or len({array.ndim for array in self.arrays[name]}) > 1:
                sizes = self.add("Shape", name)
                outputs.append(helper.make_tensor_value_info(sizes, onnx.TensorProto.INT64, [None]))
                flat = self.add("Reshape", name, shape=[-1])
                self.arrays[flat] = [array.reshape(-1) for array in self.arrays[name]]
                name = flat
            element = self.typed(name).type.tensor_type.elem_type
            new = helper.make_tensor_value_info(name, element, [None] * self.array(name).ndim)
            outputs.append(next((each for each in self.inputs if each.name == name), new))
        model = self.model(outputs)
        try:
            session = open_plain(model.SerializeToString(), threads=1)
        except OrtError:
            return model, []
        return model, [feed for feed in self.feeds if _run(session, feed) is not None]


def _run(session, feed):
    try:
        return session.run_directly(None, feed)
    except OrtError:
        return None


def _is_inexact(array):
    return array.dtype.kind == "f" and not np.array_equal(array * 64, np.round(array * 64))
