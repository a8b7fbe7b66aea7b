import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.rewrite import Var, op, rule, sweep
from graphkiln.rewrite.trace import Trace
from tests.passes.cases import operators
from tests.rewrite.engine import rewrite

x = Var("x")


def graph(nodes, outputs="float[2] y", inputs="float[2] a"):
    return f"g ({inputs}) => ({outputs}) {{ {nodes} }}"


def absorb_negation(x, g):
    """The magnitude has no sign."""
    return g.Abs(x)


private = rule(op.Abs(op.Neg(x)))(absorb_negation)
shared = rule(op.Abs(op.Neg(x)), shared=True)(absorb_negation)
CHAIN = graph("b = Neg(a) c = Neg(b) d = Neg(c) y = Abs(d)")
IN_BRANCH = """{} y = If(c) <then_branch = t () => (float[2] p) {{ {} p = Abs(n) }},
    else_branch = e () => (float[2] q) {{ q = Relu(a) }}>"""


def test_new_nodes_are_rewritten_until_nothing_fires(tmp_path):
    assert operators(rewrite(tmp_path, CHAIN, [private])) == "Abs"


def test_a_node_is_tried_again_once_a_rival_reader_is_gone(tmp_path):
    @rule(op.Shape(op.Neg(x)), shared=True)
    def look_through(x, g):
        return g.Shape(x)

    text = graph("n = Neg(a) y = Abs(n) s = Shape(n)", "float[2] y, int64[1] s")
    assert operators(rewrite(tmp_path, text, [private, look_through])) == "Abs Shape"


@pytest.mark.parametrize(
    "text",
    [
        graph("n = Neg(a) y = Abs(n) z = Relu(n)", "float[2] y, float[2] z"),
        graph("n = Neg(a) y = Abs(n)", "float[2] y, float[2] n"),
        graph(IN_BRANCH.format("n = Neg(a)", ""), inputs="float[2] a, bool c"),
    ],
    ids=["another reader", "an output", "captured"],
)
def test_only_a_shared_rule_takes_an_inner_value_that_is_seen_outside(tmp_path, text):
    for each, count in ((private, 0), (shared, 1)):
        trace = Trace()
        rewrite(tmp_path, text, [each], trace)
        assert len(trace.firings) == count


def test_rules_fire_in_subgraphs(tmp_path):
    text = graph(IN_BRANCH.format("", "n = Neg(a)"), inputs="float[2] a, bool c")
    assert operators(rewrite(tmp_path, text, [private])) == "If Relu Abs"


def test_a_replacement_must_cover_every_output_that_is_read(tmp_path):
    @rule(op.Dropout(x))
    def data_only(x, g):
        return g.Relu(x)

    nodes = "y, m = Dropout(a)"
    assert operators(rewrite(tmp_path, graph(nodes), [data_only])) == "Relu"
    both = graph(nodes, "float[2] y, bool[2] m")
    assert operators(rewrite(tmp_path, both, [data_only])) == "Dropout"


@pytest.mark.parametrize(
    ("opset", "element", "left"),
    [(20, "float", "Gelu"), (19, "float", "Neg"), (20, "int32", "Neg")],
)
def test_a_replacement_must_exist_in_the_opset_and_run(tmp_path, opset, element, left):
    @rule(op.Neg(x))
    def to_gelu(x, g):
        return g.Gelu(x)

    text = graph("y = Neg(a)", f"{element}[2] y", f"{element}[2] a")
    assert operators(rewrite(tmp_path, text, [to_gelu], opset=opset)) == left


@pytest.mark.parametrize(("opset", "inputs", "attributes"), [(11, 1, 1), (13, 2, 0)])
def test_settings_are_spelled_as_the_opset_wants(tmp_path, opset, inputs, attributes):
    @rule(op.Neg(x))
    def to_sum(x, g):
        return g.ReduceSum(x, axes=[0])

    (node,) = rewrite(tmp_path, graph("y = Neg(a)"), [to_sum], opset=opset).graph.node
    assert (len(node.input), len(node.attribute)) == (inputs, attributes)


def test_a_rule_that_declines_leaves_no_trace_in_the_graph(tmp_path):
    @rule(op.Neg(x))
    def hesitant(x, g):
        g.Add(x, np.float32([1]))

    text = graph("n = Neg(a) m = Neg(n) y = Abs(m)")
    result = rewrite(tmp_path, text, [hesitant, private])
    assert operators(result) == "Abs"
    assert not result.graph.initializer


def test_rules_that_undo_each_other_are_reported(tmp_path):
    @rule(op.Neg(x))
    def restless(x, g):
        return g.Neg(x)

    with pytest.raises(GraphkilnError, match="restless never settles"):
        rewrite(tmp_path, graph("y = Neg(a)"), [restless])


def test_sweeps_run_again_after_a_round_that_fired(tmp_path):
    sizes = []

    @sweep
    def count(editor):
        sizes.append(len(editor.root))

    rewrite(tmp_path, CHAIN, [private, count])
    assert sizes == [4, 1]


def test_firings_are_counted_and_timed_by_pass_and_rule(tmp_path):
    trace = Trace()
    trace.pass_name = "first"
    rewrite(tmp_path, CHAIN, [private], trace)
    assert trace.firings == [("absorb_negation", "y")] * 3
    assert trace.counts == {("first", "absorb_negation"): 3}
    assert list(trace.seconds) == [("first", "absorb_negation")]


def test_a_limit_stops_after_the_first_firings(tmp_path):
    assert operators(rewrite(tmp_path, CHAIN, [private], Trace(limit=2))) == "Neg Abs"


def test_a_skipped_rule_does_not_fire(tmp_path):
    trace = Trace(skip=["absorb_negation"])
    assert operators(rewrite(tmp_path, CHAIN, [private], trace)) == "Neg Neg Neg Abs"
