"""Read the JSON or YAML that people write: options and patterns. Nothing in it is ever run."""

import functools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from graphkiln.errors import Code, GraphkilnError, explaining_os, invalid_options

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


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would keep the last of two equal keys without a word."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


def read(path: Path, what: str) -> bytes:
    """Enough of a file of `what` to parse it, or to see that it is too large."""
    unreadable = f"cannot read the {what} in {str(path)!r}"
    with explaining_os(Code.INVALID_OPTIONS, unreadable), path.open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def fault(name: str, reason: str, line: int | None = None) -> GraphkilnError:
    """The error for the file `name`, whose lines are counted from 0."""
    where = name if line is None else f"{name}, line {line + 1}"
    return invalid_options(f"{where}: {reason}")


def _as_yaml(text: str) -> str:
    """Undo what editors and web pages add. Every line keeps its number."""
    text = re.sub(r"(?m)^[ \t]*(```|// ).*", "", text)
    text = re.sub(r"(?m)(^[- \xa0]+|:\xa0)", lambda gap: gap[0].replace("\xa0", " "), text)
    if text.lstrip()[:1] in "{[":  # JSON is YAML, but for its tabs.
        return text.replace("\t", " ")
    if re.search(r"(?m)^ +[^\s#]", text):  # Beside spaces, a tab's width would be a guess.
        return text
    return re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)


def parse(content: bytes, name: str) -> tuple[Any, yaml.Node]:
    """The data, and the tree that knows its lines."""
    refuse = functools.partial(fault, name)
    if len(content) > MAX_FILE_BYTES:
        raise refuse(f"such a file is at most {MAX_FILE_BYTES >> 10} KiB")
    try:
        loader = _Loader(_as_yaml(content.decode(json.detect_encoding(content))))
        tree = loader.get_single_node()
        data = tree and loader.construct_document(tree)
    except yaml.MarkedYAMLError as error:
        reason = ", ".join(filter(None, (error.context, error.problem)))
        raise refuse(reason, error.problem_mark.line if error.problem_mark else None) from None
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError):
        raise refuse("it is not JSON or YAML in UTF-8") from None
    if tree is None:
        raise refuse("it is empty")
    return data, tree
