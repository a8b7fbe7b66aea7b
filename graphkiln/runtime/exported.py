"""The options with which other people's loaders get the native kernels of an exported folder."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort

from graphkiln.runtime import opening, optimisers
from graphkiln.runtime.manifest import Manifest, SessionSpec, invalid_bundle
from graphkiln.runtime.session import HostMismatchWarning, check_threads, entries_for_host

_DISABLED = "optimization.disable_specified_optimizers"


def session_options(
    folder: str | os.PathLike[str], *, threads: int | None = None
) -> ort.SessionOptions:
    """Options for all the graphs of a folder that `graphkiln export --pretrained` has written.

    On a host that its kernels are not for, this warns, and the options open the portable graphs.

    Args:
        folder: The exported folder.
        threads: Threads for each operator; by default as compiled, or else one for each core.
    """
    check_threads(threads)
    path = Path(folder)
    manifests = Manifest.read_all(path)
    if not manifests[0].is_pretrained:
        raise invalid_bundle(path, "these options are for a folder from `export --pretrained`")
    entries = [entry for each in manifests for entry in entries_for_host(each)[:1]]
    native = [spec for entry in entries for spec in entry.all_specs]
    if not (reasons := [reason for entry in entries for reason in entry.differences()]) and native:
        next(each for each in manifests if each.faster).check_files(path, native[:1])
        try:
            opening.register_library(path, native[0], options := _for_all(native, threads))
        except opening.HostError as error:
            reasons = [str(error)]
        else:
            return options
    if reasons:
        mismatch = f"the kernels in {str(path)!r} do not suit this host: {reasons[0]}"
        warnings.warn(f"{mismatch}. Using the portable graphs.", HostMismatchWarning, stacklevel=2)
    return _for_all([each.fallback for each in manifests], threads)


def _for_all(specs: list[SessionSpec], threads: int | None) -> ort.SessionOptions:
    """Only what each of them allows."""
    allowed = set.intersection(*(set(spec.allowed_optimizers or ()) for spec in specs))
    unexamined = optimisers.unexamined(ort.__version__) if allowed else None
    common = replace(
        specs[0] if unexamined is not None else specs[0].unoptimised(),
        config={key: value for spec in specs for key, value in spec.config.items()},
        threads=threads or specs[0].threads,
        enable_mem_reuse=all(spec.enable_mem_reuse for spec in specs),
    )
    if unexamined is not None:
        common = common.with_config(
            {_DISABLED: ";".join([*optimisers.others(allowed), *unexamined])}
        )
    # A loader runs its graphs in turn, and the threads of one must leave the cores to the next.
    return opening.session_options(common.with_config(opening.YIELDING if specs[1:] else {}))
