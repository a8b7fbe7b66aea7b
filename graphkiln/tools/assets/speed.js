// How much faster a session is, and where its time goes beside the original's.

import { barChart } from "./charts.js";
import { card, empty, h, spell } from "./dom.js";
import { kernelButton } from "./kernels.js";

const EVEN = "about even";

/** Of a summary. */
export function speedOf({ speed_up, is_even }) {
  return is_even ? EVEN : speed_up ? `${speed_up.toFixed(2)}×` : "–";
}

export function timingOf({ speed_up, low, high, is_judged }) {
  return is_judged === false ? "not judged" : speedOf({ speed_up, is_even: low <= 1 && 1 <= high });
}

/** Its kind, and what else it computes. */
function labelOf({ name, operators }) {
  const kind = name.split("_")[0];
  const others = [...new Set(operators)].filter((each) => each !== kind);
  return others.length ? `${kind}: ${others.join(" ")}` : kind;
}

/** [{name, share, label}], the costliest first. */
function sessionParts({ timing, tuning, native }) {
  if (!native?.kernels.some((each) => each.share != null)) {
    const shares = Object.keys(timing?.time_by_operator ?? {}).length ? timing : tuning;
    return partsOf(shares?.time_by_operator);
  }
  const others = new Map();
  for (const { operator, share } of native.others) others.set(operator, (others.get(operator) ?? 0) + share);
  const own = native.kernels.map((each) => ({
    name: `${each.name}: ${each.operators.join(" ")}`,
    share: each.share ?? 0,
    label: kernelButton(each, labelOf(each)),
  }));
  return [...own, ...partsOf(Object.fromEntries(others))].sort((a, b) => b.share - a.share);
}

function partsOf(shares = {}) {
  return Object.entries(shares)
    .map(([name, share]) => ({ name, share }))
    .sort((a, b) => b.share - a.share);
}

/** A full bar is `longest` milliseconds. Without a race there are only shares. */
function chart(title, parts, total, longest) {
  if (!parts.length) return null;
  const rows = parts.map(({ name, label, share }) => ({
    name,
    label,
    values: [share * (total ?? 1)],
    text: total ? spell.time((share * total) / 1e3) : spell.share(share),
  }));
  // The original is cut by operator and a session by kernel, so only the whole runs compare.
  if (total) rows.unshift({ name: "The whole run", values: [total], text: spell.time(total / 1e3) });
  return h("div.column", h("h3", title), barChart(rows, 9, total && longest));
}

export function timeChart(title, report, longest) {
  return chart(title, sessionParts(report), report.timing?.compiled_ms, longest);
}

export function timeCard(report) {
  const { timing, native } = report;
  const [before, after] = [partsOf(timing?.original_time_by_operator), sessionParts(report)];
  const title = "Time by operator and kernel";
  if (!after.length) return card(title, null, empty("No profile", "It takes one verified session that was measured."));
  const longest = timing && Math.max(timing.original_ms, timing.compiled_ms);
  const own = native?.share
    ? ` ${spell.share(native.share)} of the session's time is in graphkiln's own kernels, which are in colour: click one for its source.`
    : "";
  return card(
    title,
    `The time of a run, shared out by the profiler.${own}`,
    h(
      "div.pair",
      chart("The original in ONNX Runtime", before, timing?.original_ms, longest),
      timeChart("The session", report, longest),
    ),
  );
}
