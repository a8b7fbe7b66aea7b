"""The memory plan, as the report has it."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from graphkiln.analysis.sizes import Sizes, likely_shape
from graphkiln.analysis.workload import Workload
from graphkiln.backend.memory import arena
from graphkiln.backend.memory.lifetimes import Buffer, Tensor, lifetimes
from graphkiln.backend.memory.program import Program, program_of
from graphkiln.ir import walk
from graphkiln.report import ArenaRecord, Memory, TensorRecord


def plan(
    graph: ir.Graph,
    sizes: Sizes,
    workload: Workload,
    device_of: Callable[[ir.Node], str],
    origins: Mapping[str, str],
) -> Memory:
    """Plan an arena for each device. `origins` has each tensor's name in the original."""
    program = program_of(graph, sizes, sizes.known_bytes, device_of)
    tensors = lifetimes(program)
    offsets: dict[Buffer | None, int] = {}
    arenas = [
        _arena(
            device, [each for each in tensors if each.device == device], program, offsets, origins
        )
        for device in dict.fromkeys(each.device for each in tensors)
    ]
    values = {value.name: value for value in walk.defined(graph)}

    def record(tensor: Tensor) -> TensorRecord:
        fact = sizes.facts.of(values[tensor.name])
        return TensorRecord(
            name=tensor.name,
            origin=origins.get(tensor.name, tensor.name),
            device=tensor.device,
            dtype=fact.dtype.name.lower() if fact.dtype else None,
            shape=None if tensor.size is None else list(likely_shape(fact)),
            bytes=tensor.size,
            first=tensor.first,
            last=tensor.last,
            offset=offsets.get(tensor.buffer),
            view_of=tensor.view_of,
            overwrites=tensor.overwrites,
            copied_from=tensor.copied_from,
        )

    unknown = (origins.get(each.name, each.name) for each in tensors if each.size is None)
    return Memory(
        input_shapes=workload.shapes,
        peak_bytes=sum(each.bytes for each in arenas),
        lower_bound_bytes=sum(each.lower_bound_bytes for each in arenas),
        unshared_bytes=sum(each.size or 0 for each in tensors),
        unknown=list(dict.fromkeys(unknown)),
        unplanned=[s.name for s, n in zip(program.steps, graph, strict=True) if walk.subgraphs(n)],
        arenas=arenas,
        steps=[step.name for step in program.steps],
        tensors=list(map(record, tensors)),
    )


def _arena(
    device: str,
    tensors: list[Tensor],
    program: Program,
    offsets: dict[Buffer | None, int],
    origins: Mapping[str, str],
) -> ArenaRecord:
    buffers = list(dict.fromkeys(each.buffer for each in tensors if each.buffer is not None))
    live = arena.live_bytes([(b.size, b.first, b.last) for b in buffers], len(program.steps))
    peak = live.index(max(live))
    placed = arena.place(buffers, live[peak])
    offsets.update(zip(buffers, placed, strict=True))
    at_peak = sorted((b for b in buffers if b.first <= peak <= b.last), key=lambda b: -b.size)
    occupants = ([t.name for t in buffer.tensors if t.first <= peak][-1] for buffer in at_peak)
    return ArenaRecord(
        device=device,
        bytes=arena.extent(buffers, placed),
        lower_bound_bytes=live[peak],
        peak_step=peak,
        peak_tensors=[origins.get(name, name) for name in occupants],
        live_bytes=live,
    )
