"""Compile with a stand-in timer, so that no test depends on the machine's speed."""

import shutil
import tempfile
from pathlib import Path

from graphkiln.driver import pipeline
from graphkiln.files.samples import pack
from graphkiln.options import Options


def compile_with(timer, model, out, samples=(), earlier=None, **options):
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        files = pack(samples, Path(scratch))
        return pipeline.compiled(
            model, out, Options.parse(options), files, earlier=earlier, timer=timer
        ).report
