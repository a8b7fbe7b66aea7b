"""Remove what no output depends on. Inputs stay: they are the model's interface."""

from graphkiln.ir import walk
from graphkiln.rewrite import Editor, exact_sweep


@exact_sweep
def remove_dead_code(editor: Editor) -> None:
    """Remove nodes and constants that nothing reads."""
    for node in reversed(list(walk.nodes(editor.root))):
        if node.graph is not None and editor.is_dead(node) and editor.may_fire(node.outputs[0]):
            editor.remove(node)
    for graph in walk.graphs(editor.root):
        for value in list(graph.initializers.values()):
            if (
                not value.is_graph_input()
                and not editor.is_needed(value)
                and editor.may_fire(value)
            ):
                editor.release([value])
