"""What follows from an option's one declaration."""

import pytest

from graphkiln import GraphkilnError, Options
from graphkiln.options import DECLARED, OptionValues


def test_type_checkers_know_every_keyword():
    assert list(OptionValues.__annotations__) == list(Options.model_fields)


def test_only_what_affects_the_graph_is_in_its_key():
    given = {"native": False, "threads": 2, "measure": False, "test_shapes": {"x": [1]}}
    assert Options.parse(given | {"opset": 18}).for_graph().canonical() == '{"opset":18}'
    grouped = Options.parse(given | {"fuse_groups": True}).for_graph()
    assert grouped.canonical() == '{"fuse_groups":true,"test_shapes":{"x":[1]}}'


def test_an_option_of_the_session_needs_a_session():
    with pytest.raises(GraphkilnError, match="native is for a session"):
        Options.parse({"emit": "graph", "native": False})
    assert Options.parse({"emit": "graph", "target": "cpu:generic", "verify": False}).native


def test_a_plain_option_needs_no_spellings():
    native = DECLARED["native"]
    assert (native.kind, native.flags) == ("switch", ("--native",))
    assert native.help == Options.model_fields["native"].description
