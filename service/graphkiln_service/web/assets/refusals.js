// A refusal stands beside the field that it is about.

import { h } from "./dom.js";

export function clearRefusals(within) {
  for (const each of within.querySelectorAll(".refusal")) each.remove();
  for (const each of within.querySelectorAll("[aria-invalid]")) {
    each.removeAttribute("aria-invalid");
    each.removeAttribute("aria-errormessage");
  }
}

/** Show [control, reason] pairs, and bring the first into sight. Each control is in a `.field`. */
export function refuse(refusals) {
  for (const [control, reason] of refusals) {
    const id = `${control.name}-refusal`;
    control.closest(".field").append(h("p.refusal", { id, role: "alert" }, reason));
    control.setAttribute("aria-invalid", "true");
    control.setAttribute("aria-errormessage", id);
    control.closest("details")?.setAttribute("open", "");
  }
  const first = refusals[0]?.[0];
  first?.focus({ preventScroll: true });
  first?.closest(".field").scrollIntoView({ block: "center" });
}
