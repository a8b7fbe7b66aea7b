"""Print for people. Names from a model are text, never terminal commands."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from graphkiln_cli.precision import precision_rows

if TYPE_CHECKING:
    from graphkiln.report import Decoding, Native, Outlines, Report, Timing, Verification

_COSTLIEST = 3
_NOTABLE_SHARE = 0.01
_LEAST_FAMILY = 4
_MOST_SHAPES = 6


def printable(line: str) -> str:
    """The text with control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def say(line: str, *, error: bool = False) -> None:
    """Print one line as text."""
    stream = sys.stderr if error else sys.stdout
    text, encoding = printable(line), stream.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def say_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Print labelled lines, aligned."""
    listed = list(rows)
    width = max((len(label) for label, _ in listed), default=0)
    for label, text in listed:
        say(f"{label:<{width}}  {text}")


def summary_rows(report: Report) -> list[tuple[str, str]]:
    """The before and after of a compile."""
    if report.models:
        return _folder_rows(report)
    summary = report.summary
    rows = [
        ("verdict", f"{summary.verdict}: {summary.reason}" if summary.reason else summary.verdict)
    ]
    checks = report.verification
    if (check := checks.get("session", checks.get("graph"))) is not None:
        rows += evidence_rows(check)
    rows += [("target", summary.target)] if summary.target else []
    if report.timing is not None:
        is_cpu = (summary.target or "").startswith("cpu")
        rows.append(("speed", spell_timing(report.timing) + ", against the CPU" * (not is_cpu)))
        rows += [("", report.timing.replaced)] if report.timing.replaced else []
    rows += _decoding_rows(report.decoding) if report.decoding else []
    size = f"{spell_size(summary.bytes_before)} -> {spell_size(summary.bytes_after)}"
    size += f"; the session is {spell_size(report.session_bytes)}" if report.session_bytes else ""
    rows += _native_rows(report.native) if report.native else []
    if report.cpus == ["avx2"]:
        why = "ONNX Runtime has laid it out for them; `cpu:generic` serves AVX-512 too"
        rows.append(("suits", f"CPUs with AVX2 alone: {why}"))
    rows += [
        ("nodes", f"{summary.nodes_before:,} -> {summary.nodes_after:,}"),
        ("size", size),
        ("time", f"{summary.seconds:.2f} s"),
    ]
    rows += [("graph", "from the cache, and verified again")] if report.graph_reused else []
    rows += outline_rows(report) + _placement_rows(report) + _memory_rows(report)
    if report.tuning is not None:
        tried = report.tuning.candidates
        baseline = next((c.speed_up for c in tried[-1:] if c.speed_up), None)
        gain = (
            f"; {max(1 / baseline, 1):.2f}x as fast as ONNX Runtime's default" if baseline else ""
        )
        raced = "as for earlier weights" if report.tuning.reused else f"{len(tried)} candidates"
        rows.append(("tuned", raced + gain))
    rows += precision_rows(report.precision) if report.precision else []
    for blame in report.blamed:
        place = f" at {blame.tensor!r}" if blame.tensor else ""
        rows.append(("left out", f"{blame.owner}'s {blame.rule} went wrong{place}: {blame.reason}"))
    return rows + _closing_rows(report)


def _closing_rows(report: Report) -> list[tuple[str, str]]:
    more = len(report.carried) - 12
    carried = [("carried", ", ".join(report.carried[:12]) + f" and {more} more" * (more > 0))]
    return carried * bool(report.carried) + [("warning", warning) for warning in report.warnings]


def _folder_rows(report: Report) -> list[tuple[str, str]]:
    """Each graph's verdict, speed and warnings. `inspect --model` has the rest."""
    summary, shown = report.summary, ("speed", "decoding", "prefill", "left out", "warning")
    rows = []
    for name, own in report.models.items():
        (_, verdict), *others = summary_rows(own)
        rows.append(("graph", f"{name}: {verdict}"))
        rows += ((f"  {label}", text) for label, text in others if label in shown)
    size = f"{spell_size(summary.bytes_before)} in {counted(len(report.models), 'graph')}"
    size += f"; the sessions are {spell_size(report.session_bytes)}" if report.session_bytes else ""
    verdict = f"{summary.verdict}: {summary.reason}" if summary.reason else summary.verdict
    rows += [("verdict", verdict), ("target", summary.target or ""), ("size", size)]
    return [*rows, ("time", f"{summary.seconds:.2f} s"), *_closing_rows(report)]


