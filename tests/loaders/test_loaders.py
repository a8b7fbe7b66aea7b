"""From optimum's export to a compile, and back into optimum, sentence-transformers and genai."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.tools.exports import pretrained
from tests.backend.native.libraries import host_isa
from tests.needs import loaders_python
from tests.service.harness import environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def program(*arguments):
    command = [loaders_python(), "-P", Path(__file__).with_name("programs.py"), *arguments]
    variables = environment(PYTHONPATH=Path(__file__).parents[2], HF_HUB_OFFLINE="1")
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
