"""Save the inputs of an application's runs, as samples for a compile."""

import hashlib
import io
import os
import tempfile
import threading
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import onnxruntime as ort

from graphkiln.errors import Code, explaining_os, invalid_options

S = TypeVar("S")


def record(
    session: S, folder: str | os.PathLike[str], *, max_samples: int = 16, max_bytes: int = 256 << 20
) -> S:
    """Return a stand-in for `session` that saves the inputs of its runs in `folder`.

    Each run that succeeds becomes one `.npz` file, unless the folder has those inputs already. The
    files hold your users' data, so only their owner can read them.

    Args:
        session: An `onnxruntime.InferenceSession`, or what `load_session` returns.
        folder: What to give to `--sample`. It is made if need be, and nothing in it is replaced.
        max_samples: The most samples for this session's inputs, with those of earlier recordings.
        max_bytes: The most that they may take. A run that would pass this is not saved.
    """
    for name, limit in {"max_samples": max_samples, "max_bytes": max_bytes}.items():
        if not isinstance(limit, int) or limit < 1:
            raise invalid_options(f"{name} must be 1 or more, not {limit!r}")
    with explaining_os(Code.INVALID_OUTPUT, f"cannot record into {os.fspath(folder)!r}"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    return cast(S, _Recorder(session, Path(folder).absolute(), max_samples, max_bytes))


class _Recorder:
    """A file is named by a digest of the declared inputs, its number, and one of its content."""

    def __init__(self, session: Any, folder: Path, max_samples: int, max_bytes: int) -> None:
        self._recorded, self._folder, self._lock = session, folder, threading.Lock()
        self._max_samples, self._max_bytes, self._is_done = max_samples, max_bytes, False
        inputs = repr([(each.name, each.type, each.shape) for each in session.get_inputs()])
        self._prefix = f"sample-{hashlib.sha256(inputs.encode()).hexdigest()[:6]}"

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_recorded"), name)

    def run(
        self, output_names: Any, input_feed: Mapping[str, Any], *more: Any, **named: Any
    ) -> Any:
        """As the session's."""
        outputs = self._recorded.run(output_names, input_feed, *more, **named)
        self._note(input_feed)
        return outputs

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Mapping[str, Any], *more: Any, **named: Any
    ) -> Any:
        """As the session's."""
        feed = input_dict_ort_values
        outputs = self._recorded.run_with_ort_values(output_names, feed, *more, **named)
        self._note(feed)
        return outputs

    def _note(self, feed: Mapping[str, Any]) -> None:
        """The application's run must not fail for the sake of a sample."""
        if self._is_done:
            return
        with self._lock:
            try:
                self._save({name: _as_array(name, value) for name, value in sorted(feed.items())})
            except (OSError, ValueError, RuntimeError) as error:
                self._is_done = True
                warnings.warn(f"graphkiln.record has stopped: {error}", stacklevel=3)

    def _save(self, arrays: Mapping[str, Any]) -> None:
        saved = list(self._folder.glob(f"{self._prefix}-*.npz"))
        room = self._max_bytes - sum(path.stat().st_size for path in saved)
        self._is_done = len(saved) >= self._max_samples
        if self._is_done or sum(array.nbytes for array in arrays.values()) > room:
            return
        content = _npz_bytes(arrays)
        ending = f"{hashlib.sha256(content).hexdigest()[:12]}.npz"
        if len(content) > room or any(path.name.endswith(ending) for path in saved):
            return
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".", delete=False) as file:
            try:
                file.write(content)
                file.close()
                Path(file.name).replace(self._folder / f"{self._prefix}-{len(saved) + 1}-{ending}")
            finally:
                Path(file.name).unlink(missing_ok=True)


def _npz_bytes(arrays: Mapping[str, Any]) -> bytes:
    """An `.npz` file. Equal arrays give equal bytes, and a name may be any text."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    return buffer.getvalue()


def _as_array(name: str, value: Any) -> Any:
    is_sequence = isinstance(value, list) and any(isinstance(each, np.ndarray) for each in value)
    if is_sequence or isinstance(value, dict) or value is None:
        raise ValueError(f"input {name!r} is not a tensor, and a sample holds only tensors")
    array = np.asarray(value.numpy() if isinstance(value, ort.OrtValue) else value)
    return array.astype(str) if array.dtype.hasobject else array
