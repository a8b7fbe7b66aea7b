// One compilation: its stages while it runs, and then its result.

import { alertOf, api } from "./api.js";
import { othersCard } from "./comparison.js";
import { card, fill, h, heading, spell } from "./dom.js";
import { hostingCard } from "./hosting.js";
import { showAgain } from "./navigation.js";
import { notices, reportView } from "./report.js";
import { isGone, pathOf, stemOf, titleOf } from "./results.js";
import { snippetsCard } from "./snippets.js";

const CACHE_NOTES = { hit: "from the cache", joined: "shared with an identical request" };
const GONE = "This result has left the cache. Compile the model again to get it back.";

function isFinished(compilation) {
  return !["queued", "running"].includes(compilation.state);
}

function progressCard(path, first, signal) {
  const [steps, clock, trouble] = [h("ol.steps", { "aria-live": "polite" }), h("span"), h("div")];
  const note = ({ stage, state }) => {
    const step = stage ?? (state === "queued" ? "waiting for a worker" : "starting");
    if (steps.lastChild?.textContent !== step) steps.append(h("li", step));
  };
  const watch = async () => {
    while (!signal.aborted) {
      try {
        for await (const compilation of api.events(`${path}/events`, signal)) {
          fill(trouble);
          if (isFinished(compilation)) return showAgain();
          note(compilation);
        }
      } catch (error) {
        if (signal.aborted) return;
        if (["not_found", "unauthenticated"].includes(error.code)) return showAgain();
        fill(trouble, notices([`${error.message} Trying again…`]));
      }
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  };
  const count = () =>
    fill(
      clock,
      `${Math.max(0, Math.round((Date.now() - new Date(first.created_at)) / 1000))} s so far. It goes on if you leave this page.`,
    );
  const timer = setInterval(count, 1000);
  signal.addEventListener("abort", () => clearInterval(timer));
  const cancel = () => api.fetch(`${path}/cancel`, { method: "POST" }).catch((error) => fill(trouble, alertOf(error)));
  note(first);
  watch();
  return card(
    "Compiling",
    count(),
    h("progress", { "aria-label": "Compile" }),
    steps,
    trouble,
    h("div.row", h("button", { onclick: cancel }, "Cancel")),
  );
}

/** The request as this tab made it, or else as far as the service knows it, which keeps no names of files. */
function scriptCard({ id, label, summary }, report) {
  const own = JSON.parse(sessionStorage.getItem(`request ${id}`));
  if (!own && !summary.options) return null;
  const graphs = Object.values(report.models ?? {});
  const { verification, patterns } = graphs[0] ?? report;
  const samples = Math.max(0, ...Object.values(verification).map((check) => check.samples));
  const isFolder = graphs.length > 0 || report.carried?.length > 0;
  const name = label || "model.onnx";
  const parts = [
    { field: "model", path: isFolder && !/\.zip$/i.test(name) ? `${name}.zip` : name },
    ...Array.from({ length: samples }, (_, index) => ({ field: "samples", path: `sample-${index + 1}.npz` })),
    ...(patterns.length ? [{ field: "patterns", path: "patterns.yaml" }] : []),
  ];
  const options = { ...(summary.target && { target: summary.target }), ...summary.options };
  const note = "The service keeps no names of files: put in your own, and give curl any data files too.";
  const snippets = snippetsCard("The same from a script", !own && note);
  snippets.show(own ?? { parts, options });
  return snippets;
}

export async function compilationPage(signal, id) {
  const path = pathOf(id);
  const compilation = await api.json(path, { signal });
  const { state, files, summary, error } = compilation;
  const about = [summary?.target, new Date(compilation.created_at).toLocaleString(), CACHE_NOTES[compilation.cache]];
  const head = (...actions) => heading(titleOf(compilation), about.filter(Boolean).join(" · "), actions);
  const back = h("a.button", { href: "#/" }, "Back to the files and options");
  // A compile is shared, so its messages call every model by one name.
  const named = (message) => message.replace(/^model\.onnx(?=:)/, () => titleOf(compilation));
  if (!isFinished(compilation)) return [head(), progressCard(path, compilation, signal)];
  if (state === "cancelled") return [head(), card("Cancelled", "Nothing was made.", h("div.row", back))];
  if (state === "failed")
    return [
      head(),
      card("The compile failed", h("code", error.code), alertOf({ message: named(error.message) }), h("div.row", back)),
    ];

  if (await isGone(compilation, signal)) return [head(), card("No longer stored", GONE, h("div.row", back))];

  const [report, others] = await Promise.all([
    api.json(`${path}/files/report.json`, { signal }),
    othersCard(compilation, signal),
  ]);
  const trouble = h("div", { hidden: true });
  const check = async () => {
    if (await isGone(compilation)) throw new Error(GONE);
  };
  const onError = (failure) => (fill(trouble, alertOf(failure)).hidden = false);
  const download = (spec, text, file, name) => api.downloadLink(spec, text, `${path}/${file}`, name, check, onError);
  const stem = stemOf(compilation);
  const [zip, size] = [`${stem}.zip`, spell.size(compilation.bytes)];
  return [
    head(
      "model.onnx" in files && download("a.button", "Download graph", "files/model.onnx", `${stem}.onnx`),
      // The graph finds its weights by this name.
      "model.onnx.data" in files &&
        download("a.button", "Download its weights", "files/model.onnx.data", "model.onnx.data"),
      "manifest.json" in files &&
        download("a.button.primary", `Download bundle (${size})`, `bundle.zip?name=${encodeURIComponent(zip)}`, zip),
    ),
    trouble,
    reportView(report, report.drawing, others),
    scriptCard(compilation, report),
    report.placement && hostingCard(id),
  ];
}
