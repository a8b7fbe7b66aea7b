"""Read patterns from JSON or YAML. Nothing in a file is ever run."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from graphkiln.errors import Code, GraphkilnError
from graphkiln.patterns.check import PatternFault, Place, parse
from graphkiln.patterns.data import Pattern, PatternFile

MAX_FILE_BYTES = 256 << 10

_BOOL, _FLOAT = "tag:yaml.org,2002:bool", "tag:yaml.org,2002:float"


class _Loader(yaml.SafeLoader):
    """Reads scalars as JSON does (`1e-5` is a number, `on` a name), and keys only once."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        letter: [entry for entry in entries if entry[0] != _BOOL or letter in "tTfF"]
        for letter, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_scalar(self, node: Any) -> Any:
        """JSON escapes a rare character as two halves, which YAML leaves apart."""
        return (
            str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")
        )

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # A few of them can stand for gigabytes.
            problem = "aliases are not read; refer to a node by its name"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                problem = f"{key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


_Loader.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def load(path: str | os.PathLike[str]) -> tuple[Pattern, ...]:
    """Read a file of patterns, raising `invalid_options` with the line and the place of a fault."""
    try:
        with Path(path).open("rb") as file:
            return from_bytes(file.read(MAX_FILE_BYTES + 1), Path(path).name)
    except OSError as error:
        message = f"cannot read the patterns in {os.fspath(path)!r}: {error.strerror}"
        raise GraphkilnError(Code.INVALID_OPTIONS, message) from None


def from_bytes(content: bytes, name: str) -> tuple[Pattern, ...]:
    """Read the content of the file `name`."""

    def refuse(reason: str, line: int | None = None) -> GraphkilnError:
        where = name if line is None else f"{name}, line {line + 1}"
        return GraphkilnError(Code.INVALID_OPTIONS, f"{where}: {reason}")

    if len(content) > MAX_FILE_BYTES:
        raise refuse(f"a file of patterns is at most {MAX_FILE_BYTES >> 10} KiB")
    try:
        text = content.decode(json.detect_encoding(content))
        # JSON is YAML, but for its tabs.
        loader = _Loader(text.replace("\t", " ") if text.lstrip()[:1] in "{[" else text)
        tree = loader.get_single_node()
        data = tree and loader.construct_document(tree)
    except yaml.MarkedYAMLError as error:
        reason = ", ".join(filter(None, (error.context, error.problem)))
        raise refuse(reason, error.problem_mark.line if error.problem_mark else None) from None
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError):
        raise refuse("it is not JSON or YAML in UTF-8") from None
    if tree is None:
        raise refuse("it is empty")
    try:
        return parse(data)
    except PatternFault as fault:
        raise refuse(str(fault), _line(tree, fault.place)) from None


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
