"""Rewrite a finished session graph so that its tensors stay within a budget."""

import functools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx

from graphkiln.analysis.observe import observe
from graphkiln.analysis.sizes import Sizes
from graphkiln.analysis.workload import Workload
from graphkiln.backend.memory import allocator, checkpoints
from graphkiln.backend.memory.program import program_of
from graphkiln.backend.memory.schedules import Flow, Schedule
from graphkiln.ir import protos
from graphkiln.ir.load import load
from graphkiln.report import BudgetRecord
from graphkiln.runtime.manifest import SessionSpec

AGAIN = "/again_"
"""Between a name and a number, in the names of repeated nodes and of their outputs."""


def fit(
    folder: Path, spec: SessionSpec, budget: int, workload: Workload, work: Path
) -> tuple[SessionSpec, BudgetRecord]:
    """Reorder and repeat the nodes of the graph that `spec` names. Raises `OverBudgetError`."""
    path = folder / spec.model
    model = load(path, work, as_written=True).model
    sizes = Sizes(model, workload.shapes, lambda: observe(folder, spec, workload.feed))
    flow = Flow(program_of(model.graph, sizes, sizes.likely_bytes, lambda _: ""))
    on_cpu = len(spec.providers) == 1  # A device has an allocator of its own.
    measure = functools.partial(allocator.footprint, flow) if on_cpu else flow.peak
    schedule, given = checkpoints.within(flow, budget, measure), list(range(len(flow.steps)))
    with protos.editing(path) as proto:
        _write(proto.graph, schedule)
    made = [value for node in model.graph for value in node.outputs if value.name]
    repeated = {index for index, count in Counter(schedule).items() if count > 1}
    again = {name for index in repeated for name in flow.steps[index].writes}
    kept = (name for index in sorted(repeated) for name in flow.steps[index].reads)
    record = BudgetRecord(
        session=spec.model,
        budget_bytes=budget,
        peak_bytes_before=measure(given),
        peak_bytes=measure(schedule),
        repeated_nodes=len(schedule) - len(given),
        extra_work=round(flow.work(schedule) / max(flow.work(given), 1) - 1, 4) if given else 0,
        checkpoints=[name for name in dict.fromkeys(kept) if name not in again],
        estimated_tensors=sum(not sizes.is_known(value) for value in made),
    )
    # The optimiser would merge the repeats again, and only this order follows the file. Pattern
    # and reuse each hold on to freed memory for a later tensor.
    steered = replace(
        spec,
        graph_optimization_level="ORT_DISABLE_ALL",
        execution_order="PRIORITY_BASED",
        enable_mem_pattern=False,
        enable_mem_reuse=False,
        # The end of the region is split only while twice the size of a request is left.
        reserve_bytes=on_cpu * (record.peak_bytes + 2 * max(flow.sizes.values(), default=0)),
    )
    return steered, record


def _write(graph: onnx.GraphProto, schedule: Schedule) -> None:
    taken = {name for node in graph.node for name in (node.name, *node.output)}
    types = {value.name: value.type for value in graph.value_info}
    latest: dict[str, str] = {}
    turns, nodes = Counter[int](), []
    for index in schedule:
        node = onnx.NodeProto()
        node.CopyFrom(graph.node[index])
        if turns[index]:
            names = [name for name in (node.name, *node.output) if name]
            while not taken.isdisjoint(f"{name}{AGAIN}{turns[index]}" for name in names):
                turns[index] += 1
            suffix = f"{AGAIN}{turns[index]}"
            node.name = node.name and node.name + suffix
            latest |= {name: name + suffix for name in node.output if name}
            for name in filter(types.__contains__, node.output):
                graph.value_info.add(name=latest[name], type=types[name])
        protos.rename(node, latest)
        turns[index] += 1
        nodes.append(node)
    protos.keep_nodes(graph, nodes)
