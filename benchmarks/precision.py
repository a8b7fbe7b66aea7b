"""Sessions with `--max-error` on one thread, beside OpenVINO's bf16 and ONNX Runtime's int8."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import retrieval
from benchmarks.contest import PEERS, Contest, hold, label
from benchmarks.corpus import TRANSFORMERS
from benchmarks.measure import mean, print_table
from benchmarks.race import Result, shown, shown_mean
from benchmarks.workspace import Workspace

_BUDGETS = (0.001, 0.02, 0.05)
_OTHERS = ("resnet50", "ocr-det", "ocr-rec", "magika", "piper")
_GROUPS = {"the float transformers": TRANSFORMERS, "the others": _OTHERS}
_HEADER = ("Model", "`--max-error`", "Speed-up", "Error on unseen inputs", "Search seconds")
_PEER_HEADER = ("Model", "Peer", "Speed-up", "Error", "Ours at", "Speed-up", "Error", "Ahead")
_TASK_HEADER = ("Session", "l2 error", "cosine error", "Top ten in agreement")

Row = list[object]


def _budgets(name: str) -> Sequence[float]:
    return _BUDGETS if name in TRANSFORMERS else _BUDGETS[:2]


def _figures(result: Result | None) -> Row:
    return [shown(result), f"{result.error:.2g}" if result else ""]


def _budget_rows(name: str, contest: Contest) -> Iterator[Row]:
    for budget in _budgets(name):
        result, seconds = contest.results.get(label(budget)), contest.search_seconds[label(budget)]
        speed_up, error = _figures(result)
        over = " (over budget)" if result and result.error > budget else ""
        yield [name, budget, speed_up, f"{error}{over}", "" if seconds is None else round(seconds)]


def _mean_rows(contests: Mapping[str, Contest]) -> Iterator[Row]:
    for group, members in _GROUPS.items():
        raced = [contests[name] for name in members if name in contests]
        title = f"geometric mean of {group}"
        title += f" ({len(raced)} of {len(members)})" * (len(raced) < len(members))
        for budget in _budgets(members[0]) if raced else ():
            results = [contest.results.get(label(budget)) for contest in raced]
            over = sum(result.error > budget for result in results if result)
            yield [title, budget, shown_mean(results), f"{over} over budget" if over else "", ""]


def _peer_rows(contests: Mapping[str, Contest]) -> Iterator[Row]:
    for name, contest in contests.items():
        for peer in PEERS:
            theirs = contest.results.get(peer)
            if not contest.is_usable(peer):
                yield [name, peer, *_figures(theirs), "", "", "", "the peer is unusable"]
                continue
            rival = contest.rival(peer) or label(contest.budget_like(peer))
            ours = [f"`{rival}`", *_figures(contest.results.get(rival))]
            yield [
                name,
                peer,
                *_figures(theirs),
                *ours,
                "yes" if contest.is_ahead_of(peer) else "no",
            ]
    for peer in PEERS:
        ran = [each.results[peer].speed_up for each in contests.values() if each.is_usable(peer)]
        yield [f"geometric mean of {len(ran)} usable", peer, mean(ran), *[""] * 5]


def run(workspace: Workspace) -> None:
    """Print the tables. With `--quick`, the peers are left out."""
    contests: dict[str, Contest] = {}
    retrievals: dict[str, retrieval.Retrieval] = {}

    def rows() -> Iterator[Row]:
        for name in workspace.chosen or (*TRANSFORMERS, *_OTHERS):
            with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
                contest = contests[name] = hold(workspace, name, _budgets(name), Path(scratch))
                yield from _budget_rows(name, contest)
                if name == retrieval.MODEL:
                    wanted = [*map(label, _BUDGETS), *PEERS]
                    ran = {n: contest.candidates[n] for n in wanted if n in contest.results}
                    retrievals.update(retrieval.retrieve(workspace, ran))
        yield from _mean_rows(contests)

    print_table("Lower precision", _HEADER, rows())
    if not workspace.quick:
        print_table("Beside other quantisers", _PEER_HEADER, _peer_rows(contests))
    if retrievals:
        print_table(
            "Retrieval",
            _TASK_HEADER,
            (
                [name, f"{each.l2:.2g}", f"{each.cosine:.2g}", f"{each.agreement:.1%}"]
                for name, each in retrievals.items()
            ),
        )
