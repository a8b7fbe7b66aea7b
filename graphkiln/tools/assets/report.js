// The report of a compile, and the overview of a model.

import { barChart, legend, memoryChart } from "./charts.js";
import { abridged, card, empty, figure, fill, h, inFamilies, spell, table } from "./dom.js";
import { GraphView } from "./graph.js";
import { kernelButton } from "./kernels.js";
import { dataOf, metricsOf, precisionCard } from "./precision.js";
import { speedOf, timeCard, timingOf } from "./speed.js";

const VERDICTS = {
  verified: ["Verified", "good"],
  approximate: ["Approximate", "fair"],
  unverified: ["Unverified", "fair"],
};

function change(before, after) {
  const part = before ? after / before - 1 : 0;
  return Math.abs(part) < 0.001 ? "unchanged" : `${part < 0 ? "−" : "+"}${spell.share(Math.abs(part))}`;
}

function speedFigure({ summary, timing, placement }) {
  if (!timing)
    return figure("Speed-up", "–", placement ? "not measured: try graphkiln bench" : "there is no session to time");
  const times = `${spell.time(timing.original_ms / 1e3)} → ${spell.time(timing.compiled_ms / 1e3)} a run`;
  const isCpu = summary.target.startsWith("cpu");
  const detail = times + (isCpu ? "" : ", against the CPU");
  const ratio = `${timing.speed_up.toFixed(2)}×`;
  if (timing.is_judged === false)
    return figure("Speed-up", "Not judged", `the host was busy; perhaps ${ratio}`, "fair");
  const replaced = timing.replaced ? `; ${timing.replaced}` : "";
  if (timing.low <= 1 && 1 <= timing.high)
    return figure("Speed-up", "About even", `${detail}, within the noise${replaced}`);
  return figure("Speed-up", ratio, detail + replaced, timing.high < 0.95 ? "fair" : "plain");
}

function sizeFigure({ summary, session_bytes }) {
  const isLowered = summary.verdict === "approximate";
  const size = isLowered ? session_bytes : summary.bytes_after;
  const detail = `from ${spell.size(summary.bytes_before)}, ${change(summary.bytes_before, size)}`;
  return figure(
    isLowered ? "Size of the session" : "Size",
    spell.size(size),
    detail + (isLowered ? ". The graph keeps its precision." : ""),
  );
}

function headline(report) {
  const { summary, verification } = report;
  const [verdict, tone] = VERDICTS[summary.verdict] ?? [summary.verdict, "fair"];
  const check = verification.session ?? verification.graph ?? {};
  const generated = spell.counted(check.generated ?? 0, "generated input");
  const tests = check.samples ? `${spell.counted(check.samples, "sample")} and ${generated}` : generated;
  const untested = new Set((check.unreached ?? []).flatMap((each) => each.nodes)).size;
  const gaps = untested ? `; no test reached ${spell.counted(untested, "node")}` : "";
  const { nodes_before, nodes_after } = summary;
  return h(
    "div.figures",
    figure("Verdict", verdict, summary.reason ?? `matches the original on ${tests}${gaps}`, tone),
    speedFigure(report),
    sizeFigure(report),
    figure(
      "Nodes",
      spell.count(nodes_after),
      `from ${spell.count(nodes_before)}, ${change(nodes_before, nodes_after)}`,
    ),
  );
}

export function notices(texts) {
  return texts.map((text) => h("p.notice", text));
}

function operatorsCard({ operators }) {
  const [before, after] = [operators.before, operators.after].map((counts) => new Map(Object.entries(counts ?? {})));
  const rows = [...new Set([...before.keys(), ...after.keys()])].map((name) => {
    const values = [before.get(name) ?? 0, after.get(name) ?? 0];
    return { name, values, text: values.map(spell.count).join(" → ") };
  });
  rows.sort((a, b) => Math.max(...b.values) - Math.max(...a.values));
  const key = legend([
    ["original", "var(--edge)"],
    ["portable graph", "var(--accent)"],
  ]);
  return card("Operators before and after", key, rows.length ? barChart(rows) : empty("The graph has no operators"));
}

function rulesCard({ stages }) {
  const fired = new Map();
  for (const rule of stages.flatMap((stage) => stage.rules)) {
    if (rule.fired) fired.set(rule.name, (fired.get(rule.name) ?? 0) + rule.fired);
  }
  const rows = [...fired]
    .sort((a, b) => b[1] - a[1])
    .map(([name, count]) => ({ name, values: [count], text: spell.count(count) }));
  const none = empty("No rule fired", "The graph was already as simple as the rules can make it.");
  return card("Rules that fired", "On the graph and on its session.", rows.length ? barChart(rows) : none);
}

