"""Give a model its kernels, and keep account of the nodes that get none."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from graphkiln.analysis.exactness import Exactness
from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native import bodies, support, weights
from graphkiln.backend.native.builder import DeclinedError
from graphkiln.backend.native.constants import Constants
from graphkiln.backend.native.convolutions import Schedule
from graphkiln.backend.native.editor import Editor
from graphkiln.backend.native.plans import Form, Plan
from graphkiln.backend.native.printer import Source
from graphkiln.backend.native.reduced.formats import Formats
from graphkiln.backend.native.selection import select
from graphkiln.backend.native.summary import Summary
from graphkiln.ir.names import Names
from graphkiln.ir.native import DOMAIN
from graphkiln.ir.tensors import Scratch

# Each kernel adds to the compile's time, and a loop gains the least in return.
MAX_LOOP_KERNELS = 256
_BETWEEN_LAYOUTS = "it stands between a kernel and a node that has its channels elsewhere"


@dataclass
class Kernels:
    """Those of one library, which may serve several graphs."""

    sources: dict[str, Source] = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)
    schedule: Schedule = field(default_factory=Schedule)
    formats: Formats | None = None
    _loops: set[str] = field(default_factory=set)
    """The disabled ones count too, so that leaving one out does not let another in."""

    def substitute(
        self, facts: Facts, scratch: Scratch, disabled: Collection[str] = (), *, lifts: bool = False
    ) -> None:
        """Change the main graph that `facts` are about, and the bodies of its branches and loops.

        `lifts` is as in `support.obstacles`.
        """
        root = facts.root
        facts.infer_graph(root)
        exactness, names = Exactness(facts.model, facts), Names(root)
        if self.formats is not None:
            self.formats.survey(facts.model)
        weights.find_tables(root)
        constants = Constants(names, scratch)
        graphs, closed = bodies.open_to_kernels(root, facts)
        for node, reason in closed.items():
            self.summary.add_other(node, reason)
        # An obstacle may lie in another graph, where a kernel would hide it.
        obstacles = [support.obstacles(graph, facts, exactness, lifts=lifts) for graph in graphs]
        for graph, reasons in zip(graphs, obstacles, strict=True):
            plans = select(graph, facts, exactness, reasons, self.schedule)
            unplanned = (node for node in graph if node not in reasons)
            reasons.update(dict.fromkeys(unplanned, "it has too many operands to fuse"))
            editor = Editor(graph, facts, names, constants, plans, self.formats)
            self._write(plans, editor, reasons, disabled)
            for node in graph:
                if node.domain != DOMAIN:
                    self.summary.add_other(node, reasons.get(node, _BETWEEN_LAYOUTS))
        bodies.share_constants(root)

    def _write(
        self,
        plans: list[Plan],
        editor: Editor,
        reasons: dict[ir.Node, str],
        disabled: Collection[str],
    ) -> None:
        for plan in plans:
            try:
                source, tensors = editor.write(plan)
                if plan.form == Form.NEST and source.name not in self._loops:
                    if len(self._loops) == MAX_LOOP_KERNELS:
                        raise DeclinedError(f"the model has over {MAX_LOOP_KERNELS} distinct loops")
                    self._loops.add(source.name)
                if source.name in disabled:
                    raise DeclinedError("graphkiln's kernel for it gave wrong results")
            except DeclinedError as reason:
                reasons.update(dict.fromkeys(plan.nodes, str(reason)))
                continue
            self.sources[source.name] = source
            self.summary.add_kernel(source.name, plan.nodes, tensors.outputs[0].name or "")
            editor.replace(plan, source.name, tensors)
        editor.finish()
