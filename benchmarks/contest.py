"""Race one model's sessions in lower precision against its peers, on inputs that none has seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.compiling import compile_verified
from benchmarks.corpus import redrawn
from benchmarks.machine import features
from benchmarks.peers import QUANTISERS, quantised
from benchmarks.race import Candidate, OpenVINO, Results, Trial, race
from benchmarks.workspace import Workspace
from graphkiln.tools.inspection import read_report

_OPENVINO = "OpenVINO bf16"
# Where the CPU has no bf16, OpenVINO computes in float32.
PEERS = (_OPENVINO, *QUANTISERS) if "bf16" in features() else QUANTISERS
_ROUNDS, _SECONDS = 9, 3
# The least and the most that `--max-error` is given for a peer's error.
_BUDGETS = 1e-7, 0.99


def label(budget: float) -> str:
    """The name in a race of the session that was compiled with this budget."""
    return f"--max-error {budget:.3g}"


@dataclass
class Contest:
    """The candidates of one model, and how they did."""

    candidates: dict[str, Candidate] = field(default_factory=dict)
    search_seconds: dict[str, float | None] = field(default_factory=dict)
    """For each of our sessions."""
    results: Results = field(default_factory=dict)

    def rival(self, peer: str) -> str | None:
        """Our fastest session with no more error than the peer has."""
        ours = [name for name in self.search_seconds if name in self.results]
        within = [name for name in ours if self.results[name].error <= self.results[peer].error]
        return max(within, key=lambda name: self.results[name].speed_up, default=None)

    def is_usable(self, peer: str) -> bool:
        """Whether it runs, and is nearer to the original than zeros are.

        Outputs of another size, such as shorter speech, have not even taken the same work.
        """
        return peer in self.results and self.results[peer].error < 1

    def is_ahead_of(self, peer: str) -> bool:
        """Whether its rival is faster than the peer."""
        rival = self.rival(peer)
        return rival is not None and self.results[rival].speed_up > self.results[peer].speed_up

    def budget_like(self, peer: str) -> float:
        """The peer's own error, as a budget."""
        return float(np.clip(self.results[peer].error, *_BUDGETS))


def hold(workspace: Workspace, name: str, budgets: Sequence[float], scratch: Path) -> Contest:
    """If no budget beats a peer, its own error becomes a further one, and all race again."""
    contest, model = Contest(), workspace.model(name)
    unseen = _unseen(workspace.samples(name), scratch)
    trials = [Trial(unseen[0], _ROUNDS, _SECONDS, unseen)]

    def enter(budget: float) -> None:
        if (entry := label(budget)) not in contest.candidates:
            out = contest.candidates[entry] = scratch / f"bundle-{len(contest.candidates)}"
            compile_verified(workspace, name, out, "--threads", 1, "--no-measure", *entry.split())
            search = read_report(out).precision
            contest.search_seconds[entry] = search and search.seconds

    for budget in budgets:
        enter(budget)
    contest.candidates |= {} if workspace.quick else _peers(workspace, name)
    (contest.results,) = race(model, contest.candidates, 1, trials)
    raced = len(contest.candidates)
    for peer in PEERS:
        if contest.is_usable(peer) and not contest.is_ahead_of(peer):
            enter(contest.budget_like(peer))
    if len(contest.candidates) > raced:
        (contest.results,) = race(model, contest.candidates, 1, trials)
    return contest


def _unseen(samples: Sequence[Path], scratch: Path) -> list[Path]:
    """Two inputs like the first sample, and one like each other."""
    rng, paths = np.random.default_rng(1), []
    for index, sample in enumerate([samples[0], *samples]):
        paths.append(scratch / f"unseen.{index}.npz")
        np.savez(paths[-1], **redrawn(dict(np.load(sample)), rng))
    return paths


def _peers(workspace: Workspace, name: str) -> dict[str, Candidate]:
    openvino = OpenVINO(workspace.model(name), workspace.peer_packages(), "bf16")
    return ({_OPENVINO: openvino} if _OPENVINO in PEERS else {}) | quantised(workspace, name)
