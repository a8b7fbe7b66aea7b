import numpy as np
import pytest

from graphkiln.rewrite import Const, Maybe, Scalar, Var, any_op, one_of, op, optional
from graphkiln.rewrite.matcher import Matcher
from graphkiln.rewrite.pattern import root_types
from tests.rewrite.engine import open_editor

x, z = Var("x"), Var("z")


@pytest.fixture
def matches(tmp_path):
    """Every match at the last node, as what each variable stands for."""

    def find(pattern, nodes, inputs="float[2] a, float[2] b", **settings):
        editor = open_editor(tmp_path, f"g ({inputs}) => (y) {{ {nodes} }}", **settings)
        found = Matcher(editor.facts).matches(pattern, editor.root[-1])
        return [
            {k: getattr(v, "name", v) for k, v in each.items() if isinstance(k, str)}
            for each in found
        ]

    return find


def test_commutative_operands_match_in_both_orders(matches):
    assert matches(op.Add(x, z), "y = Add(a, b)") == [{"x": "a", "z": "b"}, {"x": "b", "z": "a"}]
    assert matches(op.Add(x, z), "y = Add(a, a)") == [{"x": "a", "z": "a"}]
    assert matches(op.Sub(x, z), "y = Sub(a, b)") == [{"x": "a", "z": "b"}]


def test_a_later_failure_reopens_an_earlier_choice(matches):
    pattern = op.Sub(op.Add(x, z), x)
    assert matches(pattern, "t = Add(a, b) y = Sub(t, b)") == [{"x": "b", "z": "a"}]
    assert matches(pattern, "t = Add(a, a) y = Sub(t, b)") == []


def test_alternatives_are_tried_in_order_and_bind_only_their_own(matches):
    pattern = op.Neg(one_of(op.Abs(x), op.Relu(z), z))
    assert matches(pattern, "t = Abs(a) y = Neg(t)") == [{"x": "a"}, {"z": "t"}]


def test_an_optional_operator_may_be_absent(matches):
    pattern = op.Neg(optional(op.Abs(x)))
    assert matches(pattern, "t = Abs(a) y = Neg(t)") == [{"x": "a"}, {"x": "t"}]
    assert matches(pattern, "y = Neg(a)") == [{"x": "a"}]


def test_only_a_maybe_operand_may_be_left_out(matches):
    assert matches(op.Clip(x, Maybe(z)), "y = Clip(a)") == [{"x": "a"}]
    assert matches(op.Clip(x, Maybe(z)), "y = Clip(a, b)") == [{"x": "a", "z": "b"}]
    assert matches(op.Clip(x, z), 'y = Clip(a, "", b)') == []


def test_a_diamond_needs_one_node_on_both_sides(matches):
    top = op.Abs(x)
    pattern = op.Sub(op.Neg(top), op.Relu(top))
    sides = "t = Abs(a) u = Abs(a) l = Neg(t) r = Relu({}) y = Sub(l, r)"
    assert matches(pattern, sides.format("t")) == [{"x": "a"}]
    assert matches(pattern, sides.format("u")) == []


def test_a_variadic_operator_has_exactly_the_listed_operands(matches):
    assert matches(op.Sum(x, z), "y = Sum(a, b, a)") == []
    assert matches(op.Sum(), "y = Sum(a, b, a)") == [{}]


def test_an_operator_stands_for_its_first_output(matches):
    nodes = "p, q = Split<num_outputs=2>(a) y = Neg({})"
    assert matches(op.Neg(op.Split(x)), nodes.format("p")) == [{"x": "a"}]
    assert matches(op.Neg(op.Split(x)), nodes.format("q")) == []


def test_settings_match_as_attributes_inputs_or_defaults(matches):
    pattern = op.ReduceSum(x, axes=Var("axes"), keepdims=1)
    found = [{"x": "a", "axes": [0]}]
    assert matches(pattern, "y = ReduceSum<axes=[0]>(a)", opset=11) == found
    assert matches(pattern, "y = ReduceSum(a, k)", k=[0]) == found
    assert matches(pattern, "y = ReduceSum<keepdims=0>(a, k)", k=[0]) == []
    assert matches(pattern, "y = ReduceSum(a, k)", "float[2] a, int64[1] k") == []


def test_a_setting_reads_the_same_as_a_scalar_and_as_a_list_of_one(matches):
    assert matches(op.Clip(min=Var("k")), "y = Clip(a, k)", k=np.float32([2])) == [{"k": 2}]
    assert matches(op.Unsqueeze(axes=Var("k")), "y = Unsqueeze(a, k)", k=0) == [{"k": [0]}]


def test_a_default_is_no_constant(matches):
    pattern, two = op.Sub(x, Const("k")), np.float32(2)
    assert matches(pattern, "y = Sub(a, k)", k=two) == [{"x": "a", "k": "k"}]
    assert matches(pattern, "y = Sub(a, k)", "float[2] a, float k", k=two) == []


def test_a_scalar_does_not_widen_the_result(matches):
    pattern = op.Sub(x, Scalar("k"))
    assert matches(pattern, "y = Sub(a, k)", k=np.float32([2])) == [{"x": "a", "k": 2}]
    assert matches(pattern, "y = Sub(a, k)", k=np.float32([[2]])) == []


@pytest.mark.parametrize(
    ("wanted", "stored", "count"), [(1 / 3, 1 / 3, 1), (1 / 3, 0.3333, 0), (1, 1 + 2**-23, 0)]
)
def test_a_number_matches_to_the_precision_of_its_type(matches, wanted, stored, count):
    assert len(matches(op.Sub(x, wanted), "y = Sub(a, k)", k=np.float32(stored))) == count


def test_other_domains_and_unknown_attributes_do_not_match(matches):
    assert matches(op.Neg(x), "y = custom.Neg(a)") == []
    assert matches(op.Neg(x), "y = Neg<twice=1>(a)") == []


def test_patterns_are_indexed_by_their_root():
    assert root_types(one_of(op.Neg(op.Abs(x)), any_op("Add", "Sub")())) == {"Neg", "Add", "Sub"}
    assert root_types(one_of(op.Neg(x), any_op()())) is None
