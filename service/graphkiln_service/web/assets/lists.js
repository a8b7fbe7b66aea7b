// Recent compilations, workers, the cache, and the routes.

import { alertOf, api } from "./api.js";
import { card, empty, figure, fill, h, heading, spell, table } from "./dom.js";
import { refreshButton, showAgain } from "./navigation.js";
import { isGone, stateOf, titleOf } from "./results.js";
import { speedOf } from "./speed.js";

export async function recentPage(signal, token = "") {
  const page = await api.json(`v1/compilations?page_size=30&page_token=${encodeURIComponent(token)}`, { signal });
  const gone = await Promise.all(page.compilations.map((each) => isGone(each, signal)));
  const row = ({ summary, ...each }, index) => [
    [
      gone[index] ? titleOf(each) : h("a", { href: `#/compilations/${each.id}` }, titleOf(each)),
      h("p.note", [each.model?.slice(7, 15), summary && spell.options(summary.options)].filter(Boolean).join(" · ")),
    ],
    stateOf(gone[index] ? "no longer stored" : (summary?.verdict ?? each.state)),
    summary && speedOf(summary),
    summary && (summary.target ?? "graph alone"),
    each.cache,
    new Date(each.created_at).toLocaleString(),
  ];
  const none = empty("Nothing has been compiled lately", h("a", { href: "#/" }, "Compile a model"));
  const list = page.compilations.length
    ? table(["Model", "Result", "Speed-up", "Target", "Cache", "Asked at"], page.compilations.map(row))
    : none;
  const older = page.next_page_token && h("a.button", { href: `#/recent/${page.next_page_token}` }, "Older");
  return [heading("Recent compilations", null, [refreshButton(), older]), h("section.card", list)];
}

export async function workersPage(signal) {
  const { targets } = await api.json("v1/targets", { signal });
  const fault = await api.fetch("readyz", { signal }).then(
    () => null,
    (error) => error,
  );
  const row = ({ name, workers, fingerprint, compiler_version }) => [
    name,
    spell.count(workers),
    fingerprint.provider,
    fingerprint.onnxruntime,
    compiler_version,
  ];
  const none = empty("No worker is running", ["Start one with ", h("code", "graphkiln worker --redis-url URL")]);
  return [
    heading("Workers", "By the targets that they offer. One worker may offer several.", [refreshButton()]),
    fault && targets.length > 0 && alertOf(fault),
    h(
      "section.card",
      targets.length ? table(["Target", "Workers", "Provider", "ONNX Runtime", "Compiler"], targets.map(row)) : none,
    ),
  ];
}

export async function cachePage(signal) {
  const [usage, { models }] = await Promise.all(["v1/cache", "v1/models"].map((path) => api.json(path, { signal })));
  const trouble = h("div", { hidden: true });
  const change = (question, path, details) => () =>
    confirm(question) &&
    api.fetch(path, details).then(showAgain, (error) => (fill(trouble, alertOf(error)).hidden = false));
  const clear = change("Remove every upload and result that has no name?", "v1/cache/prune", {
    method: "POST",
    body: { max_bytes: 0 },
  });
  // A name outlives the record of its compilation.
  const gone = await Promise.all(models.map((each) => isGone({ id: each.compilation, state: "succeeded" }, signal)));
  const row = ({ name, summary, bound_at, ...named }, index) => [
    name,
    [
      gone[index] ? titleOf(named) : h("a", { href: `#/compilations/${named.compilation}` }, titleOf(named)),
      h("p.note", `${summary.target} · ${spell.options(summary.options)}`),
    ],
    stateOf(summary.verdict),
    speedOf(summary),
    new Date(bound_at).toLocaleString(),
    h(
      "button.link",
      {
        "aria-label": `Remove ${name}`,
        onclick: change(`Stop hosting ${name}?`, `v1/models/${name}`, { method: "DELETE" }),
      },
      "Remove",
    ),
  ];
  const none = empty("No session has a name", "Give one at the foot of its result.");
  return [
    heading("Cache", "What was used least recently goes first.", [
      h("button", { onclick: clear, disabled: !usage.blobs }, "Clear the cache"),
    ]),
    trouble,
    h(
      "div.figures",
      figure("Stored", spell.size(usage.bytes), `of ${spell.size(usage.max_bytes)} for all tenants`),
      figure("Results", spell.count(usage.results), `of ${spell.counted(usage.models, "model")}`),
      figure("Kept for", `${spell.digits(usage.max_age / 86400)} days`, "after the last use"),
    ),
    card(
      "Hosted models",
      "These are never evicted.",
      models.length ? table(["Name", "Model", "Result", "Speed-up", "Since", ""], models.map(row)) : none,
    ),
  ];
}

export async function routesPage(signal) {
  const { paths, components } = await api.json("openapi.json", { signal });
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, route]) => ({ path, method, ...route })),
  );
  const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
  const breakable = (text) => text.split(/(?<=\S)(?=[/?&])/).map((part) => [part, h("wbr")]);
  const query = ({ parameters = [] }) =>
    parameters.filter((each) => each.in === "query").map((each, index) => `${index ? "&" : "?"}${each.name}=`);
  const row = (route) => [
    h("code", breakable(`${route.method.toUpperCase()} ${route.path}${query(route).join("")}`)),
    prose(route.description),
  ];
  const options = Object.entries(components.schemas.Options.properties).map(([name, each]) => [
    h("code", name),
    prose(each.description),
  ]);
  return [
    heading("REST API", null, [h("a.button", { href: "openapi.json" }, "openapi.json")]),
    [...Map.groupBy(routes, (route) => route.tags[0])].map(([tag, own]) =>
      card(tag[0].toUpperCase() + tag.slice(1), null, table(["Route", "What it does"], own.map(row))),
    ),
    card("Options of a compile", null, table(["Option", "What it does"], options)),
  ];
}
