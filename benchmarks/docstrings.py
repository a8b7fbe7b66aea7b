"""Tokenise docstrings of Python's standard library for minilm, in the exporters' environment.

python -m benchmarks.docstrings OUT.npz

The file has `queries` and `documents`: rows of token ids, padded with zeros.
"""

import ast
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.corpus import MINILM, REVISIONS

_QUERIES, _DOCUMENTS = 100, 1000
_MIN_WORDS, _MAX_TOKENS = 12, 64


def _docstrings() -> Iterator[str]:
    for file in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                words = (ast.get_docstring(node) or "").split()
                if len(words) >= _MIN_WORDS:
                    yield " ".join(words)


def write(out: Path) -> None:
    """A query is the first sentence of a docstring that is not among the documents."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    file = hf_hub_download(MINILM, "tokenizer.json", revision=REVISIONS[MINILM])
    tokenizer = Tokenizer.from_file(file)
    tokenizer.enable_truncation(_MAX_TOKENS)
    tokenizer.enable_padding(length=_MAX_TOKENS)
    texts = random.Random(0).sample(sorted(set(_docstrings())), _QUERIES + _DOCUMENTS)
    queries = [text.partition(". ")[0] for text in texts[:_QUERIES]]

    def ids(some: list[str]) -> np.ndarray:
        return np.array([each.ids for each in tokenizer.encode_batch(some)])

    np.savez(out, queries=ids(queries), documents=ids(texts[_QUERIES:]))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write(Path(sys.argv[1]))