function stagesCard({ stages, summary }) {
  const rows = stages
    .filter((stage) => stage.seconds >= summary.seconds / 500)
    .map((stage) => ({ name: stage.name, values: [stage.seconds], text: spell.time(stage.seconds) }));
  return card("Time by phase", `The compile took ${spell.time(summary.seconds)}.`, barChart(rows, 16));
}

function nativeCard({ native }) {
  if (!native) return null;
  const share = (each) => (each.share == null ? "–" : spell.share(each.share));
  const list = (heads, rows) => rows.length > 0 && abridged(rows, (shown) => table(heads, shown), 5);
  const count = spell.counted(native.kernels.length, "kernel");
  const note =
    native.share == null
      ? `The session has ${count} of graphkiln's own. It was not profiled.`
      : `${spell.share(native.share)} of the session's time is in ${count} of graphkiln's own.`;
  return card(
    "Native kernels",
    native.reason ? `There are none: ${native.reason}.` : note,
    list(
      ["Library for", "Verdict", "Why"],
      (native.libraries ?? []).map((each) => [each.isa, each.verdict, each.reason ?? ""]),
    ),
    list(
      ["Kernel", "Calls", "Time", "What it computes"],
      native.kernels.map((each) => [
        kernelButton(each),
        spell.count(each.nodes),
        share(each),
        each.operators.join(" "),
      ]),
    ),
    list(
      ["Left to ONNX Runtime", "Nodes", "Time", "Why"],
      native.others.map((each) => [each.operator, spell.count(each.nodes), share(each), each.reason]),
    ),
  );
}

function memoryCard({ memory }) {
  const arenas = memory?.arenas.filter((arena) => arena.live_bytes.length) ?? [];
  if (!arenas.length)
    return card(
      "Memory over the run",
      null,
      empty("No memory plan", "It takes a session, and the sizes of its inputs."),
    );
  if (memory.unplanned.length * 4 > memory.steps.length) {
    return card(
      "Memory over the run",
      null,
      empty("The work is inside If, Loop or Scan", "Their own tensors are not planned."),
    );
  }
  const inner = memory.unplanned.length ? " What is inside If, Loop and Scan is not counted." : "";
  const unknown = memory.unknown.length
    ? ` Left out: ${spell.counted(memory.unknown.length, "tensor")} of unknown size.`
    : "";
  const note = `Planned activations at ${spell.shapes(memory.input_shapes) || "no inputs"}.${unknown}${inner}`;
  return card(
    "Memory over the run",
    note,
    arenas.map((arena) => memoryChart(arena, memory.steps)),
  );
}

function graphCard(drawing, kernels) {
  const none = empty("No drawing", "Bundles and readable models of up to 20,000 nodes have one.");
  return card("Graph", null, drawing?.length ? new GraphView(drawing, kernels).element : none);
}

function backOffsCard({ placement }) {
  if (!placement?.back_offs.length) return null;
  const rows = placement.back_offs.map((each) => [each.operator, each.node, each.detail]);
  const shares = Object.entries(placement.nodes).map(([device, count]) => `${spell.count(count)} on ${device}`);
  return card(
    "Nodes that back off to the CPU",
    shares.join(", "),
    abridged(rows, (shown) => table(["Operator", "Node", "Why"], shown)),
  );
}

function checksCard({ verification, timing, precision }) {
  const rows = Object.entries(verification).flatMap(([what, check]) =>
    [...check.outputs, ...(check.inner ?? [])].map((output, index) => [
      what,
      index < check.outputs.length ? output.name : `${output.name} (inside)`,
      spell.error(output.max_abs_error),
      `${spell.error(output.atol)} + ${spell.error(output.rtol)} × |expected|`,
      spell.error(output.noise_floor),
    ]),
  );
  if (precision?.error != null) {
    rows.push([
      "session in lower precision",
      `the worst, on ${dataOf(precision)}`,
      `${spell.error(precision.error)} (${metricsOf(precision)})`,
      `${precision.max_error}`,
      null,
    ]);
  }
  const race =
    timing &&
    `The speed-up is over ONNX Runtime's default session of the original on the compiling host's CPU, in ` +
      `${timing.rounds} rounds, half of them between ${timing.low.toFixed(2)}× and ${timing.high.toFixed(2)}×, on ` +
      `${timing.is_sample ? "a sample" : "generated inputs"} (${spell.shapes(timing.input_shapes)}).`;
  const checked = [
    abridged(rows, (shown) => table(["Of the", "Output", "Largest error", "Allowed", "Noise floor"], shown)),
    h(
      "p.note",
      "Each row is the test with the largest error, which may have extreme inputs. The noise floor is how far the " +
        "original itself moves there when its weights and inputs change in the last digit. Up to four times that is allowed.",
    ),
  ];
  const gaps = ((verification.session ?? verification.graph)?.unreached ?? []).map((each) => [
    each.place,
    spell.count(each.nodes.length),
    each.reason,
  ]);
  return card(
    "What was checked",
    race,
    rows.length ? checked : empty("Nothing was compared with the original"),
    gaps.length > 0 && abridged(gaps, (shown) => table(["No test reached", "Nodes", "Why"], shown), 3),
  );
}

