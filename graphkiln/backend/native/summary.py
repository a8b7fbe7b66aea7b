"""Which nodes of a session are native, why the others are not, and where the time goes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx
import onnx_ir as ir

from graphkiln.ir import regions
from graphkiln.report import KernelRecord, Native, OtherNodes

_MADE_LATER = "it was made from nodes that graphkiln left to ONNX Runtime"
# A report is read whole, by the page too.
_MAX_SOURCE_CHARACTERS = 1 << 20


class Home(NamedTuple):
    """Where the session computes a tensor."""

    kernel: str | None = None
    region: int | None = None


@dataclass
class Summary:
    """That of the graphs of one build."""

    by_name: dict[str, KernelRecord] = field(default_factory=dict)
    regions: list[int] = field(default_factory=list)
    """How many nodes each holds."""
    _others: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many nodes were left, by operator and reason."""
    _reasons: dict[str | None, str] = field(default_factory=dict)
    """By the names of those nodes, or else of their first outputs."""
    _makers: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    """By each tensor's name: its kernel if it has one, and what its node in the session gives."""

    def add_kernel(self, name: str, nodes: Sequence[ir.Node], output: str) -> None:
        """Count one call of a kernel, which stands for `nodes` and gives the tensor `output`."""
        self._makers |= {v.name: (name, output) for node in nodes for v in node.outputs if v.name}
        record = KernelRecord(name=name, operators=[node.op_type for node in nodes], nodes=0)
        self.by_name.setdefault(name, record).nodes += 1

    def add_other(self, node: ir.Node, reason: str) -> None:
        """Count a node that stays with ONNX Runtime."""
        self._others[node.op_type, reason] += 1
        self._reasons[node.name or node.outputs[0].name] = reason
        for name in filter(None, (value.name for value in node.outputs)):
            # A change of layout gives a kernel's result its own name back.
            self._makers.setdefault(name, (None, name))

    def homes(self, sessions: Iterable[onnx.ModelProto]) -> dict[str, Home]:
        """For each tensor of the graphs that the kernels were chosen in."""
        held = (made for session in sessions for made in regions.tensors_made(session))
        numbers = {name: number for number, made in enumerate(held) for name in made}
        return {
            name: Home(kernel, numbers.get(output))
            for name, (kernel, output) in self._makers.items()
        }

    def label(self, operator: str) -> str:
        """What a profile calls an operator of the session."""
        return f"native {operator.partition('_')[0]}" if operator in self.by_name else operator

    def record(self, profile: Mapping[tuple[str, str], float]) -> Native:
        """For the report. `profile` has the time of the session's nodes, if that was measured."""
        kernels = {name: each.model_copy() for name, each in self.by_name.items()}
        others: dict[tuple[str, str], OtherNodes] = {}
        # Lowering and ONNX Runtime rename the nodes that they change.
        usual = {operator: why for (operator, why), _ in reversed(self._others.most_common())}
        for (node, operator), share in profile.items():
            record: KernelRecord | OtherNodes | None = kernels.get(operator)
            if record is None:
                reason = self._reasons.get(node) or usual.get(operator, _MADE_LATER)
                fresh = OtherNodes(operator=operator, nodes=0, reason=reason)
                record = others.setdefault((operator, reason), fresh)
                record.nodes += 1
            record.share = (record.share or 0) + share
        listed = [OtherNodes(operator=o, nodes=n, reason=r) for (o, r), n in self._others.items()]
        native = Native(
            share=round(sum(each.share or 0 for each in kernels.values()), 4) if profile else None,
            kernels=sorted(kernels.values(), key=_cost),
            regions=sorted(self.regions, reverse=True),
            others=sorted(others.values() if profile else listed, key=_cost),
        )
        records: list[KernelRecord | OtherNodes] = [*native.kernels, *native.others]
        for each in records:
            each.share = each.share and round(each.share, 4)
        return native


def add_sources(native: Native, sources: Mapping[str, str]) -> None:
    """Give the kernels their C, the costliest first, while there is room."""
    room = _MAX_SOURCE_CHARACTERS
    for kernel in native.kernels:
        if (source := sources.get(kernel.name)) is not None and len(source) <= room:
            kernel.source, room = source, room - len(source)


def _cost(record: KernelRecord | OtherNodes) -> tuple[float, int]:
    return -(record.share or 0), -record.nodes
