"""Immediate post-dominators: for each node, the first one that all paths from it go through.

They form a tree, in which a node's parent is the lowest common ancestor of its consumers. Each node
also keeps one longer jump up the tree (Myers, 1983), so that finding an ancestor takes logarithmic
time, however long the graph's skip connections are.
"""

from collections.abc import Collection, Sequence


def post_dominators(consumers: Sequence[Collection[int]]) -> list[int]:
    """Nodes are numbered in order. `len(consumers)` is the graph's end, which may be one."""
    end = len(consumers)
    parent, jump, depth = [end] * (end + 1), [end] * (end + 1), [0] * (end + 1)

    def meet(a: int, b: int) -> int:
        if depth[a] < depth[b]:
            a, b = b, a
        while depth[a] > depth[b]:
            a = jump[a] if depth[jump[a]] >= depth[b] else parent[a]
        while a != b:
            a, b = (jump[a], jump[b]) if jump[a] != jump[b] else (parent[a], parent[b])
        return a

    for node in reversed(range(end)):
        above, *others = consumers[node] or [end]
        for other in others:
            above = meet(above, other)
        parent[node], depth[node], far = above, depth[above] + 1, jump[above]
        is_even = depth[above] - depth[far] == depth[far] - depth[jump[far]]
        jump[node] = jump[far] if is_even else above
    return parent[:end]
