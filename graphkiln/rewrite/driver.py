"""Apply rules from a worklist, and sweeps between its rounds, until nothing fires."""

import time
from collections import deque
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes.site import DECLINED
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import walk
from graphkiln.rewrite.builder import Builder
from graphkiln.rewrite.editor import Editor
from graphkiln.rewrite.matcher import Bindings, Matcher
from graphkiln.rewrite.pattern import Op, root_types
from graphkiln.rewrite.rule import Replacement, Rule, Sweep

# Every rule makes the graph simpler, so only rules that undo each other can fire this often.
_MAX_FIRINGS_PER_EDGE = 25


class Driver:
    """Runs one list of rules over one editor's graph."""

    def __init__(self, editor: Editor, rules: Iterable[Rule | Sweep]) -> None:
        enabled = [each for each in rules if each.name not in editor.trace.skip]
        self._editor = editor
        self._trace = editor.trace
        self._matcher = Matcher(editor.facts)
        self._sweeps = [each for each in enabled if isinstance(each, Sweep)]
        self._rules = [(r, root_types(r.pattern)) for r in enabled if isinstance(r, Rule)]
        self._by_root: dict[str, list[Rule]] = {}
        size = sum(len(node.inputs) + len(node.outputs) for node in walk.nodes(editor.root))
        self._firings_left = _MAX_FIRINGS_PER_EDGE * (size + 400)

    def run(self) -> None:
        """Rewrite to a fixed point."""
        editor, firings = self._editor, self._trace.firings
        self._run_sweeps()
        while not self._trace.is_spent:
            editor.forget_analyses()
            count = len(firings)
            self._run_worklist()
            if len(firings) == count:
                break
            self._run_sweeps()

    def _run_sweeps(self) -> None:
        editor = self._editor
        for sweep in self._sweeps:
            started = time.perf_counter()
            self._trace.rule, editor.changes = sweep.name, sweep.changes
            sweep.function(editor)
            self._trace.seconds[self._trace.pass_name, sweep.name] += time.perf_counter() - started
        editor.touched.clear()

    def _run_worklist(self) -> None:
        """Visit every node in order, new nodes at once, and disturbed ones again at the end."""
        editor = self._editor
        queue = deque(walk.nodes(editor.root))
        queued = set(queue)
        while queue and not self._trace.is_spent:
            node = queue.popleft()
            queued.discard(node)
            if node.graph is None or not node.outputs:
                continue
            editor.facts.infer(node)
            new = self._rewrite(node)
            if new is None:
                continue
            queue.extendleft(reversed([each for each in new if each not in queued]))
            queued.update(new)
            for each in editor.touched:
                if each not in queued:
                    queue.append(each)
                    queued.add(each)
            editor.touched.clear()

    def _rewrite(self, node: ir.Node) -> list[ir.Node] | None:
        """Fire the first rule that applies at `node`, and return the nodes that it made."""
        rules = self._by_root.get(node.op_type)
        if rules is None:
            rules = [rule for rule, roots in self._rules if roots is None or node.op_type in roots]
            self._by_root[node.op_type] = rules
        seconds, pass_name = self._trace.seconds, self._trace.pass_name
        started = time.perf_counter()
        for rule in rules:
            new = None
            for bound in self._matcher.matches(rule.pattern, node):
                if (new := self._apply(rule, node, bound)) is not None:
                    break
            now = time.perf_counter()
            seconds[pass_name, rule.name] += now - started
            started = now
            if new is not None:
                return new
        return None

    def _apply(self, rule: Rule, root: ir.Node, bound: Bindings) -> list[ir.Node] | None:
        editor = self._editor
        matched = [node for key, node in bound.items() if isinstance(key, Op)]
        if not rule.shared and not _is_self_contained(matched, root):
            return None
        editor.changes = rule.changes
        builder = Builder(editor, root, matched)
        given = {**bound, "g": builder, "node": root}
        self._trace.rule = rule.name
        try:
            result = rule.function(*[given.get(name) for name in rule.parameters])
        except DECLINED:
            result = None
        replacements = self._checked(root, result)
        editor.changes = builder.changes
        others = (editor.gate.hides(builder.changes, value) for value in root.outputs[1:])
        if replacements is None or not all(others) or not editor.may_fire(root.outputs[0]):
            builder.discard()
            return None
        self._firings_left -= 1
        if self._firings_left < 0:
            raise GraphkilnError(Code.INTERNAL, f"rule {rule.name} never settles; skip it")
        return builder.commit(replacements)

    def _checked(self, root: ir.Node, result: Replacement) -> Sequence[ir.Value | None] | None:
        """One replacement for each output, if `result` covers those that are read and helps."""
        if result is None:
            return None
        replacements = [result] if isinstance(result, ir.Value) else list(result)
        replacements += [None] * (len(root.outputs) - len(replacements))
        for old, new in zip(root.outputs, replacements, strict=True):
            if new is None:
                if walk.is_read(old):
                    return None
            elif (
                root.op_type == "Identity"
                and old.is_graph_output()
                and not self._editor.can_take_name(old, new)
            ):
                return None  # The node that gives an output its name would only be put back.
        return replacements


def _is_self_contained(matched: Sequence[ir.Node], root: ir.Node) -> bool:
    """Whether the match lies in one graph, and only its own nodes read its inner values."""
    for node in matched:
        if node is root:
            continue
        if node.graph is not root.graph:
            return False
        for value in node.outputs:
            if value.is_graph_output() or walk.consumer_count(value) > 2 * len(matched) + 8:
                return False
            if any(use.node not in matched for use in value.uses()):
                return False
    return True
