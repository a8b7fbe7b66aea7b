"""Cut a model that is miscompiled down to the few nodes and the one feed that show it."""

import onnx
from onnx import helper

from graphkiln.ort.session import OrtError, open_plain
from tests.conformance.fuzz.checking import check, runnable
from tests.conformance.random_steps import names_read

_MAX_COMPILES = 30


def shrink(model, feeds, options, fault):
    """A smaller model, its feeds and its fault, which is in the same subject."""
    shrinker = _Shrinker(model, feeds, options, fault)
    outputs = list(model.graph.output)
    if not any(shrinker.attempt([each]) for each in outputs if each.name == fault.output):
        while len(outputs) > 1 and (
            shrinker.attempt(outputs[: len(outputs) // 2])
            or shrinker.attempt(outputs[len(outputs) // 2 :])
        ):
            outputs = list(shrinker.model.graph.output)
    while any(shrinker.attempt(m.graph.output, whole=m) for m in _inlined(shrinker.model)):
        pass
    feeds = shrinker.feeds
    arrays = _observe(shrinker.model, feeds)

    def declared(name):
        sizes = zip(*(each.shape for each in arrays[name]), strict=True)
        shape = [each[0] if len(set(each)) == 1 else None for each in sizes]
        element = helper.np_dtype_to_tensor_dtype(arrays[name][0].dtype)
        return helper.make_tensor_value_info(name, element, shape)

    # The first value that is wrong, by bisection; then the last ones that can be inputs.
    names, low = list(arrays), 0
    high = len(names) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if shrinker.attempt([declared(names[middle])]) else (middle + 1, high)
        )
    for name in reversed(names):
        graph = shrinker.model.graph
        if name in _names_read_by(graph) and name not in {each.name for each in graph.output}:
            shrinker.attempt(graph.output, (declared(name), arrays[name]))
    fault = shrinker.fault
    return shrinker.model, [shrinker.feeds[fault.feed or 0]], fault


def _inlined(model):
    """Each model in which one of the branches of an If stands in its place."""
    for index, node in enumerate(model.graph.node):
        for branch in (each.g for each in node.attribute if node.op_type == "If"):
            pairs = zip(branch.output, node.output, strict=True)
            copies = [helper.make_node("Identity", [inner.name], [name]) for inner, name in pairs]
            result = onnx.ModelProto()
            result.CopyFrom(model)
            del result.graph.node[index:]
            result.graph.node.extend([*branch.node, *copies, *model.graph.node[index + 1 :]])
            yield result


def _names_read_by(graph):
    return {name for node in graph.node for name in names_read([node])}


def _observe(model, feeds):
    """The arrays of each tensor that depends on an input, and that has one rank on all feeds."""
    exposed, varying = onnx.ModelProto(), {each.name for each in model.graph.input}
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    for node in model.graph.node:
        if varying.intersection(names_read([node])):
            varying.update(node.output)
            exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    if not exposed.graph.output:
        return {}
    session = open_plain(exposed.SerializeToString(), threads=1)
    runs = zip(*(session.run_directly(None, feed) for feed in feeds), strict=True)
    return {
        value.name: arrays
        for value, arrays in zip(exposed.graph.output, runs, strict=True)
        if not isinstance(arrays[0], list) and len({each.ndim for each in arrays}) == 1
    }


def _only(model, feed):
    return {each.name: feed[each.name] for each in model.graph.input if each.name in feed}


def pruned(model, outputs, new_inputs=()):
    """What `outputs` need of `model`, given `new_inputs` as well as its own."""
    needed, given, nodes = {v.name for v in outputs}, {v.name for v in new_inputs}, []
    for node in reversed(model.graph.node):
        if (needed - given).intersection(node.output):
            nodes.insert(0, node)
            needed.update(names_read([node]))
    inputs = [each for each in (*model.graph.input, *new_inputs) if each.name in needed]
    constants = [each for each in model.graph.initializer if each.name in needed]
    graph = helper.make_graph(nodes, model.graph.name, inputs, list(outputs), constants)
    functions = []
    for function in reversed(model.functions):  # Each comes after those that it calls.
        if any(function.name.encode() in each.SerializeToString() for each in (graph, *functions)):
            functions.insert(0, function)
    return helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=functions
    )


class _Shrinker:
    def __init__(self, model, feeds, options, fault):
        self.model, self.feeds, self.options, self.fault = model, feeds, options, fault
        self.compiles = 0

    def attempt(self, outputs, *cuts, whole=None):
        """Keep the smaller model if it is still wrong. A cut is a new input and its arrays."""
        made = {name for node in self.model.graph.node for name in node.output}
        if self.compiles == _MAX_COMPILES or any(value.name not in made for value, _ in cuts):
            return False
        self.compiles += 1
        model = pruned(whole or self.model, outputs, [value for value, _ in cuts])
        feeds = [
            _only(model, feed | {value.name: arrays[index] for value, arrays in cuts})
            for index, feed in enumerate(self.feeds)
        ]
        try:
            kept = runnable(model, feeds)
        except OrtError:
            return False
        if not kept or (whole is None and len(kept) < len(feeds)):
            return False
        feeds = kept
        for fault in check(model, feeds, self.options).faults:
            if fault.subject == self.fault.subject:
                self.model, self.feeds, self.fault = model, feeds, fault
                return True
        return False
