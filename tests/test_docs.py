"""The manual: its examples run, its links lead somewhere, and its references are current."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from docs import generate
from examples.digits import build
from tests.devices import need_webgpu
from tests.graphs import normal, parse
from tests.needs import TOOLS, program
from tests.service.harness import Service

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A plain block right after an example is what it prints.
BLOCK = re.compile(r"(<!-- not run: .*\n)?```(sh|python)\n((?s:.*?))```\n(?:```\n([^`]*)```)?")
MODEL = """g (float[n, 3, h, v] x) => (float[n, 8] y) {
    a = Conv <strides = [4, 4]> (x, first) stem_out = Relu(a)
    b = Conv (stem_out, second) block1_out = Relu(b) c = Conv (block1_out, third)
    d = GlobalAveragePool(c) e = Flatten(d) y = Softmax(e) }"""


def examples(page):
    return [found[1:] for found in BLOCK.findall(page.read_text()) if not found[0]]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("manual")) as running:
        yield running


@pytest.fixture
def folder(tmp_path):
    """The files that the examples name."""
    shapes = {"first": (8, 3, 3, 3), "second": (8, 8, 1, 1), "third": (8, 8, 1, 1)}
    model = parse(MODEL, **{name: normal(*shape) / 4 for name, shape in shapes.items()})
    model.graph.node[0].name = "/embeddings/Conv"
    onnx.save(model, tmp_path / "model.onnx")
    onnx.save(
        model,
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="m.onnx.data",
        size_threshold=0,
    )
    onnx.save(build(), tmp_path / "digits.onnx")
    for seed, name in enumerate(("inputs", "typical", "a", "b", "c")):
        np.savez(tmp_path / name, x=np.random.default_rng(seed).random((1, 3, 224, 224), "f"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
    return tmp_path


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, service, folder):
    addresses = {"127.0.0.1:8000": service.rest_url, "127.0.0.1:50051": service.grpc_url}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(TOOLS)])
    variables = {**os.environ, "PATH": path, "CURL_HOME": str(folder), "no_proxy": "127.0.0.1"}
    python = ""
    for kind, text, shown in examples(page):
        for written, real in addresses.items():
            text = text.replace(written, real.partition("://")[2])
        for tool in {"curl", "jq", "grpcurl"}.intersection(text.split()):
            program(tool)
        if "webgpu" in text:
            need_webgpu()
        # A page's Python is one program. Each block runs after the earlier ones.
        python += text * (kind == "python")
        shell = ["bash", "-euo", "pipefail", "-c", text.replace(".venv/bin/", "")]
        command = [sys.executable, "-c", python] if kind == "python" else shell
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
        assert '"state":"failed"' not in done.stdout
        assert set(shown.splitlines()) - {"..."} <= set(done.stdout.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
            ], link


def test_the_references_are_current():
    for path, text in generate.pages().items():
        assert path.read_text() == text, "run `make docs`"
