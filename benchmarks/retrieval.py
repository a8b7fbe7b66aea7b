"""What an error means for a task: how many of a search's top ten documents stay the same."""

import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.race import Candidate, Feed, in_new_process, open_candidate
from benchmarks.workspace import ROOT, Workspace
from graphkiln.ir.load import load
from graphkiln.verification.reference import Reference

MODEL = "minilm"
_TOP, _BATCH = 10, 20


class Retrieval(NamedTuple):
    """How one candidate did on real text. The errors are of the worst batch."""

    l2: float
    cosine: float
    agreement: float


def retrieve(workspace: Workspace, candidates: Mapping[str, Candidate]) -> dict[str, Retrieval]:
    """Each candidate embeds both the queries and the documents."""
    texts = workspace.model(MODEL).with_name("docstrings.npz")
    if not texts.exists():
        command = [workspace.exporters() / "python", "-m", "benchmarks.docstrings", texts]
        subprocess.run(command, check=True, cwd=ROOT)
    return in_new_process(_retrieve, workspace.model(MODEL), candidates, texts)


def agreement(expected: np.ndarray, actual: np.ndarray) -> float:
    """Of scores by query and document: the share of the top ten that both have."""
    tops = (np.argsort(-scores)[:, :_TOP] for scores in (expected, actual))
    return float(np.mean([np.isin(a, b) for a, b in zip(*tops, strict=True)]))


def _batches(ids: np.ndarray) -> list[Feed]:
    """Texts of like length go together, padded to the longest."""
    ids, feeds = ids[np.argsort(np.count_nonzero(ids, axis=1), kind="stable")], []
    for start in range(0, len(ids), _BATCH):
        rows = ids[start : start + _BATCH]
        rows = np.ascontiguousarray(rows[:, rows.any(0)])
        mask = (rows != 0).astype(np.int64)
        feeds.append({"input_ids": rows, "attention_mask": mask, "token_type_ids": 0 * mask})
    return feeds


def _retrieve(model: Path, candidates: Mapping[str, Candidate], path: Path) -> dict[str, Retrieval]:
    texts = dict(np.load(path))
    feeds = _batches(texts["queries"]) + _batches(texts["documents"])

    def scored(candidate: Candidate) -> tuple[np.ndarray, dict[int, list[np.ndarray]]]:
        session = open_candidate(candidate, 1)
        runs = {test: session.run(None, feed) for test, feed in enumerate(feeds)}
        masks = (feed["attention_mask"][..., None] for feed in feeds)
        sums = np.concatenate([(runs[test][0] * mask).sum(1) for test, mask in enumerate(masks)])
        units = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        queries, documents = np.split(units, [len(texts["queries"])])
        return queries @ documents.T, runs

    expected, results = scored(model)[0], {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        reference = Reference(load(model, work), work, feeds, {}, tests=0, metrics=["cosine"])
        for name, candidate in candidates.items():
            scores, runs = scored(candidate)
            l2 = max(reference.error(*run) for run in runs.items())
            results[name] = Retrieval(l2, reference.error_over(runs), agreement(expected, scores))
    return results
