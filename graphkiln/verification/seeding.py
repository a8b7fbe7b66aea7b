"""Give two models the same random numbers, by seeding their random operators alike."""

from pathlib import Path

import onnx_ir as ir

from graphkiln.ir import protos, walk
from graphkiln.ir.operators import is_random
from graphkiln.ir.protos import RANDOM_OPERATORS
from graphkiln.ir.read import read_proto

Seeds = dict[tuple[str, str], int]
"""The seed for each unseeded random node of the original, by its name and its output's name."""


def _unseeded(model: ir.Model) -> list[ir.Node]:
    return [n for n in walk.model_nodes(model) if is_random(n) and "seed" not in n.attributes]


def choose_seeds(model: ir.Model) -> Seeds:
    """A different seed for each random node, so that their numbers stay independent."""
    keys = ((node.name or "", node.outputs[0].name or "") for node in _unseeded(model))
    return {key: number for number, key in enumerate(keys, 1)}


def apply_seeds(model: ir.Model, seeds: Seeds) -> None:
    """Seed each random node like the original's that has its name, output or place in the order."""
    left, nodes = dict(seeds), _unseeded(model)
    for part in (0, 1, None):
        for node in nodes:
            own = node.name, node.outputs[0].name
            matches = (key for key in left if part is None or key[part] == own[part])
            if "seed" not in node.attributes and (key := next(matches, None)) is not None:
                seed = left.pop(key)
                is_int = node.op_type == "Dropout"
                node.attributes["seed"] = (
                    ir.AttrInt64("seed", seed) if is_int else ir.AttrFloat32("seed", float(seed))
                )


def count(path: Path) -> int:
    """How many nodes of the model at `path` can draw random numbers."""
    nodes = protos.nodes(read_proto(path))
    return sum(node.op_type in RANDOM_OPERATORS or node.op_type == "Dropout" for node in nodes)
