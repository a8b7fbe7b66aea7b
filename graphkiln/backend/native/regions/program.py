"""Write the steps of a region as `c/region.h` reads them.

Each tensor has a slot of the frame from the step that makes it to the last that reads it, which
releases it. The library then frees its buffer, or lets an elementwise kernel write over it.

    SkipUnless c   the then branch   Skip   the else branch   Skip 0
        `------------------------------|---^                  ^
                                       `----------------------'

Both branches of an If write its outputs' slots. Its last step releases what they have captured.
"""

import heapq
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from graphkiln.backend.native.regions.operations import Input, Operation
from graphkiln.ir import protos
from graphkiln.ir.regions import BRANCHES, Program

_LEFT_OUT = -1


@dataclass
class _Step:
    name: str
    inputs: list[int]
    outputs: list[int] = field(default_factory=list)
    parameters: list[int] = field(default_factory=list)
    releases: list[int] = field(default_factory=list)


def write_program(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[str],
    outputs: Sequence[str],
    operation_of: Callable[[onnx.NodeProto], Operation | None],
) -> Program:
    """The steps that do the work of `nodes`. `operation_of` has none for an If."""
    writer = _Writer(inputs, len(outputs), operation_of)
    writer.write(nodes, {name: slot for slot, name in enumerate(outputs)})
    lists = (each for s in writer.steps for each in (s.inputs, s.outputs, s.parameters, s.releases))
    numbers = [int(number) for each in lists for number in (len(each), *each)]
    return Program(" ".join(step.name for step in writer.steps), numbers, writer.owners)


class _Writer:
    def __init__(
        self,
        inputs: Sequence[str],
        output_count: int,
        operation_of: Callable[[onnx.NodeProto], Operation | None],
    ) -> None:
        self.steps: list[_Step] = []
        self.owners: list[int] = []
        self._numbers, self._owner = itertools.count(), 0
        self._operation_of = operation_of
        self._operands = {name: -2 - index for index, name in enumerate(inputs)} | {"": _LEFT_OUT}
        self._free: list[int] = []
        self._slot_count = output_count

    def write(self, nodes: Sequence[onnx.NodeProto], results: Mapping[str, int]) -> None:
        """Write one graph's nodes. `results` has the slots of those tensors that outlive them."""
        own = {name for node in nodes for name in node.output} - results.keys()
        uses = [[*protos.reads(node), *node.output] for node in nodes]
        last = {name: index for index, names in enumerate(uses) for name in names if name in own}
        for index, node in enumerate(nodes):
            self._owner = next(self._numbers)
            outputs = [results[n] if n in results else self._take() for n in node.output]
            if (operation := self._operation_of(node)) is None:
                step = self._write_if(node, outputs)
            else:
                step = self._write_operation(operation, outputs)
            self._operands.update(zip(node.output, outputs, strict=True))
            spent = (name for name in dict.fromkeys(uses[index]) if last.get(name) == index)
            step.releases += (self._operands[name] for name in spent)
            for slot in step.releases:
                heapq.heappush(self._free, slot)

    def _take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._slot_count += 1
        return self._slot_count - 1

    def _add(self, step: _Step) -> _Step:
        self.steps.append(step)
        self.owners.append(self._owner)
        return step

    def _write_operation(self, operation: Operation, outputs: list[int]) -> _Step:
        step = _Step(operation.name, [], outputs, operation.parameters)

        def operand(given: Input) -> int:
            if isinstance(given, str):
                return self._operands[given]
            step.releases += self._add(_Step("List", [], [self._take()], given)).outputs
            return step.releases[-1]

        step.inputs = list(map(operand, operation.inputs))
        return self._add(step)

    def _write_if(self, node: onnx.NodeProto, outputs: list[int]) -> _Step:
        branches = {each.name: each.g for each in node.attribute}
        jump = self._add(_Step("SkipUnless", [self._operands[node.input[0]]]))
        for name in BRANCHES:
            start = len(self.steps)
            self._write_branch(branches[name], outputs)
            jump.parameters = [len(self.steps) - start + (name == BRANCHES[0])]
            jump = self._add(_Step("Skip", [], parameters=[0]))
        return jump

    def _write_branch(self, branch: onnx.GraphProto, outputs: list[int]) -> None:
        made = {name for node in branch.node for name in node.output}
        given = [(value.name, slot) for value, slot in zip(branch.output, outputs, strict=True)]
        results = {name: slot for name, slot in given if name in made}
        owner = self._owner
        self.write(branch.node, results)
        self._owner = owner
        for name, slot in given:
            if results.get(name) != slot:
                self._add(_Step("Identity", [self._operands[name]], [slot]))
