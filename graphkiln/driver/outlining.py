"""The two phases that make local functions: users' patterns, and fusion groups."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.fact import is_static, of_input
from graphkiln.analysis.sizes import bytes_of
from graphkiln.fusion.groups import find_groups
from graphkiln.ir import composites, walk
from graphkiln.ir.inline import is_ours
from graphkiln.ir.validate import callers_first
from graphkiln.pattern_format.data import Pattern
from graphkiln.patterns.search import Findings, Search
from graphkiln.report import CallRecord, Fusion, GroupRecord, NearMiss, PatternRecord
from graphkiln.rewrite.outline import Outliner, in_order

Shapes = Mapping[str, Sequence[int]]


def _scopes(main: Facts) -> list[Facts]:
    """All that is known in the main graph, and in each function that is not ours."""
    scopes = [main]
    main.infer_graph(main.root)
    for function in callers_first(main.model):
        if not is_ours(function):
            scopes.append(Facts.of_function(function, scopes))
            scopes[-1].infer_graph(function.graph)
    return scopes


def outline_patterns(model: ir.Model, patterns: Sequence[Pattern]) -> list[PatternRecord]:
    """Make a composite of each match."""
    search, outliner = Search(_scopes(Facts.of_model(model))), Outliner(model)
    return [_outline_matches(found, outliner) for found in [*map(search.find, patterns)]]


def _outline_matches(found: Findings, outliner: Outliner) -> PatternRecord:
    record = PatternRecord(name=found.pattern.name, refused=found.refused)
    for match in found.matches:
        nodes = in_order(match.root, match.nodes)
        operators = [node.op_type for node in nodes]
        tags = {composites.COMPOSITE: record.name, composites.MATCHED: "_".join([*operators, ""])}
        call = outliner.outline(match.facts.root, nodes, record.name, tags, match.parameters)
        record.matches.append(
            CallRecord(
                function=call.op_type, operators=operators, output=call.outputs[0].name or ""
            )
        )
    if not found.matches and (miss := found.nearest) is not None:
        output = miss.root.outputs[0].name or ""
        record.nearest_miss = NearMiss(output=output, operators=miss.operators, reason=miss.reason)
    elif not found.matches:
        reason = "outside composites and groups, the graph has no operator that it can end in"
        record.nearest_miss = NearMiss(output=None, operators=0, reason=reason)
    return record


def outline_groups(model: ir.Model, max_size: int, shapes: Shapes) -> Fusion:
    """Make a function of each fusion group. Bytes are counted for inputs of `shapes`."""
    scopes, outliner = _scopes(Facts.of_model(model)), Outliner(model)
    assumed = _assumed_shapes(model.graph, shapes)
    sized_scopes = _scopes(Facts.of_model(model, assumed)) if assumed else scopes
    fusion = Fusion(input_shapes=assumed)
    for facts, sized in zip(scopes, sized_scopes, strict=True):
        for graph in list(walk.graphs(facts.root)):
            for kind, members in find_groups(graph, facts, max_size):
                nodes = in_order(members[-1], set(members))
                sizes = [
                    bytes_of(sized.of(v)) for node in nodes[:-1] for v in node.outputs if v.name
                ]
                operators = [node.op_type for node in nodes]
                call = outliner.outline(facts.root, nodes, "_".join(["fused", *operators]))
                group = GroupRecord(
                    function=call.op_type,
                    operators=operators,
                    output=call.outputs[0].name or "",
                    kind=kind.name.lower().replace("_", "-"),
                    hidden_bytes=sum(filter(None, sizes)),
                )
                fusion.groups.append(group)
                fusion.hidden_tensors += len(sizes)
                fusion.hidden_bytes += group.hidden_bytes
                fusion.uncounted_tensors += sizes.count(None)
    return fusion


def _assumed_shapes(graph: ir.Graph, given: Shapes) -> dict[str, list[int]]:
    """The shape of each input that has none that is fixed: as given, or else 1 for a free axis."""
    assumed = {}
    for value in graph.inputs:
        name, declared = value.name or "", of_input(value).shape
        if not is_static(declared) and name in given:
            assumed[name] = list(given[name])
        elif not is_static(declared) and declared is not None:
            assumed[name] = [size if isinstance(size, int) else 1 for size in declared]
    return assumed
