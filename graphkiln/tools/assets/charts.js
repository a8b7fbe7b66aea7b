// Bars, and memory over a run. Each gives its figures as text too.

import { abridged, fill, h, spell } from "./dom.js";

/** Rows are {name, values, text}, and maybe a `label` to show. Of two values the first is "before". */
export function barChart(rows, few, full) {
  const most = full || rows.reduce((found, row) => Math.max(found, ...row.values), 0) || 1;
  const bar = (value, index, all) =>
    h(index < all.length - 1 ? "i.before" : "i", {
      style: { width: value ? `max(2px, ${(100 * value) / most}%)` : 0 },
    });
  const line = (row) =>
    h(
      "tr",
      h("th", { scope: "row", title: row.name }, row.label ?? row.name),
      h("td.bar", row.values.map(bar)),
      h("td.value", row.text),
    );
  return abridged(rows, (shown) => h("table.bars", h("tbody", shown.map(line))), few);
}

export function legend(entries) {
  const entry = ([name, colour]) => h("span", h("i", { style: { background: colour } }), name);
  return h("div.legend", entries.map(entry));
}

export function memoryChart(arena, steps) {
  const live = arena.live_bytes;
  const top = Math.max(arena.bytes, 1);
  const columns = Math.min(live.length, 600);
  const stepAt = (part) => Math.min(live.length - 1, Math.max(0, Math.floor(part * live.length)));
  let path = "M0,100";
  for (let column = 0; column < columns; column++) {
    const from = stepAt(column / columns);
    const to = Math.max(from + 1, Math.floor(((column + 1) / columns) * live.length));
    path += `V${(100 - (100 * Math.max(...live.slice(from, to))) / top).toFixed(1)}H${column + 1}`;
  }
  const caption = h("p.note.caption");
  const describe = (step, word = "Step") =>
    fill(
      caption,
      `${word} ${spell.count(step + 1)}: ${spell.size(live[step] ?? 0)} in use at ${steps[step] ?? "the end"}`,
    );
  const peak = () => describe(arena.peak_step, "Peak at step");
  const follow = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    describe(stepAt((event.clientX - box.left) / box.width));
  };
  const plot = h(
    "svg:svg.area",
    {
      viewBox: `0 0 ${columns} 100`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Memory in use on ${arena.device}, at most ${spell.size(arena.lower_bound_bytes)}`,
      onpointermove: follow,
      onpointerleave: peak,
    },
    h("svg:path", { d: `${path}V100Z` }),
  );
  return [
    h("div.axis", `${spell.size(arena.bytes)} arena on ${arena.device}`),
    plot,
    h("div.axis", h("span", "first step"), h("span", spell.counted(live.length, "step"))),
    peak(),
  ];
}
