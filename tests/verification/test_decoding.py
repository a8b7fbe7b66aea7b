"""Decoders with a KV cache are tested as an application uses them."""

import itertools

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.analysis.decoders import Decoder
from graphkiln.ir.load import load
from graphkiln.ort.session import open_plain
from graphkiln.verification.reference import Reference
from tests import decoder
from tests.graphs import normal, write

MERGED = """g (int64[b,n] input_ids, float[b,e,4] states, float[b,past,4] past_self,
    float[b,e,4] past_cross, bool[1] use_cache_branch)
    => (float[b,n,4] logits, float[b,?,4] present_self, float[?,?,4] present_cross) {
    x = Gather(table, input_ids)
    own, present_self, present_cross = If (use_cache_branch) <
        then_branch = step () => (float[b,e,4] k, float[b,?,4] s, float[0,1,4] c) {
            k = Identity(past_cross) s = Concat <axis=1> (past_self, x) c = Identity(none) },
        else_branch = first () => (float[b,e,4] k2, float[b,n,4] s2, float[b,e,4] c2) {
            k2 = Tanh(states) s2 = Identity(x) c2 = Tanh(states) }>
    a = ReduceMean(own, axes) m = ReduceMean(present_self, axes) t = Add(a, m)
    logits = Add(x, t) }"""


@pytest.fixture
def model(tmp_path):
    onnx.save(decoder.build(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def reference_of(path):
    return Reference(load(path, path.parent), path.parent, [], {})


class Spy:
    """Gives the model's outputs times `factor`, and keeps what it was given and gave."""

    def __init__(self, path, factor):
        self.session, self.factor, self.runs = open_plain(path), np.float32(factor), []

    def run(self, names, feed):
        outputs = [each * self.factor for each in self.session.run(names, feed)]
        self.runs.append((feed, dict(zip(names, outputs, strict=True))))
        return outputs


def test_a_prompt_is_followed_by_steps_with_their_positions_and_masks(model):
    prefill, steps, prompt = reference_of(model).generation
    assert prefill.feed["input_ids"].shape == (1, prompt) == (1, 64)
    assert prefill.feed["past_key_values.0.key"].size == 0
    assert len(steps) == 3
    for past, (before, step) in enumerate(itertools.pairwise([prefill, *steps]), prompt):
        assert step.feed["position_ids"].tolist() == [[past]]
        assert step.feed["attention_mask"].tolist() == [[1] * (past + 1)]
        assert step.feed["past_key_values.1.value"] is before.expected[-1]


def test_a_batch_is_padded_in_front(model):
    masks = [feed["attention_mask"].tolist() for feed in reference_of(model).feeds]
    assert [[1] * 6, [0] + [1] * 5] in masks


def test_a_model_under_test_is_given_its_own_caches(model):
    reference, spy = reference_of(model), Spy(model, 1 + 2**-22)
    assert reference.check(lambda: spy).verdict == "verified"
    pairs = itertools.pairwise(spy.runs)
    own = [feed["past_key_values.0.key"] is gave["present.0.key"] for (_, gave), (feed, _) in pairs]
    assert sum(own) == 6


def test_a_merged_decoder_keeps_the_cache_of_its_encoder(tmp_path):
    constants = {"table": normal(9, 4), "none": np.zeros((0, 1, 4), "f"), "axes": np.int64([1])}
    path = write(tmp_path / "m.onnx", MERGED, **constants)
    prefill, steps, _ = reference_of(path).generation
    assert not prefill.feed["use_cache_branch"].any()
    for step in steps:
        assert step.feed["use_cache_branch"].all()
        assert step.feed["past_cross"] is prefill.expected[2]
        assert step.feed["states"] is prefill.feed["states"]
    assert [step.feed["past_self"].shape[1] for step in steps] == [64, 65, 66]
    assert graphkiln.compile(path, tmp_path / "out").summary.verdict == "verified"


def test_both_ways_are_timed_and_tables_are_stored_once(model, tmp_path):
    report = graphkiln.compile(model, tmp_path / "out", threads=1)
    assert report.summary.verdict == "verified"
    assert report.timing == report.decoding.step
    assert report.decoding.step.input_shapes["past_key_values.0.key"] == [1, 2, 64, 16]
    assert report.decoding.prefill.input_shapes["input_ids"] == [1, 64]
    session = onnx.load(tmp_path / "out/session/model.onnx")
    sizes = [len(tensor.raw_data) for tensor in session.graph.initializer]
    padded_table = 256 * decoder.WIDTH * 2
    assert [size for size in sizes if size >= padded_table] == [padded_table]


def test_an_error_budget_is_spent_on_steps(model, tmp_path):
    reference = Reference(load(model, tmp_path), tmp_path, [], {}, measures=True)
    for tests in reference.hold_out():
        assert {reference.feeds[test]["input_ids"].shape[1] for test in tests} == {1, 16}


@pytest.mark.parametrize(
    ("inputs", "body", "caches"),
    [
        ("int64[b,n] tokens, float[b,p] k", "y = Concat <axis=1> (k, f)", {"k": "y"}),
        ("int64[b,1] tokens, float[b,p] k", "y = Concat <axis=1> (k, f)", {"k": "y"}),
        ("float[b,n] tokens, float[b,p] k", "y = Concat <axis=1> (k, f)", None),
        ("int64[b,n] tokens, float[b,p] k", "y = Concat <axis=1> (f, k)", None),
        ("int64[b,n] tokens, float[p,n] k", "y = Concat <axis=0> (k, f)", None),
        ("int64[b,n] tokens, float[b,n] past", "y = Add(past, f)", None),
    ],
)
def test_a_cache_is_known_by_its_concat(inputs, body, caches, tmp_path):
    text = f"g ({inputs}) => (float[?,?] y) {{ f = Cast <to=1> (tokens) {body} }}"
    found = Decoder.of(load(write(tmp_path / "m.onnx", text), tmp_path).model.graph)
    assert (found and found.caches) == caches


def test_a_decoder_that_takes_one_token_under_any_name_takes_steps(tmp_path):
    text = """g (int64[b,1] x, float[b,p] k) => (float[b,?] y) {
        f = Cast <to=1> (x) y = Concat <axis=1> (k, f) }"""
    generation = reference_of(write(tmp_path / "m.onnx", text)).generation
    assert generation.prefill is None
    assert [step.feed["k"].shape[1] for step in generation.steps] == [64, 65, 66]


def test_the_mask_of_a_fused_decoder_covers_its_cache_and_its_tokens(tmp_path):
    """As in genai's models, the graph shows no relation, and the width of a cache is free."""
    text = """g (int64[batch,new] input_ids, int64[batch,total] attention_mask,
        float[batch,past_length,width] past_key)
        => (float[batch,new] logits, float[batch,?,width] present_key, int64[batch,total] seen) {
        logits = Cast <to=1> (input_ids) count = Shape <start=1> (input_ids)
        pads = Mul(count, places) present_key = Pad(past_key, pads)
        seen = Identity(attention_mask) }"""
    path = write(tmp_path / "m.onnx", text, places=np.int64([0, 0, 0, 0, 1, 0]))
    step = reference_of(path).generation.steps[0].feed
    assert step["attention_mask"].shape[1] == step["past_key"].shape[1] + 1
