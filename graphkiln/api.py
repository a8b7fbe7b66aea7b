"""The public functions that run in this process."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from graphkiln.driver import folders
from graphkiln.files import output
from graphkiln.files.samples import Sample, pack
from graphkiln.ir import limits
from graphkiln.options import OnProgress, Options, OptionValues
from graphkiln.report import Report, Verification
from graphkiln.runtime.manifest import MANIFEST
from graphkiln.scratch import scratch_folder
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
        model: An ONNX file with any external data beside it, or a folder or zip. All the
            graphs of a folder go into one bundle, with its configuration and its tokenizer.
        out: A folder for the bundle, or a path ending in `.onnx` for the portable graph alone.
        samples: Inputs to verify on: `.npz`, `.npy` or JSON files, folders of those,
            `test_data_set` folders, or dictionaries of arrays. They add to generated inputs.
        on_progress: Called with each phase's name as it begins, 0 and None.
        **options: The fields of `Options`. `patterns` may also name files.

    Raises:
        GraphkilnError: With a `code` and a message that names the cause. Nothing is written.
    """
    parsed = output.options_for(Path(out), options)
    on_phase = None if on_progress is None else lambda phase: on_progress(phase, 0, None)
    with (
        limits.admitted_whole(model, parsed.input_shapes, parsed.test_shapes) as source,
        scratch_folder() as scratch,
    ):
        packed = pack(samples, scratch, *source.graphs.values())
        with packed.naming(), output.installed(Path(out), parsed, source.first) as folder:
            return folders.run(source, folder, parsed, packed, on_phase)


def verify(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    samples: Sequence[Sample] = (),
    num_tests: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    error_metric: Sequence[str] = (),
) -> Verification:
    """Check that `b` can stand in for `a`.

    The result is true only if its verdict is `verified`, or `approximate` within `max_error`.

    Args:
        a: The original model.
        b: Another model, or a bundle folder, whose session is then checked. Of a bundle of
            several graphs, that is the one that is named as `a` is.
        samples: Inputs to compare on, as for `compile`.
        num_tests: How many inputs to generate, in place of as many as the model calls for.
        rtol: The relative tolerance, in place of the default for each element type.
        atol: The absolute tolerance, in place of the one derived from the noise floor.
        max_error: The error to allow in any output, in place of the tolerances. It is measured
            on the samples, or on generated inputs if there are none.
        error_metric: How it is measured, as for `compile`.
    """
    budget = Options.parse({"max_error": max_error, "error_metric": error_metric})
    is_bundle = isinstance(b, str | os.PathLike) and Path(b, MANIFEST).exists()
    with (
        limits.admitted(a) as original,
        contextlib.nullcontext(Path(b)) if is_bundle else limits.admitted(b) as other,
        scratch_folder() as scratch,
    ):
        work, tolerance = scratch, Tolerance(rtol, atol)
        packed = pack(samples, work, original)
        with packed.naming():
            result = verify_pair(
                original, other, packed, work, num_tests, tolerance=tolerance, budget=budget
            )
    result.reason = result.reason and packed.named(result.reason)
    return result
