"""Run a session so that Ctrl-C stops it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnxruntime as ort

from graphkiln.runtime.chain import Chain, Part
from graphkiln.runtime.manifest import Interface


class Interruptible:
    """Python handles signals between its own steps only, so the model runs on another thread."""

    def __init__(self, session: ort.InferenceSession | Chain) -> None:
        self._session = session

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        """Compute the outputs `names`, or all of them."""
        options = ort.RunOptions()
        with ThreadPoolExecutor(1) as thread:
            try:
                outputs: list[Any] = thread.submit(self._session.run, names, feed, options).result()
            finally:
                options.terminate = True
        return outputs


def run_part(session: ort.InferenceSession, values: Mapping[str, Any]) -> dict[str, Any]:
    """Run a session on those of `values` that it reads. They may have types that numpy lacks."""
    part = Part("", session)
    chain = Chain([part], Interface(list(part.inputs), list(part.outputs)))
    feed = {name: values[name] for name in (*part.inputs, *part.defaults) if name in values}
    return dict(zip(part.outputs, Interruptible(chain).run(None, feed), strict=True))
