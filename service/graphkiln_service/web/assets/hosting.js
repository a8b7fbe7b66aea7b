// Giving a result a name to be called by. A name in use is not taken over without asking.

import { api } from "./api.js";
import { card, fill, h } from "./dom.js";
import { clearRefusals, refuse } from "./refusals.js";
import { titleOf } from "./results.js";

// The service has the last word, but a name with a slash or only dots would not reach its route.
const NAME = /^\w[\w.-]{0,127}$/;
const RULE = "A name is up to 128 letters, digits, '_', '.' and '-', and starts with neither of the last two.";

export function hostingCard(id) {
  const input = h("input", { name: "name", "aria-label": "A name for the model", placeholder: "my-model" });
  const outcome = h("div.row", { role: "status" });
  const reset = () => {
    clearRefusals(form);
    fill(outcome);
  };
  const guarded = (action) => (event) => {
    event.preventDefault();
    reset();
    action().catch((error) => refuse([[input, error.message]]));
  };
  const showAddress = (name) => fill(outcome, "Hosted at ", h("code", `${api.base}/v2/models/${name}/infer`));
  const bind = async (name, condition) => {
    await api.fetch(`v1/models/${name}`, { method: "PUT", body: { compilation: id, ...condition } });
    showAddress(name);
  };
  const ask = async (name) => {
    const live = (await api.json("v1/models")).models.find((each) => each.name === name);
    if (live?.compilation === id) return showAddress(name);
    const use = live ? `has served ${titleOf(live)} since ${new Date(live.bound_at).toLocaleString()}` : "is in use";
    fill(
      outcome,
      h("p.notice", `${name} ${use}. Its callers would get this session at once.`),
      h("button", { onclick: guarded(() => bind(name)) }, "Replace it"),
      h("button", { onclick: reset }, "Keep it"),
    );
  };
  const host = async () => {
    const name = input.value.trim();
    if (!NAME.test(name)) throw new Error(RULE);
    await bind(name, { only_if_free: true }).catch((error) => {
      if (error.code !== "in_use") throw error;
      return ask(name);
    });
  };
  const form = h("form.field", { onsubmit: guarded(host), oninput: reset }, h("div.row", input, h("button", "Host")));
  const note = "Triton and KServe clients can call it by a name, which also keeps it in the cache.";
  return card("Host this session", note, form, outcome);
}
