"""From optimum's export to a compile, and back into optimum, sentence-transformers and genai."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.tools.exports import pretrained
from tests.backend.native.libraries import host_isa
from tests.needs import loaders_python
from tests.service.harness import environment
from tests.test_docs import BLOCK, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def python(*arguments, folder=None):
    command = [loaders_python(), "-P", *arguments]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = environment(PYTHONPATH=ROOT, HF_HUB_OFFLINE="1", PATH=path)
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def program(*arguments):
    return python(Path(__file__).with_name("programs.py"), *arguments)


def follow_the_guide(model, folder):
    """Run the guide's steps on a model of ours, as one program, since the imports are slow."""
    text = (ROOT / "docs/guides/embeddings.md").read_text()
    steps = ["import subprocess"]
    for note, kind, code, _ in BLOCK.findall(text):
        if "tests/loaders runs it" in note:
            shell = f"subprocess.run(['bash', '-euc', {code!r}], check=True)"
            steps.append(code if kind == "python" else shell)
    source = "\n".join(steps).replace("sentence-transformers/all-MiniLM-L6-v2", str(model))
    python("-c", source, folder=folder)
    assert any((folder / "fast-minilm").rglob("*.so"))


def test_each_loader_gives_the_same_with_and_without_the_kernels(tmp_path):
    host_isa()
    program("export", originals := tmp_path / "originals")
    for source in originals.iterdir():
        report = graphkiln.compile(source, bundle := tmp_path / source.name, measure=False)
        assert report.summary.verdict == "verified", report.summary.reason
        notes = pretrained.export(bundle, tmp_path / "exported" / source.name).notes
        assert not any("portable graph alone" in note for note in notes)
    results = json.loads(program("use", originals, tmp_path / "exported").splitlines()[-1])
    assert len(set(results["chat"]["original"])) > 6
    for name, ways in results.items():
        for way, result in ways.items():
            np.testing.assert_allclose(
                result, ways["original"], atol=1e-5, err_msg=f"{name}, {way}"
            )
    (profile,) = (tmp_path / "exported/keyed").glob("run*.json")
    assert '"Region_' in profile.read_text()
    (tmp_path / "guide").mkdir()
    follow_the_guide(originals / "embedder", tmp_path / "guide")
