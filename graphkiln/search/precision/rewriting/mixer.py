"""One session that can run any mix, so that trying a mix costs a run and not a build.

Each layer is there once for every scheme. Further inputs say which of them gets the rows of the
layer's input. The others get none, and so cost next to nothing:

    x -+- Slice(all or no rows) -- the layer as it is --+- Concat -> y
       +- Slice(all or no rows) -- by the first scheme -+
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.output_sizes import deciding_output_sizes
from graphkiln.analysis.shapes import Fact
from graphkiln.backend import lowering
from graphkiln.backend.artifact import OwnFolder
from graphkiln.backend.build import Setup
from graphkiln.backend.recipe import Recipe
from graphkiln.ir.load import Loaded
from graphkiln.ir.save import save
from graphkiln.ort.session import Feed, open_session
from graphkiln.rewrite import Builder, rule
from graphkiln.rewrite.manager import PassManager
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import UNOPTIMISED
from graphkiln.search.precision.mixer import (
    FULL,
    SIZES_AT_STAKE,
    TIMED_RUNS,
    Layer,
    Mix,
    NoGainError,
    Times,
    Way,
)
from graphkiln.search.precision.rewriting.layers import Calibration, Scheme, calibrate, find_layers
from graphkiln.search.precision.rewriting.precisions import LAYER, Precision
from graphkiln.search.timing import Timer

_ALL_ROWS, _NO_ROWS = np.array([2**62]), np.array([0])


def _as_it_is(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    return g.like(node, x, *node.inputs[1:])


class RewritingMixer:
    """See `Mixer`. It calibrates on `feeds`, if the precision needs that."""

    def __init__(
        self,
        setup: Setup,
        portable: Path,
        full: Recipe,
        precision: Precision,
        feeds: Sequence[Feed],
    ) -> None:
        self._full, self._precision, self._target = full, precision, setup.target
        self._folder = OwnFolder(setup.work)
        work, largest = self._folder.path, setup.target.largest_weight

        def load() -> Loaded:
            return lowering.open_graph(portable, work, Trace(full.disabled_rules))

        loaded = load()
        if not (layers := find_layers(loaded.model)):
            raise NoGainError(
                "its main graph has no Conv, Gemm or MatMul with 256 float32 weights or more that "
                "are constant, and not an input's default"
            )
        deciding = deciding_output_sizes(loaded.model)
        if not (layers := [layer for layer in layers if deciding.isdisjoint(layer.outputs)]):
            raise NoGainError(SIZES_AT_STAKE)
        self._known = Calibration({}, {}, largest)
        if precision.calibrates:
            self._known = calibrate(loaded, layers, feeds, work, largest)
        self._switches: dict[Way, str] = {}
        self._way_of_node: dict[str, Way] = {}
        layers = [layer for layer in layers if layer not in self._known.unknown]
        self._wire(loaded := load(), {x: precision.schemes[x.kind] for x in layers}, self._known)
        self._spec = Recipe(full.threads).spec(setup.target, "mixes.onnx", UNOPTIMISED)
        save(loaded.model, work / self._spec.model, external=True)
        self._session = open_session(work, replace(self._spec, threads=None))

    def _wire(
        self, loaded: Loaded, schemes: Mapping[Layer, Mapping[str, Scheme]], known: Calibration
    ) -> None:
        layers = {output: layer for layer in schemes for output in layer.outputs}
        inputs: dict[Way, ir.Value] = {}
        ways: dict[ir.Node, Way] = {}

        def switch(way: Way, g: Builder) -> ir.Value:
            if way not in inputs:
                name = self._switches[way] = g.editor.names.fresh("switch")
                inputs[way] = ir.val(name, ir.DataType.INT64, [1])
                loaded.model.graph.inputs.append(inputs[way])
                g.editor.facts.assume({inputs[way]: Fact(ir.DataType.INT64, (1,))})
            return inputs[way]

        @rule(LAYER)
        def every_way(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
            layer = layers.get(node.outputs[0].name or "")
            if layer is None:
                return None
            results = []
            for name, scheme in {FULL: _as_it_is, **schemes[layer]}.items():
                rows = g.Slice(x, _NO_ROWS, switch((layer, name), g), _NO_ROWS)
                before = len(g.made)
                results.append(scheme(node, rows, known, g))
                ways.update(dict.fromkeys(g.made[before:], (layer, name)))
            joined = g.Concat(*results, axis=0)
            del layers[node.outputs[0].name or ""]
            return joined

        PassManager(loaded, Trace()).run_pass("every scheme", [every_way])
        lowering.import_extensions(loaded.model)
        # A layer that a scheme has declined, even in part, gets no time and so is never chosen.
        declined = set(layers.values())
        # Names are read only now, since a new node takes over that of the layer that it replaces.
        self._way_of_node = {n.name or "": way for n, way in ways.items() if way[0] not in declined}

    def _feed(self, mix: Mix, feed: Feed) -> Feed:
        return feed | {
            switch: _ALL_ROWS if mix.get(layer, FULL) == name else _NO_ROWS
            for (layer, name), switch in self._switches.items()
        }

    def run(self, mix: Mix, feed: Feed) -> list[object]:
        """See `Mixer`."""
        return self._session.run(None, self._feed(mix, feed))

    def times(self, feed: Feed, timer: Timer) -> Times:
        """See `Mixer`."""
        names = list(dict.fromkeys(name for _, name in self._switches))
        mixes = [{layer: name for layer, each in self._switches if each == name} for name in names]
        runs = timer.profile(
            self._folder.path,
            self._spec,
            [self._feed(mix, feed) for mix in mixes] * TIMED_RUNS,
            lambda k: None if k.has_bodies else self._way_of_node.get(k.node, k.node),
        )
        timer.check_load()
        times = defaultdict(list)
        for index, run in enumerate(runs):
            for way, seconds in run.items():
                if isinstance(way, tuple) and way[1] == names[index % len(names)]:
                    times[way].append(seconds)
        whole = min((sum(run.values()) for run in runs[:: len(names) or 1]), default=0)
        return Times({way: min(each) for way, each in times.items()}, whole)

    def recipe(self, mix: Mix) -> Recipe:
        """See `Mixer`."""
        return self._precision.applied(self._full, mix, self._known, self._target)
