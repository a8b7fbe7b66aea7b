// A native kernel's generated source, on a click.

import { h, heading, spell } from "./dom.js";

const ABSENT = "This report does not have its source. Compile with dump_ir for that of every kernel.";

function showSource({ name, operators, nodes, share, source }) {
  const time = share == null ? "" : `, ${spell.share(share)} of the session's time`;
  const dialog = h(
    "dialog",
    { "aria-label": name, onclose: () => dialog.remove() },
    heading(name, `${operators.join(" ")}. ${spell.counted(nodes, "call")}${time}.`, [
      h("button", { onclick: () => dialog.close() }, "Close"),
    ]),
    source ? h("pre", { tabindex: 0 }, source) : h("p", ABSENT),
  );
  document.getElementById("main").append(dialog);
  dialog.showModal();
}

export function kernelButton(kernel, text = kernel.name) {
  return h("button.link", { onclick: () => showSource(kernel) }, text);
}