def _decoding_rows(decoding: Decoding) -> list[tuple[str, str]]:
    def rates(timing: Timing, tokens: int) -> str:
        batch = next((shape[0] for shape in timing.input_shapes.values() if shape[1:]), 1)
        before, after = (
            1000 * tokens * batch / ms for ms in (timing.original_ms, timing.compiled_ms)
        )
        doubt = "; not judged, as the host was busy" * (not timing.is_judged)
        return f"{before:,.0f} -> {after:,.0f} tokens a second ({_gain(timing)}{doubt})"

    rows = [("decoding", f"{rates(decoding.step, 1)}, with {decoding.tokens} in the cache")]
    if decoding.prefill is not None:
        text = f"{rates(decoding.prefill, decoding.tokens)}, for a prompt of {decoding.tokens}"
        rows.append(("prefill", text))
    return rows


def _gain(timing: Timing) -> str:
    return "about the same" if timing.is_even else f"{timing.speed_up:.2f}x"


def spell_timing(timing: Timing) -> str:
    """The speed-up, with the times and inputs behind it."""
    times = f"{spell_time(timing.original_ms)} -> {spell_time(timing.compiled_ms)}"
    inputs = "a sample" if timing.is_sample else "generated inputs"
    gain = _gain(timing)
    gain = gain if timing.is_judged else f"not judged, as the host was busy; perhaps {gain}"
    return f"{gain} ({times}, on {inputs}{_at(timing.input_shapes)})"


def _native_rows(native: Native) -> list[tuple[str, str]]:
    """How much is native, and the costliest reasons why the rest is not."""
    kernels = counted(len(native.kernels), "kernel")
    if native.reason is not None:
        rows = [("native", f"no kernels: {native.reason}")]
    elif native.share is None:
        rows = [("native", f"{kernels}; the session was not profiled")]
    else:
        rows = [("native", f"{native.share:.0%} of the time, in {kernels}")]
    notable = [each for each in native.others if each.share is None or each.share >= _NOTABLE_SHARE]
    for each in notable[:_COSTLIEST]:
        share = "" if each.share is None else f", {each.share:.0%} of the time"
        rows.append(("rest", f"{each.nodes:,} {each.operator}{share}: {each.reason}"))
    for library in native.libraries if len(native.libraries) > 1 else ():
        why = f": {library.reason}; run `graphkiln check` on such a CPU" if library.reason else ""
        rows.append((library.isa, library.verdict + why))
    return rows


def _placement_rows(report: Report) -> list[tuple[str, str]]:
    rows = []
    if (placement := report.placement) and (placement.back_offs or "cpu" not in placement.nodes):
        shares = ", ".join(f"{count:,} on {device}" for device, count in placement.nodes.items())
        moved = sum(segment.moved_bytes or 0 for segment in report.segments)
        text = f"{shares}; {counted(len(report.segments), 'segment')}"
        text += f", {spell_size(moved)} moved" if moved else ""
        rows.append(("placed", text + "; runs by segments" * placement.is_segmented))
        for detail in dict.fromkeys(each.detail for each in placement.back_offs):
            first, *more = (each for each in placement.back_offs if each.detail == detail)
            others = f" and {len(more):,} more" if more else ""
            rows.append(("back-off", f"{first.operator} {first.node!r}{others}: {detail}"))
    for stage in report.stage_files:
        sizes = f"{spell_size(stage.weight_bytes)} of weights, {spell_size(stage.input_bytes)} in"
        rows.append(("stage", f"{stage.file}: {stage.share:.0%} of the work, {sizes}"))
    return rows


def _memory_rows(report: Report) -> list[tuple[str, str]]:
    rows = []
    if (memory := report.memory) is not None and memory.unplanned and not memory.peak_bytes:
        rows.append(("memory", "not planned: the work is inside If, Loop or Scan"))
    elif memory is not None:
        peak, bound = map(spell_size, (memory.peak_bytes, memory.lower_bound_bytes))
        text = f"{peak} planned (lower bound {bound})"
        text += _at(memory.input_shapes)
        text += f"; {len(memory.unknown):,} of unknown size" if memory.unknown else ""
        text += "; what is inside If, Loop and Scan is not counted" * bool(memory.unplanned)
        rows.append(("memory", text))
    for fit in report.budgets:
        text = (
            f"{spell_size(fit.peak_bytes_before)} -> {spell_size(fit.peak_bytes)} in {fit.session}"
        )
        repeats = f"; {counted(fit.repeated_nodes, 'repeat')}, {fit.extra_work:.0%} more work"
        rows.append(("budget", text + repeats * bool(fit.repeated_nodes)))
    return rows


