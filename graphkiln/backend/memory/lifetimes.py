"""When each tensor lives, and which tensors share a buffer."""

from dataclasses import dataclass, field

from graphkiln.backend.memory.program import Program, Step
from graphkiln.targets.target import CPU


@dataclass(eq=False)
class Buffer:
    """Bytes that are in use from the step `first` to the step `last`, both included."""

    size: int
    first: int
    last: int
    may_overwrite: bool = True
    tensors: "list[Tensor]" = field(default_factory=list)


@dataclass(eq=False)
class Tensor:
    """A tensor on one device. It has no buffer if its size is unknown or it is not ours."""

    name: str
    device: str
    size: int | None
    first: int
    last: int
    buffer: Buffer | None = None
    view_of: str | None = None
    overwrites: str | None = None
    copied_from: str | None = None
    crosses: bool = False
    """Whether it is on another device too."""


def lifetimes(program: Program) -> list[Tensor]:
    """Every tensor that steps make, and its copies on other devices, in order.

    The model's inputs and weights are not ours to place or to change. Outputs live beyond the last
    step, and so are never written over.
    """
    homes = {name: step.device for step in program.steps for name in step.writes}
    tensors: dict[tuple[str, str], Tensor] = {}
    for now, step in enumerate(program.steps):
        for name in step.reads:
            home = homes.get(name, CPU)
            if home != step.device and not step.is_measuring and (name, step.device) not in tensors:
                copy = Tensor(name, step.device, program.sizes[name], now, now, copied_from=home)
                tensors[name, step.device], copy.crosses = copy, True
                if name in homes:
                    tensors[name, home].last, tensors[name, home].crosses = now, True
            elif read := tensors.get((name, step.device)) or tensors.get((name, home)):
                read.last = now
        for name in step.writes:
            tensors[name, step.device] = Tensor(name, step.device, program.sizes[name], now, now)
    for name in program.outputs & homes.keys():
        tensors[name, homes[name]].last = len(program.steps)
    for tensor in tensors.values():
        _house(tensor, program.steps[tensor.first], tensors)
    return list(tensors.values())


def _house(tensor: Tensor, step: Step, tensors: dict[tuple[str, str], Tensor]) -> None:
    """Give `tensor` a buffer. All that are made before it have theirs."""
    buffer = None
    if tensor.copied_from is None and step.view_of is not None:
        tensor.view_of = step.view_of
        source = tensors.get((step.view_of, step.device))
        if source is None or (buffer := source.buffer) is None:
            return
    elif tensor.copied_from is None:
        for name in step.may_overwrite:
            free = source.buffer if (source := tensors.get((name, step.device))) else None
            if free is not None and free.may_overwrite and free.last == tensor.first:
                buffer, tensor.overwrites = free, name
                break
    if buffer is None:
        if tensor.size is None:
            return
        buffer = Buffer(tensor.size, tensor.first, tensor.last)
    tensor.buffer = buffer
    buffer.tensors.append(tensor)
    buffer.last = max(buffer.last, tensor.last)
    buffer.may_overwrite &= not tensor.crosses