function decodingCard({ decoding }) {
  if (!decoding) return null;
  const row = (what, timing, tokens) => {
    const batch = Object.values(timing.input_shapes).find((shape) => shape.length > 1)?.[0] ?? 1;
    const rates = [timing.original_ms, timing.compiled_ms].map((ms) => spell.digits((1e3 * tokens * batch) / ms));
    return [what, ...rates, timingOf(timing)];
  };
  const rows = [row(`Decoding, with ${decoding.tokens} tokens in the cache`, decoding.step, 1)];
  if (decoding.prefill) rows.push(row(`A prompt of ${decoding.tokens} tokens`, decoding.prefill, decoding.tokens));
  return card("Tokens a second", null, table(["", "Original", "Session", "Speed-up"], rows));
}

function carriedNote(carried = []) {
  const more = carried.length > 12 ? ` and ${spell.count(carried.length - 12)} more` : "";
  return carried.length > 0 && h("p.note", `The bundle also keeps ${carried.slice(0, 12).join(", ")}${more}.`);
}

/** The graphs of a folder side by side, and the whole report of the one that is chosen. */
function folderView({ summary: whole, models, warnings, carried }, aside) {
  const chosen = h("div.stack");
  const show = (name) => {
    fill(chosen, h("h2", name), reportView(models[name], models[name].drawing));
    for (const button of buttons) button.setAttribute("aria-pressed", button.textContent === name);
  };
  const buttons = Object.keys(models).map((name) => h("button.link", { onclick: () => show(name) }, name));
  const rows = Object.values(models).map(({ summary, timing }, index) => [
    buttons[index],
    summary.verdict,
    timing ? timingOf(timing) : speedOf(summary),
    spell.size(summary.bytes_before),
  ]);
  // The largest word on the page must not be better than the folder's verdict, which is its worst graph's.
  show(Object.keys(models).find((name) => models[name].summary.verdict === whole.verdict));
  return [
    card("Graphs", null, table(["Graph", "Verdict", "Speed-up", "Size of the original"], rows)),
    carriedNote(carried),
    notices(warnings),
    aside,
    chosen,
  ];
}

/** `aside` stands below the headline. */
export function reportView(report, drawing, aside) {
  if (Object.keys(report.models ?? {}).length) return folderView(report, aside);
  const blamed = report.blamed.map(
    (each) => `${each.owner}'s ${each.rule} went wrong and was left out: ${each.reason}`,
  );
  return [
    headline(report),
    report.summary.options && h("p.note.options", `Compiled with ${spell.options(report.summary.options)}.`),
    carriedNote(report.carried),
    notices([...report.warnings, ...blamed]),
    decodingCard(report),
    precisionCard(report),
    timeCard(report),
    aside,
    graphCard(drawing, report.native?.kernels),
    nativeCard(report),
    h("div.pair", operatorsCard(report), rulesCard(report), stagesCard(report), memoryCard(report)),
    backOffsCard(report),
    checksCard(report),
  ];
}

export function interfaceCard(model) {
  const rows = ["input", "output"].flatMap((kind) =>
    inFamilies(Object.entries(model[`${kind}s`])).map((pair) => [kind, ...pair]),
  );
  return card(
    "Inputs and outputs",
    null,
    abridged(rows, (shown) => table(["Kind", "Name", "Type"], shown)),
  );
}

export function modelView(model, drawing) {
  const weights = Object.values(model.parameters).reduce((sum, count) => sum + count, 0);
  const rows = Object.entries(model.operators).map(([name, count]) => ({
    name,
    values: [count],
    text: spell.count(count),
  }));
  return [
    h(
      "div.figures",
      figure(
        "Size",
        spell.size(model.bytes),
        model.data_files.length ? `with ${spell.counted(model.data_files.length, "data file")}` : "in one file",
      ),
      figure("Nodes", spell.count(model.nodes), `of ${spell.counted(rows.length, "operator")}`),
      figure(
        "Weights",
        weights.toLocaleString("en", { notation: "compact" }),
        Object.keys(model.parameters).join(", "),
      ),
      figure("Opset", `${model.opsets["ai.onnx"] ?? "–"}`, `IR version ${model.ir_version}`),
    ),
    notices(model.warnings),
    h("div.pair", card("Operators", null, barChart(rows)), interfaceCard(model)),
    graphCard(drawing),
  ];
}
