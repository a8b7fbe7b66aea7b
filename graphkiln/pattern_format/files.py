"""Read patterns from JSON or YAML. Nothing in a file is ever run."""

import os
from pathlib import Path
from typing import Any

import yaml

from graphkiln.pattern_format import documents
from graphkiln.pattern_format.check import PatternFault, Place, parse
from graphkiln.pattern_format.data import Pattern, PatternFile


def load(path: str | os.PathLike[str]) -> tuple[Pattern, ...]:
    """Read a file of patterns, raising `invalid_options` with the line and the place of a fault."""
    return from_bytes(documents.read(Path(path), "patterns"), Path(path).name)


def from_bytes(content: bytes, name: str) -> tuple[Pattern, ...]:
    """Read the content of the file `name`."""

    data, tree = documents.parse(content, name)
    try:
        return parse(data)
    except PatternFault as fault:
        raise documents.fault(name, str(fault), _line(tree, fault.place)) from None


def _line(node: yaml.Node, place: Place) -> int:
    line: int = node.start_mark.line
    for key in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
            node = node.value[key]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                if name.value == key:
                    node, line = value, name.start_mark.line
    return line


def schema() -> dict[str, Any]:
    """The JSON Schema of a file of patterns."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema"
    } | PatternFile.model_json_schema()
