"""Give each graph of a folder the samples and the options that are about it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from graphkiln.backend.placement import pins
from graphkiln.errors import GraphkilnError, invalid_options
from graphkiln.files.samples import NUMBERED, invalid_sample
from graphkiln.ir import protos
from graphkiln.ir.read import read_proto
from graphkiln.options import Options
from graphkiln.verification.samples import keys_of, read_npz


@dataclass(frozen=True)
class Portion:
    """What one graph is compiled with."""

    options: Options
    numbered: Mapping[int, Path]
    """Its samples, by their numbers among all."""

    @property
    def samples(self) -> list[Path]:
        """In order."""
        return list(self.numbered.values())

    @contextlib.contextmanager
    def naming(self, graph: str) -> Iterator[None]:
        """Have an error name the graph, and a sample by the number that the user knows."""
        try:
            yield
        except GraphkilnError as error:
            known = {str(own): number for own, number in enumerate(self.numbered, 1)}
            text = NUMBERED.sub(lambda m: f"sample {known.get(m[1], m[1])}", error.message)
            text = text if text.startswith(graph) else f"{graph}: {text}"
            raise GraphkilnError(error.code, text) from None


def share_out(
    paths: Mapping[str, Path], options: Options, samples: Sequence[Path]
) -> dict[str, Portion]:
    """Raises for a sample or an option that suits no graph."""
    models = {name: read_proto(path) for name, path in paths.items()}
    graphs = {name: model.graph for name, model in models.items()}
    owners = [_owners(graphs, path, number) for number, path in enumerate(samples, 1)]
    own = {name: _own_options(graph, options) for name, graph in graphs.items()}
    for option in own[next(iter(own))]:
        for entry in getattr(options, option):
            if not any(entry in each[option] for each in own.values()):
                fault = f"no graph of the folder has {entry!r}" if entry else "a shape needs a name"
                raise invalid_options(f"{option}: {fault}")
    for selector, device in options.place.items():
        takers = [n for n, model in models.items() if pins.selects(selector, protos.nodes(model))]
        # One that means no node may mean a composite, which only the compile finds.
        for name in takers or models:
            own[name].setdefault("place", {})[selector] = device
    return {
        name: Portion(
            options.model_copy(update={"place": {}} | own[name]),
            {number: path for number, path in enumerate(samples, 1) if name in owners[number - 1]},
        )
        for name in graphs
    }


def _owners(graphs: Mapping[str, onnx.GraphProto], sample: Path, number: int) -> list[str]:
    """Of the graphs that the sample has all inputs for, those that take the most and fit best."""
    keys, inputs = set(keys_of(sample, number)), {n: _required(g) for n, g in graphs.items()}
    if not (counts := {name: len(own) for name, own in inputs.items() if own <= keys}):
        nearest = max(inputs, key=lambda name: len(inputs[name] & keys))
        reason = (
            f"no graph has all its inputs in it; {nearest} lacks {min(inputs[nearest] - keys)!r}"
        )
        raise invalid_sample(number, reason)
    takers = [name for name, count in counts.items() if count == max(counts.values())]
    if len(takers) == 1:
        return takers
    shapes = {key: array.shape for key, array in read_npz(sample, number).items()}
    fixed = {name: _sizes_matched(graphs[name], shapes) for name in takers}
    return [name for name in takers if fixed[name] == max(fixed.values())]


def _sizes_matched(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]]) -> int:
    """How many fixed sizes of its inputs the sample has; or -1 if it does not fit."""
    count = 0
    for value in graph.input:
        if value.name in shapes and value.type.tensor_type.HasField("shape"):
            sizes, given = (
                [d.dim_value for d in value.type.tensor_type.shape.dim],
                shapes[value.name],
            )
            fixed = [own == size for own, size in zip(sizes, given, strict=False) if own > 0]
            if len(sizes) != len(given) or not all(fixed):
                return -1
            count += len(fixed)
    return count


def _required(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input if not value.type.HasField("optional_type")}
    return names - {tensor.name for tensor in graph.initializer}


def _own_options(graph: onnx.GraphProto, options: Options) -> dict[str, Any]:
    """Those that name tensors, less the entries for other graphs."""
    inputs, outputs = ({value.name for value in ends} for ends in (graph.input, graph.output))
    tensors: Collection[str] = {*inputs, *(name for node in graph.node for name in node.output)}
    return {
        "input_shapes": {n: s for n, s in options.input_shapes.items() if n in inputs},
        "test_shapes": {n: s for n, s in options.test_shapes.items() if n in inputs},
        "keep": tuple(name for name in options.keep if name in tensors),
        "error_metric": tuple(
            e for e in options.error_metric if e.rpartition(":")[0] in {"", *outputs}
        ),
    }
