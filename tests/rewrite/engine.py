"""Run chosen rules over a text graph, without the rest of the pipeline."""

from graphkiln.analysis.shapes import Facts
from graphkiln.ir.load import load
from graphkiln.ir.save import to_proto
from graphkiln.rewrite import Editor
from graphkiln.rewrite.driver import Driver
from graphkiln.rewrite.trace import Trace
from tests.graphs import write


def open_editor(folder, text, trace=None, **settings):
    loaded = load(write(folder / "model.onnx", text, **settings), folder)
    facts = Facts.of_model(loaded.model)
    facts.infer_graph(loaded.model.graph)
    return Editor(facts, loaded.scratch, trace or Trace())


def rewrite(folder, text, rules, trace=None, **settings):
    editor = open_editor(folder, text, trace, **settings)
    Driver(editor, rules).run()
    return to_proto(editor.model)
