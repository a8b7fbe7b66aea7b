"""ONNX Runtime's sessions as a compile uses them: quiet, interruptible, and with one error type.

ONNX Runtime's own errors share no base class but `Exception`. Catching that further up would take
our bugs for a model that does not run, so it is caught here alone, closely round each call.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime as ort

from graphkiln.ir.tensors import Array
from graphkiln.runtime.chain import Chain, Part, open_segments
from graphkiln.runtime.manifest import Interface, SessionSpec
from graphkiln.runtime.opening import YIELDING, open_spec, session_options
from graphkiln.runtime.providers import CPU_PROVIDER

VERSION: str = ort.__version__

NO_PREPACKING = {"session.disable_prepacking": "1"}

T = TypeVar("T")

Feed = dict[str, Any]
"""A value for each input, by its name."""


class OrtError(Exception):
    """ONNX Runtime refuses a model, or fails to run it."""


@contextlib.contextmanager
def calling_ort() -> Iterator[None]:
    """Raise `OrtError` for whatever the calls into ONNX Runtime within this block raise."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise OrtError(str(error) or type(error).__name__) from error


def _interruptibly(call: Callable[[], T]) -> T:
    """Python handles signals between its own steps only, so `call` gets another thread.

    After Ctrl-C that is left behind, until ONNX Runtime notices the caller's request to stop.
    """
    thread = ThreadPoolExecutor(1)
    try:
        with calling_ort():
            return thread.submit(call).result()
    finally:
        thread.shutdown(wait=False)


class Session:
    """One session, or several that run as one. `borrowed` is what it reads but does not own."""

    def __init__(self, session: ort.InferenceSession | Chain, borrowed: object = None) -> None:
        self._session: Any = session
        self._borrowed = borrowed

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        """Compute the outputs `names`, or all of them, in such a way that Ctrl-C stops it."""
        options = ort.RunOptions()
        try:
            outputs: list[Any] = _interruptibly(lambda: self._session.run(names, feed, options))
        finally:
            options.terminate = True
        return outputs

    def run_directly(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        """As `run`, without the cost of a thread: for runs that are timed, or known to be short."""
        try:
            outputs: list[Any] = self._session.run(names, feed)
        except Exception:  # Entering the block costs as much as a small model's run.
            with calling_ort():
                raise
        return outputs

    def run_part(self, values: Mapping[str, Any]) -> Feed:
        """Run on those of `values` that it reads. They may have types that numpy lacks."""
        with calling_ort():
            part = Part("", self._session)
        chain = Chain([part], Interface(list(part.inputs), list(part.outputs)))
        feed = {name: values[name] for name in (*part.inputs, *part.defaults) if name in values}
        return dict(zip(part.outputs, Session(chain).run(None, feed), strict=True))

    @property
    def outputs(self) -> list[Any]:
        """The `name`, `type` and `shape` of each output."""
        return list(self._session.get_outputs())

    def nodes_on_cpu(self) -> set[str]:
        """For a session from `open_recording`: the nodes on the CPU, in subgraphs too, by name."""
        with calling_ort():
            groups = self._session.get_provider_graph_assignment_info()
            return {n.name for g in groups if g.ep_name == CPU_PROVIDER for n in g.get_nodes()}

    def end_profiling(self) -> Path:
        """For a session that profiles: write the profile, and return its path."""
        with calling_ort():
            return Path(self._session.end_profiling())


def open_session(
    folder: Path, spec: SessionSpec, graph: bytes | None = None, **options: object
) -> Session:
    """Open the graph of `spec`, or `graph` in its place. `options` are `SessionOptions` fields."""
    return _opened(folder, spec, graph, _quiet(spec, options))


def open_all(folder: Path, specs: Sequence[SessionSpec], interface: Interface) -> Session:
    """Open graphs that run one after another."""
    if len(specs) == 1:
        return open_session(folder, specs[0])
    return Session(_interruptibly(lambda: open_segments(folder, specs, interface, quiet=True)))


def open_plain(
    model: Path | bytes,
    threads: int | None = None,
    weights: Mapping[str, Array] = {},
    library: Path | None = None,
) -> Session:
    """Open a model on the CPU with ONNX Runtime's optimiser off: the meaning that we preserve.

    `weights` stand in for the constants of those names.
    """
    name, graph = ("", model) if isinstance(model, bytes) else (str(model), None)
    config = {"session.intra_op.allow_spinning": "0"}
    spec = SessionSpec(
        name, config=config, threads=threads, library=str(library) if library else None
    )
    options = _quiet(spec, {"enable_cpu_mem_arena": False})
    with calling_ort():
        values = {key: ort.OrtValue.ortvalue_from_numpy(array) for key, array in weights.items()}
        for key, value in values.items():
            options.add_initializer(key, value)
    return _opened(Path(), spec, graph, options, borrowed=values)


def open_default(
    model: Path, threads: int | None, providers: Sequence[str] = (CPU_PROVIDER,)
) -> Session:
    """What a user has without graphkiln. As ours, its threads leave the cores after each run."""
    options: list[dict[str, str]] = [{} for _ in providers]
    spec = SessionSpec(str(model), "ORT_ENABLE_ALL", list(providers), options, threads=threads)
    return open_session(Path(), spec)


def open_recording(folder: Path, spec: SessionSpec, graph: bytes | None = None) -> Session:
    """Open a session that records where it puts its nodes."""
    config = {"session.record_ep_graph_assignment_info": "1", **NO_PREPACKING}
    return open_session(folder, replace(spec.with_config(config), threads=1), graph)


def shape_of(value: object) -> list[int] | None:
    """The shape of a tensor that a session takes or gives; None for any other kind of value."""
    shape = value.shape() if isinstance(value, ort.OrtValue) else getattr(value, "shape", None)
    return None if shape is None else list(shape)


def _quiet(spec: SessionSpec, fields: Mapping[str, object]) -> ort.SessionOptions:
    """A compile's caller gets errors, not logs."""
    options = session_options(spec.with_config(YIELDING))
    for name, value in {"log_severity_level": 4, **fields}.items():
        setattr(options, name, value)
    return options


def _opened(
    folder: Path,
    spec: SessionSpec,
    graph: bytes | None,
    options: ort.SessionOptions,
    borrowed: object = None,
) -> Session:
    try:
        return _interruptibly(lambda: Session(open_spec(folder, spec, options, graph), borrowed))
    except KeyboardInterrupt:
        options.set_load_cancellation_flag(True)
        raise
