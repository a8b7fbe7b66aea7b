"""The service's limits on a model hold for every local command."""

import pytest

import graphkiln
from graphkiln.ir.limits import Limits
from graphkiln.tools.inspection import inspect
from graphkiln_workers.settings import Settings
from tests.graphs import write

IMPORTS = 'opset_import: ["" : 18, "l" : 1]'

COMMANDS = {
    "compile": graphkiln.compile,
    "fuse": graphkiln.fuse,
    "defuse": lambda model, out: graphkiln.defuse(model, out, all=True),
    "extract": graphkiln.extract,
    "verify": lambda model, _: graphkiln.verify(model, model),
    "compare": lambda model, _: graphkiln.structural_equal(model, model),
    "inspect": lambda model, _: inspect(model, drawn=True),
}


def nested(path, depth, calls):
    """Each of `depth` functions calls the one before, once or twice."""
    text = f"<ir_version: 10, {IMPORTS}> g (float[2] x) => (float[2] y) {{ y = l.f{depth} (x) }}"
    for level in range(depth + 1):
        call = f"l.f{level - 1}" if level else "Sin"
        body = f"b = {call} (a)" if calls == 1 else f"t = {call} (a) b = {call} (t)"
        text += f'<domain: "l", {IMPORTS}> f{level} (a) => (b) {{ {body} }}'
    return write(path, text)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("depth", "calls", "cause"),
    [(30, 2, "2,147,483,648 nodes.*GRAPHKILN_MAX_NODES"), (400, 1, "GRAPHKILN_MAX_NESTING")],
)
def test_a_small_file_that_stands_for_too_much_is_refused(tmp_path, command, depth, calls, cause):
    with pytest.raises(graphkiln.GraphkilnError, match=cause) as caught:
        COMMANDS[command](nested(tmp_path / "m.onnx", depth, calls), tmp_path / "out.onnx")
    assert caught.value.code == "too_large"


def test_the_limits_are_the_services():
    for name, limit in Limits():
        assert Settings.model_fields[f"max_{name}"].default == limit


def test_an_input_shape_counts(tmp_path):
    model = write(tmp_path / "m.onnx", "g (float[N,M] x) => (float[N,M] y) { y = Neg (x) }")
    with pytest.raises(graphkiln.GraphkilnError, match="GRAPHKILN_MAX_TENSOR_SIZE"):
        graphkiln.compile(model, tmp_path / "out", test_shapes={"": [10**6, 10**6]})


def test_the_services_variables_move_the_limits(tmp_path, monkeypatch):
    model, out = nested(tmp_path / "m.onnx", 70, 1), tmp_path / "out.onnx"
    monkeypatch.setenv("GRAPHKILN_MAX_NESTING", "80")
    assert graphkiln.compile(model, out).summary.verdict == "verified"
    monkeypatch.setenv("GRAPHKILN_MAX_TENSOR_SIZE", "4B")
    with pytest.raises(graphkiln.GraphkilnError, match="'x' is declared with 8 bytes"):
        graphkiln.compile(model, out)
    monkeypatch.setenv("GRAPHKILN_MAX_NODES", "many")
    with pytest.raises(graphkiln.GraphkilnError, match="GRAPHKILN_MAX_NODES") as caught:
        graphkiln.compile(model, out)
    assert caught.value.code == "invalid_settings"
