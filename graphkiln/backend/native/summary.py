"""Which nodes of a session are native, why the others are not, and where the time goes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphkiln.report import KernelRecord, Native, OtherNodes

_MADE_LATER = "it was made from nodes that graphkiln left to ONNX Runtime"


@dataclass
class Summary:
    """That of the graphs of one build."""

    by_name: dict[str, KernelRecord] = field(default_factory=dict)
    regions: list[int] = field(default_factory=list)
    """How many nodes each holds."""
    _others: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many nodes were left, by operator and reason."""
    _reasons: dict[str, str] = field(default_factory=dict)
    """By the names of those nodes."""

    def add_kernel(self, name: str, nodes: Sequence[ir.Node]) -> None:
        """Count one call of a kernel, which stands for `nodes`."""
        record = KernelRecord(name=name, operators=[node.op_type for node in nodes], nodes=0)
        self.by_name.setdefault(name, record).nodes += 1

    def add_other(self, node: ir.Node, reason: str) -> None:
        """Count a node that stays with ONNX Runtime."""
        self._others[node.op_type, reason] += 1
        self._reasons[node.name or ""] = reason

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


def _cost(record: KernelRecord | OtherNodes) -> tuple[float, int]:
    return -(record.share or 0), -record.nodes
