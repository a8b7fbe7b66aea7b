// Two results side by side, and the list of those that a result can be put beside.

import { api, Refusal } from "./api.js";
import { abridged, card, h, heading, spell, table } from "./dom.js";
import { notices } from "./report.js";
import { isGone, pathOf, stateOf, titleOf } from "./results.js";
import { speedOf, timeChart, timingOf } from "./speed.js";

const SEARCHED = 200;
const OFFERED = 12;

/** Other results of the same model, among the latest. */
export async function othersCard(compilation, signal) {
  const { compilations } = await api.json(`v1/compilations?page_size=${SEARCHED}`, { signal });
  // A hit repeats a result, which the digest of its report stands for.
  const seen = new Set([compilation.files["report.json"]]);
  const isNew = ({ files }) => !seen.has(files["report.json"]) && seen.add(files["report.json"]);
  const found = compilations
    .filter((each) => each.model === compilation.model && each.summary && isNew(each))
    .slice(0, OFFERED);
  const gone = await Promise.all(found.map((each) => isGone(each, signal)));
  const rows = found
    .filter((_, index) => !gone[index])
    .map(({ id, summary, created_at }) => [
      spell.options(summary.options),
      stateOf(summary.verdict),
      speedOf(summary),
      new Date(created_at).toLocaleString(),
      h("a", { href: `#/compare/${compilation.id}/${id}` }, "Compare"),
    ]);
  const list = (shown) => table(["Options", "Result", "Speed-up", "Asked at", ""], shown);
  return rows.length > 0 && card("Other results of this model", null, abridged(rows, list, 3));
}

const milliseconds = (name) => (report) => report.timing && spell.time(report.timing[name] / 1e3);
const FIGURES = {
  Verdict: ({ summary }) => summary.verdict,
  Error: ({ summary }) => summary.relative_error != null && spell.error(summary.relative_error),
  "Speed-up": ({ summary, timing }) => (timing ? timingOf(timing) : speedOf(summary)),
  "A run": milliseconds("compiled_ms"),
  "A run of the original": milliseconds("original_ms"),
  "Timed at": ({ timing }) => timing && spell.shapes(timing.input_shapes),
  "Time in native kernels": ({ native }) => native?.share > 0 && spell.share(native.share),
  "Size of the session": ({ session_bytes }) => session_bytes && spell.size(session_bytes),
  "Planned memory": ({ memory }) => memory?.peak_bytes > 0 && spell.size(memory.peak_bytes),
  Nodes: ({ summary }) => spell.count(summary.nodes_after),
};
const REQUEST = {
  Options: ({ summary }) => spell.options(summary.options),
  Target: ({ summary }) => summary.target ?? "graph alone",
};

/** A row for each figure that either report has. Those that differ stand out. */
function sideBySide(heads, figures, reports) {
  const row = ([name, of]) => {
    const texts = reports.map((report) => of(report) || "–");
    const cells = texts.map((text) => h("td", text));
    if (texts.every((text) => text === "–")) return null;
    return h(texts[0] === texts[1] ? "tr" : "tr.differs", h("th", { scope: "row" }, name), cells);
  };
  const head = h("tr", h("td"), ...heads.map((each) => h("th", { scope: "col" }, each)));
  return h("table.sides", h("thead", head), h("tbody", Object.entries(figures).map(row)));
}

function graphView(name, reports) {
  const longest = Math.max(...reports.map(({ timing }) => timing?.compiled_ms ?? 0));
  const [first, second] = reports.map(FIGURES["Timed at"]);
  const charts = reports.map((report, index) => timeChart(`${"AB"[index]}, by kernel`, report, longest));
  return card(
    name,
    "Each was timed in its own compile, so a change in the original's time is the host's doing, or the options'.",
    first && second && first !== second && notices(["They were timed on inputs of different sizes."]),
    sideBySide(["A", "B"], FIGURES, reports),
    h("div.pair", charts),
  );
}

export async function comparisonPage(signal, ...ids) {
  if (ids.length !== 2) throw new Refusal("not_found", "A comparison takes two results.");
  const fetched = (file) => Promise.all(ids.map((id) => api.json(pathOf(id) + file, { signal })));
  const [compilations, reports] = await Promise.all([fetched(""), fetched("/files/report.json")]);
  const heads = compilations.map((each, index) =>
    h("a", { href: `#/compilations/${each.id}` }, `${"AB"[index]}: ${titleOf(each)}`),
  );
  const graphs = Object.keys(reports[0].models ?? {}).filter((name) => name in (reports[1].models ?? {}));
  const ofGraph = (name) => reports.map((report) => report.models[name]);
  return [
    heading("Two results"),
    compilations[0].model !== compilations[1].model && notices(["They are of different models."]),
    card("What was asked for", null, sideBySide(heads, REQUEST, reports)),
    graphs.length ? graphs.map((name) => graphView(name, ofGraph(name))) : graphView("What came of it", reports),
  ];
}
