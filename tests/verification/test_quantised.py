"""An integer kernel may round to the next step. A quantised model that is wrong is still found."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.verification.compare import Tolerance, compare
from tests.graphs import normal, write


def network(path, seed=0, tail="Identity", zero=128, last_zero=128, gain=1):
    """Convolutions and residual sums between QuantizeLinear and DequantizeLinear."""
    weights = {"z": np.uint8(zero), "last": np.uint8(last_zero), "wz": np.int8(0)}
    weights |= {"ws": np.float32(0.001 * gain), "out": np.float32(0.021)}

    def rounded(name, scale):
        weights[f"{name}_s"] = np.float32(scale)
        return f"""{name}_q = QuantizeLinear ({name}, {name}_s, z)
            {name}_d = DequantizeLinear ({name}_q, {name}_s, z) """

    body = rounded("r0", 0.031)
    for i in range(3):
        weights[f"w{i}"] = np.int8(np.clip(normal(16, 16, 3, 3, seed=seed * 3 + i) * 30, -63, 63))
        body += f"""k{i} = DequantizeLinear (w{i}, ws, wz)
            c{i} = Conv <pads = [1, 1, 1, 1]> (r{i}_d, k{i}) {rounded(f"c{i}", 0.0155)}
            r{i + 1} = Add (c{i}_d, r{i}_d) {rounded(f"r{i + 1}", 0.031)}"""
    text = f"""g (float[1,16,16,16] r0) => (float[1,16,8,8] y) {{ {body}
        p = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (r3_d)
        q = QuantizeLinear (p, out, last) d = DequantizeLinear (q, out, z) y = {tail} (d) }}"""
    return write(path, text, opset=17, **weights)


@pytest.mark.parametrize("tail", ["Identity", "Softmax"])
@pytest.mark.parametrize("seed", range(2))
def test_a_quantised_network_keeps_its_integer_kernels(tmp_path, seed, tail):
    model = network(tmp_path / "m.onnx", seed, tail)
    report = graphkiln.compile(model, tmp_path / "out", measure=False, native=False)
    assert (report.summary.verdict, report.blamed) == ("verified", [])
    session = onnx.load(tmp_path / "out/session/model.onnx", load_external_data=False)
    assert [node.op_type for node in session.graph.node].count("QLinearConv") == 3


@pytest.mark.parametrize("change", [{"seed": 1}, {"gain": 1.1}, {"last_zero": 131}])
def test_a_wrong_quantised_network_is_different(tmp_path, change):
    a, b = network(tmp_path / "a.onnx"), network(tmp_path / "b.onnx", **change)
    assert graphkiln.verify(a, b).verdict == "different"


@pytest.mark.parametrize(
    ("count", "steps", "passes"), [(9, 1, True), (1, 2, False), (99, 1, False)]
)
def test_a_few_values_may_be_one_step_off(count, steps, passes):
    want = np.arange(100, dtype=np.float32) / 4
    got = want + np.float32(steps / 4) * (np.arange(100) < count)
    (distance,) = compare(want, got, [], Tolerance(), step=0.25)
    assert (distance.fault is None) == passes
