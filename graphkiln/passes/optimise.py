"""From a model file to the portable graph: the device-independent half of the pipeline."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from graphkiln import passes
from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.annotate import Annotator
from graphkiln.errors import Code, GraphkilnError, suggest
from graphkiln.ir import composites, inline
from graphkiln.ir.load import Loaded, load
from graphkiln.ir.validate import callers_first
from graphkiln.options import Options
from graphkiln.ort import kernels
from graphkiln.rewrite import Editor, prepare
from graphkiln.rewrite.driver import Driver
from graphkiln.rewrite.trace import Trace
from graphkiln.tools.overview import sole_input


def check_rule_names(names: Sequence[str], known: Sequence[str]) -> None:
    """Raise `invalid_options` for a name that is no rule's."""
    for name in names:
        if name not in known:
            hint = suggest(name, known, "`graphkiln rules` lists them")
            raise GraphkilnError(Code.INVALID_OPTIONS, f"skip: there is no rule {name!r}; {hint}")


def with_inputs_named(options: Options, path: Path) -> Options:
    """An empty name in the options' shapes stands for the model's only input."""
    changes = {}
    for option in ("input_shapes", "test_shapes"):
        if "" in (shapes := getattr(options, option)):
            name = sole_input(path, option)
            changes[option] = {given or name: sizes for given, sizes in shapes.items()}
    return options.model_copy(update=changes)


def open_model(path: Path, work: Path, options: Options) -> Loaded:
    """Load a model, with the opset and the interface that `options` ask for."""
    loaded = load(path, work)
    kernels.check_readable(loaded.model, path.name)
    loaded = prepare.upgrade(loaded, options.opset)
    prepare.pin_inputs(loaded.model, options.input_shapes)
    prepare.check_shapes(loaded.model.graph, options.test_shapes, "test_shapes")
    prepare.expose(loaded.model, options.keep)
    return loaded


class Optimiser:
    """Runs the passes over one model, in place."""

    def __init__(self, loaded: Loaded, trace: Trace, *, lowering: bool = False) -> None:
        self._model = loaded.model
        self._scratch = loaded.scratch
        self._trace = trace
        self._main = Editor(Facts.of_model(self._model), self._scratch, trace, lowering=lowering)

    def run_pass(self, name: str, rules: passes.Rules) -> None:
        """Apply a pass's rules to the main graph and to every function."""
        self._trace.pass_name = name
        for editor in self._editors():
            # Without the standard operators there is no way to spell a constant or a copy.
            if "" in editor.root.opset_imports:
                Driver(editor, rules).run()
        for call in self._main.facts.calls:  # What is known of a call comes from its new body.
            self._main.facts.disturb(call)

    def finish(self, *, fix_outputs: bool) -> None:
        """Drop functions that are never called, and declare the shapes that are known."""
        inline.drop_unused_functions(self._model)
        facts = self._main.facts
        facts.infer_graph(facts.root)
        annotator = Annotator(facts)
        for node in facts.root:
            if facts.opset.signature(node) is not None or node.domain == composites.DOMAIN:
                for value in node.outputs:
                    if value.name and not value.is_graph_output():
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
            yield Editor(callers[-1], self._scratch, self._trace)
