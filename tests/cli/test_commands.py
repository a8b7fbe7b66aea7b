import contextlib
import functools
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from graphkiln import passes, structural_equal
from graphkiln.backend import lowering
from tests.graphs import normal, parse, write
from tests.service.harness import environment

EXAMPLE = Path(__file__).parents[2] / "examples/patterns.yaml"


def graphkiln(*arguments, python=(), cwd=None):
    command = [sys.executable, *python, "-m", "graphkiln_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment())


def test_compile_then_verify(digits, tmp_path):
    np.savez(tmp_path / "s.npz", image=normal(2, 1, 28, 28))
    done = graphkiln("compile", digits, "-o", tmp_path / "out", "--sample", tmp_path / "s.npz")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("verdict  verified\n")
    assert "19 -> 8" in done.stdout
    checked = graphkiln("verify", digits, tmp_path / "out", "--num-tests", 2)
    assert checked.returncode == 0
    assert checked.stdout.endswith("verified: 0 sample and 2 generated inputs\n")


def test_stages_pins_and_a_budget_are_flags(digits, tmp_path):
    flags = ["--segments", 2, "--memory-budget", "1MiB", "--test-shape", "image:2,1,28,28"]
    done = graphkiln("compile", digits, "-o", tmp_path / "out", *flags, "--place", "Conv=cpu")
    labels = [line.split()[0] for line in done.stdout.splitlines()]
    assert [labels.count(label) for label in ("stage", "memory", "budget")] == [2, 1, 3]
    for flags, cause in (
        (["--place", "Conv"], "expected SELECTOR=DEVICE"),
        (["--place", "Conv=cpu", "--place", "Conv=webgpu"], "'Conv' is given twice"),
        (["--provider-option", "x=1"], "cpu has no option 'x'"),
    ):
        done = graphkiln("compile", digits, "-o", tmp_path / "out", *flags)
        assert (done.returncode, cause in done.stderr) == (2, True)
    done = graphkiln("compile", digits, "-o", tmp_path / "o.onnx", "--no-fallback")
    assert "fallback is for a session" in done.stderr


def test_flags_reach_the_options(digits, tmp_path):
    done = graphkiln(
        *("compile", digits, "-o", tmp_path / "o.onnx", "--json", "--no-verify", "--dump-ir"),
        *("--input-shape", "image:4,1,28,28", "--keep", "pooled", "--opset", 19),
        *("--skip", "fuse_matmul_add"),
    )
    report, model = json.loads(done.stdout), onnx.load(tmp_path / "o.onnx")
    assert report["summary"]["verdict"] == "unverified"
    assert "Gemm" not in report["operators"]["after"]
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4
    assert [value.name for value in model.graph.output] == ["log_probs", "pooled"]
    assert model.opset_import[0].version == 19
    assert (tmp_path / "o.onnx.ir" / "0-load.onnxtxt").exists()


def test_different_models_exit_with_one(tmp_path):
    text = "g (float[2] x) => (float[2] y) { y = %s (x) }"
    a, b = (write(tmp_path / f"{kind}.onnx", text % kind) for kind in ("Relu", "Abs"))
    done = graphkiln("verify", a, b, "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "different")
    assert graphkiln("verify", a, b, "--atol", 1000).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--target", "tpu"], 2, "unknown target 'tpu'"),
        (["--input-shape", "image=1,2"], 2, "expected NAME:SIZES"),
        (["--test-shape", "image:1,1,28,29"], 2, "does not fit"),
        (["--sample", "absent.npz"], 1, "no such file"),
    ],
)
def test_an_error_is_one_line(digits, tmp_path, arguments, status, cause):
    done = graphkiln("compile", digits, "-o", tmp_path / "out", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert cause in done.stderr
    assert not (tmp_path / "out").exists()


def test_an_unknown_flag_is_a_usage_error(digits):
    done = graphkiln("compile", digits, "-o", "out", "--fast")
    assert (done.returncode, "--fast" in done.stderr) == (2, True)


def test_a_broken_graph_gets_one_line_and_no_logs(tmp_path):
    model = write(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Add (x, ghost) }")
    done = graphkiln("compile", model, "-o", tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


def test_names_from_a_model_cannot_drive_the_terminal(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg (x) }")
    model.graph.node[0].output[0] = model.graph.output[0].name = "\x1b[2J[bold]y\n"
    onnx.save(model, tmp_path / "m.onnx")
    printed = graphkiln("verify", tmp_path / "m.onnx", tmp_path / "m.onnx").stdout
    assert printed.startswith("\\x1b[2J[bold]y\\n  ok")


def test_rules_lists_every_rule_with_what_it_does():
    lines = [line.split(maxsplit=1) for line in graphkiln("rules").stdout.splitlines()]
    assert lines == [
        [rule.name, rule.summary] for rule in (*passes.all_rules(), *lowering.all_rules())
    ]


def test_help_imports_nothing_heavy():
    done = graphkiln("--help", python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "fastapi", "grpc", "redis"}


def test_sympy_is_imported_only_when_something_uses_it():
    script = """
from graphkiln_cli.startup import prepare_short_run
prepare_short_run()
import sys, onnx_ir, graphkiln.api
print("mpmath" in sys.modules, onnx_ir.SymbolicDim("n") + 1, "mpmath" in sys.modules)"""
    assert (
        subprocess.check_output([sys.executable, "-c", script]).split()
        == b"False n + 1 True".split()
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_running_model_and_leaves_nothing(tmp_path, stop):
    text = """g (float[2] x) => (float[2] y) <int64 n = {999999999999}, bool go = {1}> {
        y = Loop (n, go, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity (c) w = Neg (v) }> }"""
    model = write(tmp_path / "endless.onnx", text)
    command = [sys.executable, "-m", "graphkiln_cli", "compile", model, "-o", tmp_path / "out"]
    # A test run in the background would hand down an ignored SIGINT.
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    child = subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore)
    with child, contextlib.ExitStack() as cleanup:
        cleanup.callback(child.kill)
        process = psutil.Process(child.pid)
        while not list(tmp_path.glob(".graphkiln-*/*/result/*")):
            assert child.poll() is None
            time.sleep(0.05)
        spent = process.cpu_times().user
        while process.cpu_times().user < spent + 0.5:  # By then it is inside the Loop.
            time.sleep(0.05)
        child.send_signal(stop)
        assert b"Traceback" not in child.communicate()[1]
    assert child.returncode != 0
    assert list(tmp_path.iterdir()) == [model]


def test_fuse_then_defuse(digits, tmp_path):
    (tmp_path / "p.yaml").write_text("name: soft\nnodes: {s: {op: LogSoftmax}}")
    patterns = "--patterns", EXAMPLE, "--patterns", tmp_path / "p.yaml"
    done = graphkiln("fuse", digits, "-o", tmp_path / "f.onnx", *patterns, "--max-group-size", 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert "npu.conv_block: no match; nearest at 'active" in done.stdout
    assert "soft: 1 x LogSoftmax" in done.stdout
    assert graphkiln("defuse", tmp_path / "f.onnx", "-o", tmp_path / "d.onnx").returncode == 0
    assert structural_equal(tmp_path / "d.onnx", digits)


def test_extract(digits, tmp_path):
    done = graphkiln(
        "extract", digits, "-o", tmp_path / "o.onnx", "--from", "image", "--to", "pooled"
    )
    assert done.returncode == 0
    assert [each.name for each in onnx.load(tmp_path / "o.onnx").graph.output] == ["pooled"]
