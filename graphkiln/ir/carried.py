"""Which of a folder's other files go along with its graphs, into the bundle and to a service.

The folder may be somebody's working directory, so a file is taken only if there is reason to think
that a loader reads it.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from graphkiln import paths
from graphkiln.ir.external import data_files

CONFIGURATIONS = frozenset({"config.json", "genai_config.json", "model_index.json", "modules.json"})
"""One of these at the top makes a folder more than its graph."""

_TOKENIZER = r"tokenizer.*\.(json|model|txt)|vocab.*\.(json|txt)|merges\.txt|.*\.(spm|tiktoken)"
_KNOWN = re.compile(
    rf"{_TOKENIZER}|(.*_)?config(_sentence_transformers)?\.json|.*\.(jinja|onnx\.json)"
    r"|(special_tokens_map|added_tokens|normalizer|modules|model_index|chat_template)\.json"
    r"|(spiece|sentencepiece.*|bpe)\.model|(labels|tokens|classes)\.(txt|json)"
    r"|(readme|licen[cs]e|notice)(\.md|\.txt)?",
    re.IGNORECASE,
)
_PRIVATE = re.compile(
    r"credential|secret|passw|^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx)$", re.IGNORECASE
)
_WEIGHTS = re.compile(
    r"\.(safetensors|pt|pth|pt2|ckpt|h5|keras|tflite|gguf|msgpack|ot|ort|mlmodel)(\.index\.json)?$"
    r"|^(pytorch_model|openvino_model|diffusion_pytorch_model|saved_model)",
    re.IGNORECASE,
)
# Graphs that are no parts, their weights, and samples.
_NEVER = re.compile(r"\.(onnx([._]data(_\d+)?)?|np[yz]|zip)$", re.IGNORECASE)
# A layer of sentence-transformers, such as `2_Dense`, which may have weights of its own.
_LAYER = re.compile(r"\d+_\w+")
_MAX_BYTES = 128 << 20
_MAX_FILES = 1000
_SHOWN = 5


def choose(
    files: Sequence[Path], root: Path, graphs: Sequence[Path]
) -> tuple[list[Path], list[str]]:
    """Those to take; and warnings for the others, unless they are the model in another form."""
    own = {*graphs, *(graph.parent / place for graph in graphs for place in data_files(graph))}
    beside = {root, *(graph.parent for graph in graphs)}
    open_to_all = beside if _is_of_a_model(files, root) else set()
    carried, left = list[Path](), dict[str, list[Path]]()
    for file in files:
        is_near = file.parent in beside or file.parent.parent == root
        is_of_layer = file.parent.parent == root and _LAYER.fullmatch(file.parent.name)
        if file in own or _NEVER.search(file.name):
            continue
        if _WEIGHTS.search(file.name) and not is_of_layer:
            continue
        if _PRIVATE.search(file.name):
            reason: str | None = "may be private"
        elif is_of_layer or file.parent in open_to_all or (is_near and _KNOWN.fullmatch(file.name)):
            reason = _obstacle(file, root)
        else:
            reason = "not known as a model's file"
        if reason is None and len(carried) == _MAX_FILES:
            reason = f"after the first {_MAX_FILES}"
        (carried if reason is None else left.setdefault(reason, [])).append(file)
    return carried, [f"not in the bundle ({why}): {listed(f, root)}" for why, f in left.items()]


def listed(files: Sequence[Path], root: Path) -> str:
    """The first few, for a message."""
    shown = ", ".join(repr(file.relative_to(root).as_posix()) for file in files[:_SHOWN])
    return shown + f" and {len(files) - _SHOWN} more" * (len(files) > _SHOWN)


def _is_of_a_model(files: Sequence[Path], root: Path) -> bool:
    """Any program may have a `config.json`."""
    names = {file.name for file in files if file.parent == root}
    if names & CONFIGURATIONS - {"config.json"} or any(re.fullmatch(_TOKENIZER, n) for n in names):
        return True
    if (root / "config.json") in files and _obstacle(root / "config.json", root) is None:
        with contextlib.suppress(OSError):
            return b'"model_type"' in (root / "config.json").read_bytes()
    return False


def _obstacle(file: Path, root: Path) -> str | None:
    if paths.find_fault([file.relative_to(root).as_posix()]):
        return "a name that not every system takes"
    real, home = Path(os.path.realpath(file)), root.resolve()
    if real.is_relative_to(home):
        parts = real.relative_to(home).parts
        is_own = not any(part.startswith(".") or _PRIVATE.search(part) for part in parts)
    else:  # A hub's download cache has `snapshots/REVISION/` and `blobs/` side by side.
        is_own = real.parent.name == "blobs" and home.is_relative_to(real.parents[1] / "snapshots")
    if not (is_own and os.path.isfile(real)):  # noqa: PTH113
        return "no plain file, or a link to a hidden one or out of the folder"
    return f"over {_MAX_BYTES >> 20} MiB" if real.stat().st_size > _MAX_BYTES else None
