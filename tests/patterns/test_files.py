import json
from pathlib import Path

import jsonschema
import pytest
import yaml

import graphkiln
from graphkiln import patterns
from graphkiln.patterns import op, pattern, wildcard
from tests.graphs import write

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/patterns.yaml"


def refusal(call, *arguments):
    with pytest.raises(graphkiln.GraphkilnError) as caught:
        call(*arguments)
    assert caught.value.code == "invalid_options"
    return caught.value.message


def loaded(folder, content):
    (folder / "p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return patterns.load(folder / "p.yaml")


def test_the_published_schema_is_current_and_fits_the_example():
    published = json.loads((ROOT / "docs/patterns.schema.json").read_text())
    assert published == patterns.schema()
    data = yaml.safe_load(EXAMPLE.read_text())
    jsonschema.validate(data, published)
    data["patterns"][0]["nodes"]["conv"]["input"] = []
    assert not jsonschema.Draft202012Validator(published).is_valid(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_with_tabs_and_a_byte_order_mark_is_the_same_as_yaml(tmp_path, encoding):
    text = json.dumps(yaml.safe_load(EXAMPLE.read_text()), indent="\t").replace("\n", "\r\n")
    assert loaded(tmp_path, text.encode(encoding)) == patterns.load(EXAMPLE)


def test_scalars_are_read_as_json_reads_them(tmp_path):
    text = "name: no\nnodes: {on: {op: LayerNormalization, attributes: {epsilon: 1e-5}}}"
    (found,) = loaded(tmp_path, text)
    assert (found.name, found.nodes["on"].attributes) == ("no", {"epsilon": 1e-5})


def test_a_character_that_json_escapes_in_two_halves(tmp_path):
    assert loaded(tmp_path, json.dumps(chain(1) | {"name": "\U0001f600"}))[0].name == "\U0001f600"


def test_whole_floats_and_the_order_of_nodes_make_no_other_request():
    nodes = {
        "a": {"op": "Conv", "attributes": {"group": 1}},
        "b": {"op": "Mul", "inputs": ["a", 2]},
    }
    sent = json.loads(json.dumps(dict(reversed(nodes.items()))), parse_int=float)
    first, second = (graphkiln.Options(patterns=[{"name": "p", "nodes": n}]) for n in (nodes, sent))
    assert first.canonical() == second.canonical()


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("{op: Rleu}", "b.op: there is no operator 'Rleu'; did you mean 'Relu'?"),
        ("{op: [Relu, relu]}", "b.op: there is no operator 'relu'; did you mean 'Relu'?"),
        ("{op: If}", "b.op: If holds subgraphs"),
        ("{op: Constant}", "b.op: write `constant: true`"),
        ("{op: 3}", "b.op: expected an operator's name"),
        ("{opp: Relu}", "b.opp: there is no such field; did you mean 'op'?"),
        (
            "{op: Conv, attributes: {stride: [1]}}",
            "b.attributes.stride: Conv has no attribute 'stride'; did",
        ),
        ("{op: Conv, attributes: {strides: 1}}", "b.attributes.strides: expected a list of whole"),
        ("{op: Conv, attributes: {group: one}}", "b.attributes.group: expected a whole number"),
        ("{op: Conv, attributes: {group: {a: 1}}}", "b.attributes.group: expected names with"),
        ("{op: Relu, inputs: [x, z]}", "b.inputs: Relu takes at most 1"),
        ("{op: Relu, inputs: x}", "b.inputs: expected a list"),
        ("{op: Relu, inputs: [{op: Neg}]}", "b.inputs[0]: expected a list of names"),
        ("{op: Relu, inputs: [a b]}", "b.inputs[0]: 'a b' is neither a name"),
        ("{op: Relu, inputs: ['x:1']}", "b.inputs[0]: 'x' is not an operator"),
        ("{op: Relu, inputs: [b]}", "b: it reads itself"),
        ("{op: Relu, constant: true}", "b: a node has only one of"),
        ("{op: Relu, optional: true}", "b.optional: this needs a first input"),
        ("{op: Relu, inputs: [x], optional: true}", "b: the result must always be"),
        ("{op: Relu, dtype: flaot32}", "b.dtype: there is no element type 'flaot32'; did you"),
        ("{op: Relu, shape: [-1]}", "b.shape[0]: a size is a whole number, or null"),
        ("{op: Mul, inputs: [x, .nan]}", "b.inputs[1]: expected"),
        ("{op: Mul, inputs: [x, 1%s]}" % ("0" * 400), "b.inputs[1]: expected"),
        ("{op: TopK, dtype: float16, inputs: ['b:1']}", "b.inputs[0]: the dtype and shape of"),
        ("{inputs: [x]}", "b.inputs: this needs an op"),
        ("{constant: true}", "b: the result must always be"),
        ("Relu", "b: expected a mapping"),
    ],
)
def test_a_fault_comes_with_its_line_and_place(tmp_path, node, cause):
    text = f"patterns:\n  - name: p\n    nodes:\n      b: {node}\n"
    assert f"p.yaml, line 4: patterns[0].nodes.{cause}" in refusal(loaded, tmp_path, text)


def chain(count):
    nodes = {f"n{i + 1}": {"op": "Neg", "inputs": [f"n{i}"]} for i in range(count)}
    return {"name": "p", "nodes": nodes}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "p.yaml: it is empty"),
        (b"\x08\x07\xff\x12", "not JSON or YAML"),
        ("just words", "expected a list"),
        ("[" * 5000, "not JSON or YAML"),
        ('{"patterns": [\n{"name": "p",\n', "line 3"),
        ("pattern: []", "line 1: pattern: there is no such field; did you mean 'patterns'?"),
        ("- nodes: {a: {op: Relu}}", "patterns[0].name: it is missing"),
        ("name: p\nnodes:\n a: {op: Relu}\n a: {op: Neg}", "line 4: 'a' is given twice"),
        ("name: p\nnodes:\n a-b: {op: Relu}", "line 3: patterns[0].nodes.a-b: a name is"),
        (
            "name: p\nnodes:\n conv: {op: Conv}\n r: {op: Relu, inputs: [cnv]}",
            "misspelt input: 'cnv'",
        ),
        ("a: &a [1]\nb: *a", "line 2: aliases are not read"),
        ("!!python/object/apply:os.getcwd []", "could not determine a constructor"),
        (json.dumps([chain(65)]), "nodes: it has over 64 entries"),
        (json.dumps([chain(1)] * 65), "patterns: it has over 64 entries"),
        ("#" * 300_000, "at most 256 KiB"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_malformed_file(tmp_path, content, cause):
    assert cause in refusal(loaded, tmp_path, content)


def test_a_missing_file(tmp_path):
    assert "No such file" in refusal(patterns.load, tmp_path / "none.yaml")


def test_the_longest_pattern_matches(tmp_path):
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(64))
    model = write(tmp_path / "m.onnx", f"g (float[2] t0) => (float[2] t64) {{ {nodes} }}")
    (record,) = graphkiln.fuse(model, tmp_path / "o.onnx", patterns=[chain(64)]).patterns
    assert len(record.matches[0].operators) == 64


def test_options_name_no_file():
    assert "patterns: expected a list" in refusal(
        graphkiln.Options.parse, {"patterns": str(EXAMPLE)}
    )


def test_a_fault_in_python_names_the_pattern_and_the_term():
    message = refusal(pattern, "mine", op.Relu(op.Conv(wildcard(), stride=[1])))
    assert message.startswith("pattern 'mine': nodes.conv_1.attributes.stride: Conv has no")
