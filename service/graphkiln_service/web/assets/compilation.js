// One compilation: its stages while it runs, and then its result.

import { alertOf, api } from "./api.js";
import { card, fill, h, heading, spell } from "./dom.js";
import { showAgain } from "./navigation.js";
import { notices, reportView } from "./report.js";
import { snippetsCard } from "./snippets.js";

const CACHE_NOTES = { hit: "from the cache", joined: "shared with an identical request" };

function isFinished(compilation) {
  return !["queued", "running"].includes(compilation.state);
}

export function titleOf(compilation) {
  return compilation.label || compilation.model?.slice(0, 19) || compilation.id;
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

function hostingCard(id) {
  const [name, outcome] = [
    h("input", { required: true, "aria-label": "A name for the model", placeholder: "my-model" }),
    h("div", { role: "status" }),
  ];
  const bind = async (event) => {
    event.preventDefault();
    try {
      const bound = await api.json(`v1/models/${encodeURIComponent(name.value.trim())}`, {
        method: "PUT",
        body: { compilation: id },
      });
      fill(outcome, "Hosted at ", h("code", `${api.base}/v2/models/${bound.name}/infer`));
    } catch (error) {
      fill(outcome, alertOf(error));
    }
  };
  const note = "Triton and KServe clients can call it by a name, which also keeps it in the cache.";
  return card("Host this session", note, h("form.row", { onsubmit: bind }, name, h("button", "Host")), outcome);
}

export async function compilationPage(signal, id) {
  const path = `v1/compilations/${encodeURIComponent(id)}`;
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

  const report = await api.json(`${path}/files/report.json`, { signal });
  const trouble = h("div", { hidden: true });
  const download = (spec, text, file, name = file) =>
    api.downloadLink(
      spec,
      text,
      `${path}/${file}`,
      name,
      (failure) => (fill(trouble, alertOf(failure)).hidden = false),
    );
  const isBundle = "manifest.json" in files;
  const request = JSON.parse(sessionStorage.getItem(`request ${id}`));
  const snippets = request && snippetsCard("The same from a script");
  snippets?.show(request);
  return [
    head(
      "model.onnx" in files && download("a.button", "Download graph", "files/model.onnx", "model.onnx"),
      "model.onnx.data" in files &&
        download("a.button", "Download its weights", "files/model.onnx.data", "model.onnx.data"),
      isBundle && download("a.button.primary", `Download bundle (${spell.size(compilation.bytes)})`, "bundle.zip"),
    ),
    trouble,
    reportView(report, report.drawing),
    snippets,
    report.placement && hostingCard(id),
  ];
}
