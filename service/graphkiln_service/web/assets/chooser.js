// The part of the form that takes files and lists them. The choice lasts while other pages are shown.

import { alertOf } from "./api.js";
import { abridged, card, fill, h, spell, table } from "./dom.js";
import { Choice, inFolder, loose, SPARE } from "./files.js";
import { notices } from "./report.js";
import { stopUploadUnlessAmong } from "./upload.js";

export const choice = new Choice();
const listeners = new EventTarget();
const lost = JSON.parse(sessionStorage.getItem("files") ?? "[]");
let news = lost.length ? notices([`A browser keeps no files over a reload. Choose them again: ${few(lost)}.`]) : [];

function few(paths) {
  return paths.slice(0, 5).join(", ") + (paths.length > 5 ? ` and ${spell.count(paths.length - 5)} more` : "");
}

/** Show the choice as it is now, with these elements beside it. */
export function tellOfFiles(...content) {
  news = content;
  const { parts } = choice;
  sessionStorage.setItem("files", JSON.stringify(parts.map((part) => part.path)));
  stopUploadUnlessAmong(parts);
  listeners.dispatchEvent(new Event("change"));
}

/** `coming` is a promise of entries. */
export async function addFiles(coming) {
  try {
    const gone = choice.add(await coming).map((each) => each.path);
    tellOfFiles(gone.length > 0 && notices([`The new model has taken the place of ${few(gone)}.`]));
  } catch (error) {
    tellOfFiles(alertOf(error));
  }
}

function filesCard() {
  const act = (label, text, action) => {
    const onclick = () => {
      action();
      tellOfFiles();
      document.querySelector("form .primary").focus({ preventScroll: true });
    };
    return h("button.link", { type: "button", "aria-label": label, onclick }, text);
  };
  const remove = (entry) => act(`Remove ${entry.path}`, "Remove", () => choice.remove(entry));
  // An error about a sample gives its number.
  const samples = choice.entries.filter((each) => each.role === "sample");
  const roleOf = (entry) => (samples.includes(entry) ? `sample ${samples.indexOf(entry) + 1}` : entry.role);
  const row = ({ entry }) => [
    entry.path,
    entry.role === SPARE ? [`${SPARE} `, act(null, "Use this model", () => choice.choose(entry))] : roleOf(entry),
    spell.size(entry.file.size),
    remove(entry),
  ];
  const { uses } = choice;
  const [used, left] = [uses.filter((use) => !use.why), uses.filter((use) => use.why)];
  const leftRow = ({ entry, why }) => [entry.path, why, remove(entry)];
  return card(
    "Files",
    null,
    used.length > 0 && table(["Name", "Used as", "Size", ""], used.map(row)),
    left.length > 0 && abridged(left, (shown) => table(["Left out", "Why", ""], shown.map(leftRow)), 5),
    h(
      "div.row",
      act(null, "Remove all", () => (choice.entries = [])),
    ),
  );
}

export function chooser(signal, onChange, ...buttons) {
  const pickerOf = (entryOf, attributes) => {
    const onchange = ({ target }) => {
      addFiles(Promise.all([...target.files].map(entryOf)));
      target.value = "";
    };
    return h("input", { type: "file", hidden: true, onchange, ...attributes });
  };
  const picker = pickerOf(loose, { multiple: true });
  const folderPicker = pickerOf((file) => inFolder(file.webkitRelativePath, file), { webkitdirectory: true });
  const drop = h(
    "div.drop",
    h("strong", "Drop an ONNX model here"),
    h("p.note", "With its data files, .npz samples and patterns, if it has any. A folder or a zip works too."),
    h(
      "div.row",
      h("button", { type: "button", onclick: () => picker.click() }, "Choose files"),
      h("button", { type: "button", onclick: () => folderPicker.click() }, "Choose a folder"),
      buttons,
    ),
    picker,
    folderPicker,
  );
  const listed = h("div.stack");
  const show = () => {
    const isFilled = choice.entries.length > 0;
    fill(listed, news, isFilled && filesCard()).hidden = !listed.firstChild;
    drop.classList.toggle("filled", isFilled);
  };
  for (const action of [show, onChange]) listeners.addEventListener("change", action, { signal });
  for (const name of ["dragover", "dragleave", "drop"])
    document.addEventListener(name, () => drop.classList.toggle("dragging", name === "dragover"), { signal });
  show();
  return h("div.stack.chooser", drop, listed);
}
