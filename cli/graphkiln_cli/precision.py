"""Spell the search for lower precision for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphkiln.report import MixRecord, Precision

_MAX_MIXES = 8
_MAX_OUTPUTS = 3


def precision_rows(lower: Precision) -> list[tuple[str, str]]:
    """The schemes that the session uses, and its error."""
    if not lower.layers:
        return []
    gain = f"{lower.speed_up:.2f}x as fast as our session in full precision"
    error = f"{lower.error:.2g} by {_metrics(lower.metrics)}, of {lower.max_error:g} allowed"
    data = "on held-out samples"
    if lower.inputs == "generated":
        data = "on generated inputs only; check real ones with `graphkiln verify --max-error`"
    return [
        ("layers", f"{_schemes(Counter(lower.layers.values()))}; {gain}"),
        ("error", f"{error}, {data}"),
    ]


def mix_rows(lower: Precision) -> list[tuple[str, str]]:
    """A table of what other budgets would buy: the mixes that none beats at no more error."""
    placed = [(e, m.speed_up, m) for m in lower.mixes if (e := _error(m)) is not None]
    best, fastest = list[tuple[float, float, "MixRecord"]](), 0.0
    for error, speed_up, mix in sorted(placed, key=lambda each: (each[0], -(each[1] or 0))):
        if speed_up and (speed_up > fastest or mix.is_chosen):
            best.append((error, speed_up, mix))
            fastest = max(fastest, speed_up)
    spread = {round(i * (len(best) - 1) / (_MAX_MIXES - 1)) for i in range(_MAX_MIXES)}
    rows = [
        ("", _line(f"{error:.2g}", f"{speed_up:.2f}x", _outcome(mix, lower), _schemes(mix.layers)))
        for index, (error, speed_up, mix) in enumerate(best)
        if index in spread or mix.is_chosen
    ]
    return [("mixes", _line("error", "speed-up", "outcome", "layers")), *rows] if rows else []


def _line(error: str, speed_up: str, outcome: str, layers: str) -> str:
    return f"{error:<8} {speed_up:<9} {outcome:<10} {layers}"


def _error(mix: MixRecord) -> float | None:
    return mix.search_error if mix.held_out_error is None else mix.held_out_error


def _outcome(mix: MixRecord, lower: Precision) -> str:
    if mix.is_chosen and lower.layers:  # A later race may have replaced the search's session.
        return "chosen"
    return "rejected" if mix.rejected else "built" if mix.is_built else "estimated"


def _schemes(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} x {scheme}" for scheme, count in Counter(counts).most_common())


def _metrics(metrics: Mapping[str, str]) -> str:
    """`kl`, or `kl for 'logits' and l2 for 12 outputs`."""
    users: dict[str, list[str]] = {}
    for name, metric in metrics.items():
        users.setdefault(metric, []).append(name)
    if len(users) < 2:
        return next(iter(users), "l2")
    return " and ".join(
        f"{metric} for "
        + (f"{len(names)} outputs" if len(names) > _MAX_OUTPUTS else ", ".join(map(repr, names)))
        for metric, names in users.items()
    )
