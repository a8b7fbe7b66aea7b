// The upload under way. It shows above every page, so that it stays in sight and can be cancelled.

import { alertOf, api } from "./api.js";
import { card, fill, h, spell } from "./dom.js";
import { FOREIGN } from "./files.js";
import { notices } from "./report.js";

const place = document.getElementById("upload");
let current = null;

function tell(...content) {
  fill(place, content).hidden = !content.length;
}

export function isUploading() {
  return current !== null;
}

export function stopUploadUnlessAmong(parts) {
  const files = new Set(parts.map((part) => part.file));
  const gone = current?.parts.find((part) => !files.has(part.file));
  if (gone) current.stop.abort(`The upload was cancelled, as ${gone.path} is no longer chosen.`);
}

/** What an upload that has ended had to say is for one page only. */
export function forgetEndedUpload() {
  if (!current) tell();
}

function bodyOf({ parts, folder, options, noCache }) {
  const body = new FormData();
  body.append("options", JSON.stringify(options));
  body.append("no_cache", noCache);
  if (folder) {
    body.append("model_path", parts.find((part) => part.field === "model").name);
    body.append("label", folder);
  }
  for (const { field, file, name } of parts)
    body.append(field, field === "model" && FOREIGN.test(name) ? file.slice(0, 4096) : file, name);
  return body;
}

/** Send a request, and lead to its compilation. A refusal goes to `onRefusal`, which says whether it has shown it. */
export async function upload(request, onRefusal) {
  const stop = new AbortController();
  const title = request.folder ?? request.parts.find((part) => part.field === "model").path;
  const [bar, amount] = [h("progress", { "aria-label": "Upload" }), h("span")];
  const cancel = h("button", { onclick: () => stop.abort("The upload was cancelled.") }, "Cancel");
  const onProgress = (value, max) => {
    Object.assign(bar, { max, value });
    fill(amount, `: ${spell.size(value)} of ${spell.size(max)}`);
  };
  current = { parts: request.parts, stop };
  tell(card("Uploading", [title, amount], h("div.row", bar, cancel)));
  try {
    const { id } = await api.upload(bodyOf(request), onProgress, stop.signal);
    if (stop.signal.aborted) await api.fetch(`v1/compilations/${id}/cancel`, { method: "POST" });
    stop.signal.throwIfAborted();
    sessionStorage.setItem(`request ${id}`, JSON.stringify(request));
    const href = `#/compilations/${id}`;
    if (document.querySelector(".chooser")) location.hash = href;
    else tell(notices([[`${title} is uploaded. `, h("a", { href }, "See its compile")]]));
  } catch (error) {
    if (error === stop.signal.reason) tell(notices([error]));
    else if (onRefusal(error)) tell();
    else tell(alertOf({ message: `${title} was not compiled: ${error.message}` }));
  }
  current = null;
}

addEventListener("beforeunload", (event) => current && event.preventDefault());
