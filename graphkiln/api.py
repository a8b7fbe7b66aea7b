"""The public functions that run in this process."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from graphkiln.driver import pipeline
from graphkiln.files import output
from graphkiln.files.samples import Sample, pack
from graphkiln.ir import sources
from graphkiln.options import OnProgress, OptionValues
from graphkiln.report import Report, Verification
from graphkiln.runtime.manifest import MANIFEST
from graphkiln.verification.compare import Tolerance
from graphkiln.verification.pair import verify_pair


def compile(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    samples: Sequence[Sample] = (),
    on_progress: OnProgress | None = None,
    **options: Unpack[OptionValues],
) -> Report:
    """Compile a model here, without a service or a cache.

    Args:
        model: An ONNX file with any external data beside it, or a folder or zip that has one.
        out: A folder for the bundle, or a path ending in `.onnx` for the portable graph alone.
        samples: Inputs to verify on: `.npz` files, `name:file.npy`, `test_data_set` folders, or
            dictionaries of arrays. Without any, inputs are generated.
        on_progress: Called with each phase's name as it begins, 0 and None.
        **options: The fields of `Options`. `patterns` may also name files.

    Raises:
        GraphkilnError: With a `code` and a message that names the cause. Nothing is written.
    """
    parsed = output.options_for(Path(out), options)
    on_phase = None if on_progress is None else lambda phase: on_progress(phase, 0, None)
    with sources.opened(model) as source, tempfile.TemporaryDirectory() as scratch:
        packed = pack(samples, Path(scratch))
        with output.installed(Path(out), parsed, source) as folder:
            return pipeline.run(source, folder, parsed, packed, on_phase)


def verify(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    samples: Sequence[Sample] = (),
    num_tests: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Check that `b` can stand in for `a`. The result is true only if its verdict is `verified`.

    Args:
        a: The original model.
        b: Another model, or a bundle folder, whose session is then checked.
        samples: Inputs to compare on, as for `compile`.
        num_tests: How many inputs to generate; by default none if there are samples.
        rtol: The relative tolerance, in place of the default for each element type.
        atol: The absolute tolerance, in place of the one derived from the noise floor.
    """
    is_bundle = isinstance(b, str | os.PathLike) and Path(b, MANIFEST).exists()
    with (
        sources.opened(a) as original,
        contextlib.nullcontext(Path(b)) if is_bundle else sources.opened(b) as other,
        tempfile.TemporaryDirectory() as scratch,
    ):
        work, tolerance = Path(scratch), Tolerance(rtol, atol)
        return verify_pair(original, other, pack(samples, work), work, num_tests, tolerance)
