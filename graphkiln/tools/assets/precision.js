// The search for lower precision: speed against error, for the mixes that it tried.

import { abridged, card, empty, h, spell, table } from "./dom.js";

const MOST_TICKS = 5;
// A logarithmic axis has no place for 0, and less than this is float32's own rounding.
const LEAST_ERROR = 1e-7;

const errorOf = (mix) => mix.held_out_error ?? mix.search_error;
const ratio = (speedUp) => `${speedUp.toFixed(2)}×`;
const percent = (part) => `${(100 * part).toFixed(2)}%`;
const decade = (power) => (power < -3 ? `1e${power}` : `${Number(`1e${power}`)}`);
const figureOf = (error) =>
  error == null ? "–" : error < 1e-4 ? spell.error(error) : `${Number(error.toPrecision(2))}`;

function schemesOf(mix) {
  const counts = Object.entries(mix.layers).sort((a, b) => b[1] - a[1]);
  return counts.map(([scheme, count]) => `${spell.count(count)} × ${scheme}`).join(", ");
}

/** The metrics that errors are in, such as "cosine, l2". */
export function metricsOf(precision) {
  return [...new Set(Object.values(precision.metrics ?? {}))].join(", ") || "l2";
}

export function dataOf(precision) {
  return precision.inputs === "generated" ? "generated inputs only" : "held-out samples";
}

function outcomeOf(mix) {
  if (mix.isChosen) return "Chosen";
  if (mix.rejected) return `Rejected: ${mix.rejected}`;
  return mix.is_built === false ? "Estimated" : "Built";
}

function plot(mixes, precision) {
  const power = (error) => Math.log10(Math.max(error, LEAST_ERROR));
  const powers = [precision.max_error, ...mixes.map(errorOf)].map(power);
  const [first, last] = [Math.floor(Math.min(...powers) - 0.1), Math.ceil(Math.max(...powers) + 0.1)];
  const fastest = Math.max(1, ...mixes.map((mix) => mix.speed_up));
  const step = [0.25, 0.5, 1, 2, 5].find((each) => fastest / each < MOST_TICKS) ?? Math.ceil(fastest / MOST_TICKS);
  const top = step * Math.ceil((1.08 * fastest) / step);
  const x = (exponent) => percent((exponent - first) / (last - first));
  const y = (speedUp) => percent(1 - speedUp / top);
  const every = (from, to, stride) =>
    Array.from({ length: Math.floor((to - from) / stride) + 1 }, (_, index) => from + index * stride);
  const across = (kind, at) => h(`svg:line.${kind}`, { x1: 0, x2: "100%", y1: y(at), y2: y(at) });
  const upright = (kind, at) => h(`svg:line.${kind}`, { x1: x(at), x2: x(at), y1: 0, y2: "100%" });
  const said = (mix) => `${ratio(mix.speed_up)} at an error of ${figureOf(errorOf(mix))}`;
  const point = (mix) => {
    const [cx, cy] = [x(power(errorOf(mix))), y(mix.speed_up)];
    const kind = mix.isChosen ? "chosen" : mix.is_built === false ? "estimated" : "built";
    const title = h("svg:title", `${said(mix)}: ${schemesOf(mix)}. ${outcomeOf(mix)}`);
    return h(`svg:circle.${kind}`, { cx, cy, r: mix.isChosen ? 8 : 4.5 }, title);
  };
  const [chosen, budget] = [mixes.find((mix) => mix.isChosen), power(precision.max_error)];
  const label =
    `Speed against error for ${spell.count(mixes.length)} of the mixes. The budget is ${precision.max_error}. ` +
    (chosen ? `The chosen mix runs ${said(chosen)}.` : "None was chosen.");
  const key = (kind, text) => h("span", h(`i.${kind}`), text);
  return h(
    "div.trades",
    h("div.axis", "Speed-up over our session in full precision"),
    h(
      "svg:svg",
      { role: "img", "aria-label": label },
      every(0, top, step).map((at) => [
        across("grid", at),
        h("svg:text", { x: -8, y: y(at), dy: 4, "text-anchor": "end" }, `${at}×`),
      ]),
      every(first, last, Math.ceil((last - first) / MOST_TICKS)).map((at) => [
        upright("grid", at),
        h("svg:text", { x: x(at), y: "100%", dy: 18, "text-anchor": "middle" }, decade(at)),
      ]),
      across("even", 1),
      upright("budget", budget),
      h("svg:text.budget", { x: x(budget), y: -6, "text-anchor": "middle" }, `budget ${precision.max_error}`),
      mixes.filter((mix) => mix !== chosen).map(point),
      chosen && point(chosen),
    ),
    h(
      "div.axis",
      h("div.legend", key("chosen", "chosen"), key("built", "built"), key("estimated", "estimated")),
      `Error (${metricsOf(precision)})`,
    ),
  );
}

export function precisionCard({ precision }) {
  if (!precision) return null;
  const title = "Speed against error";
  if (!precision.mixes.length) return card(title, null, empty("No mix was tried", precision.reason));
  // A later race may have replaced the session that the search chose.
  const isLowered = Object.keys(precision.layers).length > 0;
  const mixes = precision.mixes
    .map((mix) => ({ ...mix, isChosen: isLowered && mix.is_chosen }))
    .sort((a, b) => (errorOf(a) ?? Number.MAX_VALUE) - (errorOf(b) ?? Number.MAX_VALUE));
  const placed = mixes.filter((mix) => errorOf(mix) != null && mix.speed_up != null);
  const rows = mixes.map((mix) => [
    figureOf(mix.search_error),
    figureOf(mix.held_out_error),
    mix.speed_up == null ? "–" : ratio(mix.speed_up),
    schemesOf(mix),
    mix.isChosen ? h("strong", outcomeOf(mix)) : outcomeOf(mix),
  ]);
  const data = precision.inputs === "generated" ? "generated inputs only" : "your samples";
  return card(
    title,
    `The mixes of schemes that the search tried, on ${data}. One that was built is drawn at its held-out error.`,
    placed.length > 0 && plot(placed, precision),
    abridged(rows, (shown) => table(["Search error", "Held-out error", "Speed-up", "Layers", "Outcome"], shown)),
  );
}
