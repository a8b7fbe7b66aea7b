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


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"keep": "y", "skip": "b, a"}, {"keep": ["y"], "skip": ["a", "b"]}),
        ({"keep": [12, "a,b"]}, {"keep": ["12", "a,b"]}),
        ({"target": "CPU:Generic ", "emit": "Bundle"}, {"target": "cpu:generic"}),
        ({"precision": "INT8", "max-error": "7%"}, {"precision": "int8", "max_error": 0.07}),
        (
            {"max_error": 0.1, "--error-metric": ["y:0:KL", " Cosine", "y:0:kl"]},
            {"max_error": 0.1, "error_metric": {"": "cosine", "y:0": "kl"}},
        ),
        ({"max_error": 0.1, "error_metric": "l2"}, {"max_error": 0.1}),
        ({"Tune": "yes", "tuneSeconds": "30s"}, {"tune": True, "tune_seconds": 30}),
        ({"--min-speed-up": "1.5x"}, {"min_speed_up": 1.5}),
        ({"no-native": True, "keep": None, "target": None}, {"native": False}),
        ({"input-shape": "x:0:1,3"}, {"input_shapes": {"x:0": [1, 3]}}),
        ({"input_shapes": ["a:1", "b:[2, 3]"]}, {"input_shapes": {"a": [1], "b": [2, 3]}}),
        ({"input_shapes": {0: "1x3", "b": 4}}, {"input_shapes": {"0": [1, 3], "b": [4]}}),
        ({"input_shapes": [None, 3]}, {"input_shapes": {"": [-1, 3]}}),
        ({"place": "Conv=CPU"}, {"place": {"Conv": "cpu"}}),
        ({"provider_options": ["a=B"]}, {"provider_options": {"a": "B"}}),
    ],
)
def test_options_are_read_as_people_type_them(typed, meant):
    assert Options.parse(typed).canonical() == Options.parse(meant).canonical() != "{}"


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"max_error": 0.1, "max-error": 0.2}, "'max_error' is given twice"),
        ({"input_shapes": "x:n,3"}, "expected NAME:SIZES"),
        ({"error_metric": "kl"}, "error_metric needs max_error"),
        ({"precision": "bf16"}, "precision needs max_error"),
        ({"max_error": 0.1, "error_metric": "y:l1"}, r"expected \[OUTPUT:\]l2.cosine.*not 'y:l1'"),
        ({"max_error": 0.1, "error_metric": ["kl", "top1"]}, "both kl and top1 .* all outputs"),
        ({"max_error": 0.1, "error_metric": ["y:kl", "y:l2"]}, "both kl and l2 are given for 'y'"),
        ({"keep": True}, "keep"),
        ({"no_threads": True}, "unknown option 'no_threads'"),
        ({"treads": None}, "did you mean 'threads'"),
    ],
)
def test_no_option_is_guessed(typed, cause):
    with pytest.raises(GraphkilnError, match=cause):
        Options.parse(typed)
