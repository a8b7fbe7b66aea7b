"""Open a model with cuts at inner tensors.

At a cut, the tensor that the model computes is an output, and its consumers read an input in its
place. Two models that are cut alike, and given the same values, cannot drift apart.
"""

import functools
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from graphkiln.ir import protos, regions
from graphkiln.ir.load import load
from graphkiln.ir.save import save
from graphkiln.ir.tensors import Array
from graphkiln.ort.session import Feed, Session, open_session
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.verification.running import Outputs, Runnable

Cuts = Mapping[str, np.dtype[Any] | None]
"""The tensors to cut at, with their types. One without a type only becomes an output."""


class Subject(Protocol):
    """A model that can be cut."""

    @property
    def tensors(self) -> Collection[str]:
        """The names of those that the nodes of its main graph make."""

    def open_cut(self, cuts: Cuts) -> Runnable:
        """Open it with those cuts."""


def given(name: str) -> str:
    """The input that stands for a tensor that is cut."""
    return f"graphkiln/given/{name}"


def cut(model: onnx.ModelProto, cuts: Cuts) -> None:
    """Make those of the cuts that the main graph has."""
    graph = model.graph
    inputs = {name: given(name) for name, dtype in cuts.items() if dtype is not None}
    read, made = set[str](), set[str]()
    for node in graph.node:
        own = list(node.output)
        made.update(own)
        if reads := inputs.keys() & protos.reads(node):
            protos.rename(node, {name: inputs[name] for name in reads})
            node.output[:] = own
            read |= reads
    declared = {value.name: value for value in graph.value_info}
    for name in sorted(read):
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(cuts[name]))
        graph.input.append(onnx.helper.make_tensor_value_info(inputs[name], element, None))
    for name in sorted((made & cuts.keys()) - {value.name for value in graph.output}):
        graph.output.append(declared.get(name) or onnx.ValueInfoProto(name=name))


class ModelFile:
    """A model that runs as `open_file` opens it."""

    def __init__(
        self, path: Path, work: Path, open_file: Callable[[Path, Mapping[str, Array]], Runnable]
    ) -> None:
        self._path, self._work, self._open_file = path, work, open_file

    @functools.cached_property
    def _copy(self) -> Path:
        """It has its weights in a file of their own, which all its cut forms share."""
        copy = Path(tempfile.mkdtemp(dir=self._work)) / "whole.onnx"
        save(load(self._path, self._work).model, copy, external=True)
        return copy

    @functools.cached_property
    def tensors(self) -> Collection[str]:
        """The names of those that the nodes of its main graph make."""
        return _made_in(protos.read_graph(self._copy))

    def open_cut(self, cuts: Cuts, weights: Mapping[str, Array] = {}) -> Runnable:
        """Open it with those cuts. `weights` stand in for the constants of those names."""
        cut(model := protos.read_graph(self._copy), cuts)
        (path := self._copy.with_name("cut.onnx")).write_bytes(model.SerializeToString())
        return self._open_file(path, weights)


@dataclass(frozen=True)
class SavedSession:
    """The graphs of a session, which run one after another."""

    folder: Path
    specs: Sequence[SessionSpec]
    join: Callable[[onnx.ModelProto], object] | None = None
    """What made its regions. They are taken apart to be cut, and are then made again."""

    @functools.cached_property
    def _models(self) -> list[onnx.ModelProto]:
        return [regions.read_expanded(self.folder / spec.model) for spec in self.specs]

    @functools.cached_property
    def tensors(self) -> Collection[str]:
        """The names of those that have not been fused away."""
        return {name for model in self._models for name in _made_in(model)}

    def open_cut(self, cuts: Cuts) -> Runnable:
        """Open it with those cuts, and with its own kernels and options."""
        sessions = []
        for spec, whole in zip(self.specs, self._models, strict=True):
            (model := onnx.ModelProto()).CopyFrom(whole)
            cut(model, cuts)
            if self.join is not None:
                self.join(model)
            sessions.append(open_session(self.folder, spec, model.SerializeToString()))
        return _InTurn(sessions)


@dataclass(frozen=True)
class _InTurn:
    sessions: Sequence[Session]

    def run(self, names: Sequence[str], feed: Feed) -> Outputs:
        values = dict(feed)
        for session in self.sessions:
            values |= session.run_part(values)
        return [values[name] for name in names]


def _made_in(model: onnx.ModelProto) -> set[str]:
    return {name for node in model.graph.node if node.op_type != "Constant" for name in node.output}