def _at(shapes: Mapping[str, Sequence[int]]) -> str:
    sizes = {name: ",".join(map(str, shape)) for name, shape in shapes.items()}
    listed = [":".join(each) for each in in_families(sizes)]
    more = f" and {len(listed) - _MOST_SHAPES} more" * (len(listed) > _MOST_SHAPES)
    return f" at {' '.join(listed[:_MOST_SHAPES])}{more}" if shapes else ""


def in_families(described: Mapping[str, str]) -> list[tuple[str, str]]:
    """Names and descriptions, with one entry for many that are numbered and alike."""
    families: dict[tuple[str, str], list[str]] = {}
    for name, text in described.items():
        families.setdefault((re.sub(r"\d.*", "*", name), text), []).append(name)
    return [
        (name, text)
        for (stem, text), names in families.items()
        for name in (names if len(names) < _LEAST_FAMILY else [f"{len(names)} x {stem}"])
    ]


def outline_rows(made: Report | Outlines) -> list[tuple[str, str]]:
    """What each pattern matched, and the fusion groups."""
    rows = []
    for pattern in made.patterns:
        if (miss := pattern.nearest_miss) is not None:
            place = f"; nearest at {miss.output!r}" if miss.output is not None else ""
            text = f"no match{place}: {miss.reason}"
        else:
            counts = Counter(" ".join(match.operators) for match in pattern.matches)
            text = ", ".join(f"{count:,} x {operators}" for operators, count in counts.items())
            text += f"; {pattern.refused:,} refused" if pattern.refused else ""
        rows.append(("pattern", f"{pattern.name}: {text}"))
    if (fusion := made.fusion) is not None:
        functions = len({group.function for group in fusion.groups})
        rows.append(("groups", f"{len(fusion.groups):,}, of which {functions:,} distinct"))
        text = f"{spell_size(fusion.hidden_bytes)} in {counted(fusion.hidden_tensors, 'tensor')}"
        text += _at(fusion.input_shapes)
        text += (
            f"; {fusion.uncounted_tensors:,} of unknown size" if fusion.uncounted_tensors else ""
        )
        rows.append(("hidden", text))
    return rows


def evidence_rows(result: Verification) -> list[tuple[str, str]]:
    """The inner tensors that were compared, and the nodes that no test reached."""
    rows = []
    if result.inner:
        more = f" and {len(result.inner) - 1:,} more" * (len(result.inner) > 1)
        rows.append(("inside", f"compared {result.inner[0].name!r}{more}, which an output hides"))
    if result.unreached:
        first, *others = sorted(result.unreached, key=lambda each: -len(each.nodes))
        nodes = counted(len({node for each in result.unreached for node in each.nodes}), "node")
        more = f"; and {counted(len(others), 'more place')}" * bool(others)
        rows.append(("untested", f"{nodes}: {first.place}, as {first.reason}{more}"))
    return rows


def output_rows(result: Verification) -> list[tuple[str, str]]:
    """Each output's error beside what was allowed."""
    budgeted = [
        (
            each.name,
            f"{'ok' if each.passed else 'DIFFERS'}: {each.metric} error {_number(each.error)}, "
            f"allowed {result.max_error:g}",
        )
        for each in result.errors
    ]
    return budgeted + [
        (
            check.name,
            f"{'ok' if check.passed else 'DIFFERS'}: largest error {_number(check.max_abs_error)} "
            f"(relative {_number(check.max_rel_error)}), allowed {check.atol:.2g} + "
            f"{check.rtol:.2g} x |expected|, noise floor {check.noise_floor:.2g}",
        )
        for check in result.outputs
    ]


def counted(count: int, noun: str) -> str:
    """`1 call`, or `2 calls`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2g}"


def spell_time(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.2f} s" if milliseconds > 999 else f"{milliseconds:.3g} ms"


def spell_size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
