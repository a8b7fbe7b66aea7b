"""The local functions that we make, composites and fusion groups, as they are stored in a model."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

DOMAIN = "ai.graphkiln"
FUNCTIONS_IR_VERSION = 8

COMPOSITE = "Composite"
"""In a composite's metadata: the name of its pattern."""
MATCHED = "PartitionedFromPattern"
"""In a composite's metadata: its operators, each followed by an underscore, as TVM has it."""
FORMER_IR_VERSION = "graphkiln.ir_version"
"""In a function's metadata: the model's IR version before functions raised it."""
_LABELS = "graphkiln.nodes"


class Label(NamedTuple):
    """What tells a node from the same one in another call of its function."""

    name: str
    outputs: list[str]
    doc_string: str
    metadata: dict[str, str]


def keep_labels(call: ir.Node, nodes: Sequence[ir.Node]) -> None:
    """Note the labels of `nodes` on the call that stands for them."""
    labels = [
        Label(n.name or "", [v.name or "" for v in n.outputs], n.doc_string or "", n.metadata_props)
        for n in nodes
    ]
    call.metadata_props[_LABELS] = json.dumps(labels, separators=(",", ":"))


def kept_labels(call: ir.Node, nodes: Sequence[ir.Node]) -> dict[ir.Node, Label]:
    """The label of each of the function's `nodes`; none if another tool has changed either."""
    try:
        labels = [Label(*each) for each in json.loads(call.metadata_props.get(_LABELS, ""))]
        for label, node in zip(labels, nodes, strict=True):
            texts = [label.name, *label.outputs, label.doc_string, *label.metadata.values()]
            "".join(texts).encode()
            if len(label.outputs) != len(node.outputs):
                return {}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}
    return dict(zip(nodes, labels, strict=True))
