"""The kernel of two matmuls with a Softmax between them.

Heads that have the same keys and values, as in grouped-query attention, are given to the library as
one head with the rows of them all. It then reads those keys and values once.
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphkiln.backend.native import loops, vectors
from graphkiln.backend.native.builder import DeclinedError, Position
from graphkiln.backend.native.elements import Elements
from graphkiln.backend.native.index import ONE, ZERO, Index, Indices, product
from graphkiln.backend.native.matmuls import (
    Matmul,
    Writer,
    add_nodes,
    write_operand,
    write_prologue,
)
from graphkiln.backend.native.prefetching import prefetcher
from graphkiln.backend.native.reduced.formats import Site
from graphkiln.backend.native.reduced.schemes import ATTENTION
from graphkiln.backend.native.vectors import Vector

_MOST_HEADS = 256


def write_attention(
    elements: Elements, scores: Matmul, mix: Matmul, nodes: Sequence[ir.Node], *, is_guarded: bool
) -> None:
    """Write the kernel of `mix`, whose left operand is the softmax of `scores`."""
    add_nodes(elements, nodes)
    scoring, mixing, builder = Writer(elements, scores), Writer(elements, mix), elements.builder
    (*batch, own_rows, columns), keys = mixing.shape, mixing.depth
    if elements.tensors.shape(mix.node.inputs[0]) != scoring.shape:
        raise DeclinedError("its guard is broadcast")
    group = _group_size(scoring, mixing, nodes)
    rows = own_rows * group
    if group > 1:
        batch[-1] = builder.divide(batch[-1], Index.of(group))

    def locate(at: Position) -> Indices:
        if group == 1:
            return mixing.locate(at)
        *outer, shared = builder.unflatten(at.batch, tuple(batch))
        member, row = builder.unflatten(at.row, (Index.of(group), own_rows))
        return *outer, shared * group + member, row, at.column

    def score(batch: Index, row: Index, key: Index) -> Indices:
        return mixing.operand_index(0, locate(Position(batch, row, ZERO)), key)

    def query(at: Position) -> Vector:
        return scoring.operand(0, score(at.batch, at.row, ZERO), at.column)

    def key(at: Position) -> Vector:
        return scoring.operand(1, score(at.batch, ZERO, at.column), at.row)

    def value(at: Position) -> Vector:
        return mixing.operand(1, locate(at._replace(row=ZERO)), at.row)

    adjust = None
    if scores.epilogue or scores.node.op_type == "Gemm":
        adjust = write_prologue(
            elements, "scores", rows, keys, lambda at: scoring.finished(at, score(*at))
        )
    epilogue = mixing.epilogue(rows, locate)
    formats = elements.formats(Site.at(ATTENTION, mix.node))
    builder.run(
        "ReducedAttention" if formats else "Attention",
        batches=product(batch),
        rows=rows,
        depth=scoring.depth,
        keys=keys,
        columns=columns,
        **write_operand(elements, "query", rows, scoring.depth, query, prefetches=True),
        **write_operand(elements, "key", scoring.depth, keys, key, prefetches=True),
        **write_operand(elements, "value", keys, columns, value, prefetches=True),
        scores=adjust,
        is_guarded=is_guarded,
        **formats,
        epilogue=epilogue,
        prefetch_epilogue=prefetcher(epilogue),
    )


def _group_size(scoring: Writer, mixing: Writer, nodes: Sequence[ir.Node]) -> int:
    """How many neighbouring heads have the same keys and values."""
    heads = mixing.shape[-3].constant if len(mixing.shape) > 2 else None
    is_broadcast = mixing.tensors.shape(mixing.node.inputs[1])[-3:-2] in ((), (ONE,))
    is_repeated = is_broadcast or any(node.op_type in ("Expand", "Tile") for node in nodes)
    if not heads or heads > _MOST_HEADS or not is_repeated:
        return 1
    sizes = (size for size in range(heads, 1, -1) if heads % size == 0)
    return next((size for size in sizes if _is_shared(scoring, mixing, size)), 1)


def _is_shared(scoring: Writer, mixing: Writer, group: int) -> bool:
    """Write the code for a key and a value, and see whether it uses the head's place in a group."""
    builder, size = mixing.builder, Index.of(group)
    *batch, heads, _, columns = mixing.shape
    with builder.function("probe") as probe, builder.loop(ZERO, size, size) as member:
        groups = (*batch, builder.divide(heads, size))
        *outer, shared = builder.unflatten(Index.of(builder.of_block("batch")), groups)
        head = *outer, shared * group + member
        with builder.block(mixing.depth, scoring.depth) as at:
            score = mixing.operand_index(0, (*head, ZERO, ZERO), at.row)
            vectors.store(*builder.in_tile(at), scoring.operand(1, score, at.column))
        with builder.block(mixing.depth, columns) as at:
            vectors.store(*builder.in_tile(at), mixing.operand(1, (*head, ZERO, at.column), at.row))
    loop = probe.body[-1]
    assert isinstance(loop, loops.Loop)
    return loop.variable not in loops.prune(loop.body)
