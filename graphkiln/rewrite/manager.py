"""The pass manager: run lists of rules over a model's main graph and its functions."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphkiln.analysis.bounds import Bounds
from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.annotate import Annotator
from graphkiln.errors import one_line
from graphkiln.ir import composites, inline, walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.validate import callers_first
from graphkiln.rewrite import Editor, Rule, Sweep, prepare
from graphkiln.rewrite.driver import Driver
from graphkiln.rewrite.gate import Gate
from graphkiln.rewrite.trace import Trace


class RuleCrash(Exception):
    """A rule of ours raised an error, and may have left the graph half edited."""

    def __init__(self, rule: str, error: Exception) -> None:
        super().__init__(f"it raised {type(error).__name__}: {one_line(error)}")
        self.rule = rule


class PassManager:
    """Runs the passes over one model, in place."""

    def __init__(self, loaded: Loaded, trace: Trace, *, lowering: bool = False) -> None:
        self._model = loaded.model
        self._scratch = loaded.scratch
        self._trace = trace
        facts = Facts.of_model(self._model)
        self.gate = Gate(facts)
        self._main = Editor(facts, self._scratch, trace, self.gate, lowering=lowering)

    @property
    def facts(self) -> Facts:
        """What is known about the main graph, also about the nodes that rules have made."""
        return self._main.facts

    @property
    def bounds(self) -> Bounds:
        """What is proven of the sizes of the main graph's values."""
        return self._main.bounds

    def run_pass(self, name: str, rules: Sequence[Rule | Sweep]) -> None:
        """Apply a pass's rules to the main graph and to every function."""
        self._trace.pass_name = name
        try:
            for editor in self._editors():
                # Without the standard operators there is no way to spell a constant or a copy.
                if "" in editor.root.opset_imports:
                    Driver(editor, rules).run()
        except (OSError, MemoryError):
            raise
        except Exception as error:  # One faulty rule need not cost the user the rest.
            if not self._trace.rule:
                raise
            raise RuleCrash(self._trace.rule, error) from error
        for call in self._main.facts.calls:  # What is known of a call comes from its new body.
            self._main.facts.disturb(call)

    def finish(self, *, fix_outputs: bool) -> None:
        """Drop functions that are never called, and declare the shapes that are known."""
        inline.drop_unused_functions(self._model)
        facts = self._main.facts
        facts.infer_graph(facts.root)
        annotator = Annotator(facts)
        # In a body, ONNX Runtime's own inference does, until it meets an operator of ours.
        bodies = (g for g in walk.graphs(facts.root) if any(n in facts.promised for n in g))
        for graph in dict.fromkeys((facts.root, *bodies)):
            for node in graph:
                # ONNX Runtime shares buffers by the names of sizes, so one annotator gives all.
                is_ours = node.domain == composites.DOMAIN or node in facts.promised
                if is_ours or facts.opset.signature(node) is not None:
                    for value in node.outputs:
                        if value.name and not _keeps_declaration(value, facts):
                            annotator.declare(value)
        if fix_outputs:
            prepare.declare_fixed_outputs(facts)

    def _editors(self) -> Iterator[Editor]:
        """Callers come first, so that a body is rewritten knowing what all its calls pass."""
        yield self._main
        callers = [self._main.facts]
        for function in callers_first(self._model):
            if inline.is_ours(function):  # Composites and groups stay as they are.
                continue
            callers[-1].infer_graph(callers[-1].root)
            callers.append(Facts.of_function(function, callers))
            yield Editor(callers[-1], self._scratch, self._trace, self.gate)


def _keeps_declaration(value: ir.Value, facts: Facts) -> bool:
    """The model's outputs do. A Loop that runs no iteration goes by those of its body."""
    if not value.is_graph_output() or value.graph is None:
        return False
    is_kernel_of_branch = not value.graph.inputs and value.producer() in facts.promised
    return value.graph is facts.root or not (value.shape is None or is_kernel_of_branch)
