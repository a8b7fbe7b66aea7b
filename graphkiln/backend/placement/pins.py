"""Which nodes the `place` option means."""

import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import onnx
import onnx_ir as ir

from graphkiln.backend.placement.origins import Origin, Origins
from graphkiln.errors import GraphkilnError, invalid_options, suggest
from graphkiln.ir import walk
from graphkiln.targets.target import CPU, Target

_KINDS = ("name", "composite", "op")
"""Of two selectors for one node, the one of the earlier kind wins. Those with `*` come last."""


class Pin(NamedTuple):
    """One entry of `place`, as it applies to a node. The lowest rank wins."""

    rank: tuple[int, int]
    selector: str
    device: str


def _refuse(message: str) -> GraphkilnError:
    return invalid_options(f"place: {message}")


def check_devices(place: Mapping[str, str], target: Target) -> None:
    """Raise `invalid_options` for a device that the compile does not have."""
    for selector, device in place.items():
        if device not in (CPU, target.device, target.name):
            known = " or ".join(dict.fromkeys((target.device, CPU)))
            raise _refuse(f"{selector!r} cannot go to {device!r}: with this target it is {known}")


def resolve(
    place: Mapping[str, str], origins: Origins, original: ir.Graph, warnings: list[str]
) -> dict[str, Pin]:
    """The pin of each node of `origins` that has one. A composite has one for all of its nodes."""
    index = _index(origins, original)
    offers: defaultdict[str, list[Pin]] = defaultdict(list)
    for selector, device in place.items():
        matches = list(_matches(selector, index))
        if not matches:
            known = (label for labels in index.values() for label in labels)
            hint = suggest(selector, known, "give a node's name, an operator or a composite")
            raise _refuse(f"no node matches {selector!r}; {hint}")
        if not any(nodes for _, nodes in matches):
            warnings.append(f"place: what {selector!r} matches is optimised away")
        for rank, nodes in matches:
            for origin in nodes:
                offers[_unit(origin)].append(Pin(rank, selector, device.partition(":")[0]))
    pins: dict[str, Pin] = {}
    for name, origin in origins.nodes.items():
        inherited = pins.get(origin.parent.name) if origin.parent else None
        if ranked := sorted(offers.get(_unit(origin), ())):
            first = ranked[0]
            if rival := next(
                (p for p in ranked if p.rank == first.rank and p.device != first.device), None
            ):
                both = f"{first.selector!r} and {rival.selector!r}"
                raise _refuse(f"{both} put {_unit(origin)!r} on different devices")
            pins[name] = inherited if inherited and inherited.rank < first.rank else first
        elif inherited:
            pins[name] = inherited
    return pins


def selects(selector: str, nodes: Iterable[onnx.NodeProto]) -> bool:
    """Whether it means one of these nodes by its name or its operator."""
    index: Index = {kind: {} for kind in _KINDS}
    for node in nodes:
        index["name"][node.name or next(filter(None, node.output), "")] = []
        index["op"][node.op_type] = []
    return any(True for _ in _matches(selector, index))


def _unit(origin: Origin) -> str:
    return origin.call or origin.name


Index = dict[str, dict[str, list[Origin]]]


def _index(origins: Origins, original: ir.Graph) -> Index:
    """For each kind of selector, the nodes under each label."""
    index: Index = {kind: defaultdict(list) for kind in _KINDS}
    for origin in origins.nodes.values():
        for label in filter(None, (origin.name, origin.call)):
            index["name"][label].append(origin)
        index["op"][origin.operator].append(origin)
        if origin.composite is not None:
            index["composite"][origin.composite].append(origin)
    for node in walk.nodes(original):
        label = node.name or walk.first_output(node)
        if label not in origins.nodes:
            heirs = _heirs(node, origins)
            index["name"][label] += heirs
            index["op"][node.op_type] += heirs
    return index


def _heirs(node: ir.Node, origins: Origins) -> list[Origin]:
    """The nodes that do the work of one that rules have fused or rebuilt; none if it is removed."""
    heirs, pending, seen = [], [node], {node}
    while pending:
        producer = pending.pop()
        for value in producer.outputs:
            if (heir := origins.producer_of(value.name or "")) is None:
                consumers = [each for each in walk.consumers(value) if each not in seen]
                seen.update(consumers)
                pending += consumers
            elif heir.name != (producer.name or value.name) or heir.operator != producer.op_type:
                heirs.append(heir)
    return [] if node.op_type in ("Constant", "Identity") else heirs


def _matches(selector: str, index: Index) -> Iterator[tuple[tuple[int, int], list[Origin]]]:
    prefix, _, rest = selector.partition(":")
    kinds, text = ((prefix,), rest) if prefix in _KINDS and rest else (_KINDS, selector)
    exact = [kind for kind in kinds if text in index[kind]]
    # A node that is called `Conv` must not hide the operator, so every kind that has it counts.
    yield from (((_KINDS.index(kind), 0), index[kind][text]) for kind in exact)
    if "*" in text and not exact:
        pattern = "*".join(map(glob.escape, text.split("*")))
        for labels in (index[kind] for kind in kinds):
            found = (nodes for label, nodes in labels.items() if fnmatchcase(label, pattern))
            yield from (((len(_KINDS), -len(text.replace("*", ""))), nodes) for nodes in found)
