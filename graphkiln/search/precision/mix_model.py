"""One session that can run any mix, so that trying a mix costs a run and not a build.

Each layer is there once for every scheme. Further inputs say which of them gets the rows of the
layer's input. The others get none, and so cost next to nothing:

    x -+- Slice(all or no rows) -- the layer as it is --+- Concat -> y
       +- Slice(all or no rows) -- by the first scheme -+
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Fact
from graphkiln.backend import lowering
from graphkiln.ir.load import Loaded
from graphkiln.ir.save import save
from graphkiln.ort.session import Feed, Session, open_session
from graphkiln.rewrite import Builder, rule
from graphkiln.rewrite.manager import PassManager
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.search.precision.layers import Calibration, Layer, Scheme
from graphkiln.search.precision.precisions import LAYER, Mix
from graphkiln.search.timing import Timer

FULL = "full precision"
_ALL_ROWS, _NO_ROWS = np.array([2**62]), np.array([0])
_TIMED_RUNS = 3

Way = tuple[Layer, str]


def _as_it_is(node: ir.Node, x: ir.Value, known: Calibration, g: Builder) -> ir.Value:
    return g.like(node, x, *node.inputs[1:])


class MixModel:
    """Writes the model into `work`, using `loaded` up."""

    def __init__(
        self,
        loaded: Loaded,
        schemes: Mapping[Layer, Mapping[str, Scheme]],
        known: Calibration,
        work: Path,
        spec: SessionSpec,
    ) -> None:
        self._work, self._spec = work, spec
        self._switches: dict[Way, str] = {}
        self._way_of_node: dict[str, Way] = {}
        self._session: Session | None = None
        self._wire(loaded, schemes, known)
        save(loaded.model, work / spec.model, external=True)

    def _wire(
        self, loaded: Loaded, schemes: Mapping[Layer, Mapping[str, Scheme]], known: Calibration
    ) -> None:
        layers = {output: layer for layer in schemes for output in layer.outputs}
        inputs: dict[Way, ir.Value] = {}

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
                self._way_of_node |= {each.name or "": (layer, name) for each in g.made[before:]}
            joined = g.Concat(*results, axis=0)
            del layers[node.outputs[0].name or ""]
            return joined

        PassManager(loaded, Trace()).run_pass("every scheme", [every_way])
        lowering.import_extensions(loaded.model)
        # A layer that a scheme has declined, even in part, gets no time and so is never chosen.
        declined = set(layers.values())
        self._way_of_node = {
            n: way for n, way in self._way_of_node.items() if way[0] not in declined
        }

    def _feed(self, mix: Mix, feed: Feed) -> Feed:
        return feed | {
            switch: _ALL_ROWS if mix.get(layer, FULL) == name else _NO_ROWS
            for (layer, name), switch in self._switches.items()
        }

    def run(self, mix: Mix, feed: Feed) -> list[object]:
        """The model's outputs. This uses every core."""
        if self._session is None:
            self._session = open_session(self._work, replace(self._spec, threads=None))
        return self._session.run(None, self._feed(mix, feed))

    def seconds(self, feed: Feed, timer: Timer) -> dict[Way, float]:
        """How long each layer takes in each way, on the session's number of threads."""
        names = list(dict.fromkeys(name for _, name in self._switches))
        mixes = [{layer: name for layer, each in self._switches if each == name} for name in names]
        feeds = [self._feed(mix, feed) for mix in mixes] * _TIMED_RUNS
        times = defaultdict(list)
        runs = timer.profile(self._work, self._spec, feeds, lambda k: self._way_of_node.get(k.node))
        for index, run in enumerate(runs):
            for way, seconds in run.items():
                if way[1] == names[index % len(names)]:
                    times[way].append(seconds)
        return {way: min(each) for way, each in times.items()}
