"""Run sessions one after another as if they were one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from graphkiln.runtime.manifest import Interface, SessionSpec
from graphkiln.runtime.opening import YIELDING, open_spec, session_options
from graphkiln.runtime.providers import MEMORY_KINDS

_NUMBERS = ("bool", "float16", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_NUMPY_TYPES = {f"tensor({name})": name for name in _NUMBERS}
_NUMPY_TYPES |= {"tensor(float)": "float32", "tensor(double)": "float64"}


@dataclass
class Part:
    """A segment or an operator, and its session."""

    name: str
    session: ort.InferenceSession
    kept_on_device: dict[str, int] = field(default_factory=dict)
    """The outputs that a later part reads where they are, with the number of their device."""

    def __post_init__(self) -> None:
        session = self.session
        self._kind = MEMORY_KINDS.get(session.get_providers()[0])
        self.inputs = {arg.name: arg for arg in session.get_inputs()}
        self.defaults = {arg.name: arg for arg in session.get_overridable_initializers()}
        self.outputs = {arg.name: arg for arg in session.get_outputs()}
        types = {arg.type for arg in (*self.inputs.values(), *self.outputs.values())}
        can_bind = all(each.startswith("tensor(") and "string" not in each for each in types)
        # Plain `run` passes arrays by reference too, but only of types that numpy has.
        self._binds = can_bind and (self._kind is not None or not types <= _NUMPY_TYPES.keys())
        self.device_inputs = self._on_device(self.inputs, session.get_input_memory_infos())
        self.device_outputs = self._on_device(self.outputs, session.get_output_memory_infos())

    def _on_device(self, names: Collection[str], places: Sequence[Any]) -> dict[str, int]:
        if self._kind is None or not self._binds:
            return {}
        return {
            name: place.device_id
            for name, place in zip(names, places, strict=True)
            if place.name != "Cpu" and "Pinned" not in place.name
        }

    def run(self, values: Mapping[str, Any], options: ort.RunOptions | None) -> list[Any]:
        """Compute all outputs from those of `values` that it reads."""
        feed = {
            name: values[name] if name in self.device_inputs else _on_host(values[name])
            for name in (*self.inputs, *self.defaults)
            if values.get(name) is not None
        }
        if not self._binds:
            return list(self.session.run(list(self.outputs), feed, options))
        binding = self.session.io_binding()
        for name, value in feed.items():
            if isinstance(value, ort.OrtValue):
                binding.bind_ortvalue_input(name, value)
            else:
                declared = (self.inputs.get(name) or self.defaults[name]).type
                dtype = None if isinstance(value, np.ndarray) else _NUMPY_TYPES.get(declared)
                array = np.require(value, dtype, "C")
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        for name in self.outputs:
            kind = self._kind if name in self.kept_on_device else "cpu"
            binding.bind_output(name, kind, self.kept_on_device.get(name, 0))
        self.session.run_with_iobinding(binding, options)
        # Outputs keep their binding alive, which would keep every tensor before them.
        binding.clear_binding_inputs()
        return [
            value if name in self.kept_on_device else _on_host(value)
            for name, value in zip(self.outputs, binding.get_outputs(), strict=True)
        ]


def _on_host(value: Any) -> Any:
    """An array for a tensor of ONNX Runtime's. Only one that is on a device is copied."""
    if isinstance(value, ort.OrtValue) and value.data_type() in _NUMPY_TYPES:
        return value.numpy()
    return value


class Chain:
    """Has `run`, `get_inputs` and `get_outputs` as an `onnxruntime.InferenceSession` has them."""

    def __init__(self, parts: Sequence[Part], interface: Interface) -> None:
        self._parts = parts
        inputs = {name: arg for part in parts for name, arg in part.inputs.items()}
        self._made = {name: arg for part in parts for name, arg in part.outputs.items()}
        self._inputs = [inputs[name] for name in interface.inputs]
        self._outputs = [self._made[name] for name in interface.outputs]
        self._accepted = {*interface.inputs, *(name for part in parts for name in part.defaults)}
        wanted_on_device = {name for part in parts for name in part.device_inputs}
        self._last_use: dict[str, Part] = {}
        for part in parts:
            self._last_use |= dict.fromkeys((*part.inputs, *part.outputs), part)
            part.kept_on_device = {
                name: device
                for name, device in part.device_outputs.items()
                if name in wanted_on_device
            }

    def get_inputs(self) -> list[Any]:
        """The name, type and shape of each input."""
        return list(self._inputs)

    def get_outputs(self) -> list[Any]:
        """The name, type and shape of each output."""
        return list(self._outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> list[Any]:
        """Compute the named outputs, or all. Any tensor that a part hands on may be named."""
        names = output_names or [arg.name for arg in self._outputs]
        if unknown := [name for name in names if name not in self._made]:
            raise ValueError(f"there is no output {unknown[0]!r}")
        results = dict.fromkeys(names)
        for _, made in self._run_parts(input_feed, run_options):
            results |= {name: _on_host(made[name]) for name in made if name in results}
        return [results[name] for name in names]

    def steps(self, input_feed: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Run one part at a time, and yield its name and its outputs."""
        for part, made in self._run_parts(input_feed, None):
            yield part.name, {name: _on_host(value) for name, value in made.items()}

    def _run_parts(
        self, feed: Mapping[str, Any], options: ort.RunOptions | None
    ) -> Iterator[tuple[Part, dict[str, Any]]]:
        required = [arg.name for arg in self._inputs if not arg.type.startswith("optional")]
        if missing := [name for name in required if feed.get(name) is None]:
            raise ValueError(f"required inputs are missing from the feed: {missing}")
        if unknown := [name for name in feed if name not in self._accepted]:
            raise ValueError(f"there is no input {unknown[0]!r}")
        values = dict(feed)
        for part in self._parts:
            try:
                made = dict(zip(part.outputs, part.run(values, options), strict=True))
            except Exception as error:  # ONNX Runtime's errors share no base class.
                error.add_note(f"It happened in {part.name!r}.")
                raise
            values |= made
            for name in (*part.inputs, *part.outputs):
                if self._last_use[name] is part and name not in feed:
                    values.pop(name, None)
            yield part, made
            made.clear()


def part_options(spec: SessionSpec) -> ort.SessionOptions:
    """The options of a session that takes turns with others."""
    options = session_options(spec.with_config(YIELDING))
    options.enable_cpu_mem_arena = False  # It would keep what one part has freed from the next.
    return options


def open_segments(
    folder: Path, specs: Sequence[SessionSpec], interface: Interface, *, quiet: bool = False
) -> Chain:
    """Open the graphs of `specs`, which are in dependency order."""
    parts = []
    for spec in specs:
        options = part_options(spec)
        if quiet:
            options.log_severity_level = 4
        parts.append(Part(spec.model, open_spec(folder, spec, options)))
    return Chain(parts, interface)
