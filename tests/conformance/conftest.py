"""`pytest tests/conformance --hypothesis-profile=long` tries far more graphs and larger cases."""

import hashlib
import shutil

import pytest
from hypothesis import settings

from graphkiln.backend.native import toolchain
from tests.conformance.length import LONG_EXAMPLES

settings.register_profile("long", max_examples=LONG_EXAMPLES)


@pytest.fixture(autouse=True)
def each_library_is_built_once(monkeypatch, tmp_path_factory):
    """A trap is compiled in many ways, most of which give the same C."""
    (kept := tmp_path_factory.getbasetemp() / "libraries").mkdir(exist_ok=True)
    build = toolchain.build_library

    def remembered(code, isa, folder, flags=()):
        path = kept / f"{hashlib.sha256(f'{isa}{flags}{code}'.encode()).hexdigest()}.so"
        if not path.exists():
            shutil.copyfile(build(code, isa, folder, flags), path)
        return path

    monkeypatch.setattr(toolchain, "build_library", remembered)
