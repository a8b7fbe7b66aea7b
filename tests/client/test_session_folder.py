"""The temporary bundle of `Client.session`."""

import gc
import os
import sys
from pathlib import Path

import pytest

import graphkiln
from tests.graphs import normal, write


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_file_is_mapped_when_it_is_deleted(tmp_path, monkeypatch):
    """Windows would refuse to delete it."""
    text = "g (int64[n] x) => (float[n,256] y) { y = Gather(w, x) }"
    model = write(tmp_path / "m.onnx", text, w=normal(2048, 256))

    def compile_here(_, model, out, **__):
        graphkiln.compile(model, out, native=False, verify=False)

    def is_mapped(folder):
        return str(folder) in Path("/proc/self/maps").read_text()

    monkeypatch.setattr(graphkiln.Client, "compile", compile_here)
    with graphkiln.Client("http://127.0.0.1:1") as client:  # It is never called.
        session = client.session(model, target="cpu:generic")
    bundle, seen, unlink = Path(session._model_path).parents[1], [], os.unlink
    assert is_mapped(bundle)

    def watched(*arguments, **keywords):
        seen.append(is_mapped(bundle))
        unlink(*arguments, **keywords)

    monkeypatch.setattr("os.unlink", watched)
    del session
    gc.collect()
    assert (set(seen), bundle.exists()) == ({False}, False)
