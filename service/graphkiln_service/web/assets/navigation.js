// Asking for the present page anew, which app.js does whenever the address changes.

import { h } from "./dom.js";

export function showAgain() {
  dispatchEvent(new Event("hashchange"));
}

export function refreshButton() {
  return h("button", { onclick: showAgain }, "Refresh");
}
