// The first page: choose files and options, and send them.

import { alertOf, api } from "./api.js";
import { card, fill, h, heading, spell, table } from "./dom.js";
import { Choice, droppedFiles, FOREIGN, inFolder, SPARE } from "./files.js";
import { optionFields, readOptions } from "./options.js";
import { notices } from "./report.js";
import { snippetsCard } from "./snippets.js";

// They last while other pages are shown, so that a model can be compiled again with other options.
export const choice = new Choice();
let lastValues = null;

function fileTable(refresh) {
  const act = (action) => () => {
    action();
    refresh();
    document.querySelector("form .primary").focus();
  };
  const row = (entry) => [
    entry.path,
    entry.role === SPARE
      ? h("button.link", { type: "button", onclick: act(() => choice.choose(entry)) }, "Use this model")
      : entry.role,
    spell.size(entry.file.size),
    h(
      "button.link",
      { type: "button", "aria-label": `Remove ${entry.path}`, onclick: act(() => choice.remove(entry)) },
      "Remove",
    ),
  ];
  return (
    choice.entries.length > 0 && card("Files", null, table(["Name", "Used as", "Size", ""], choice.entries.map(row)))
  );
}

export async function formPage(signal) {
  const { targets } = await api.json("v1/targets", { signal });
  const [files, outcome, snippets] = [
    h("div", { hidden: true }),
    h("div", { hidden: true }),
    snippetsCard("The same from a script"),
  ];
  const tell = (...content) => (fill(outcome, content).hidden = !content.length);

  const request = () => {
    lastValues = new FormData(form);
    const parts = choice.model ? choice.parts : [{ field: "model", path: "model.onnx" }];
    return { parts, folder: choice.folder, options: readOptions(lastValues), noCache: lastValues.has("no_cache") };
  };
  const showLines = () => {
    try {
      snippets.show(request());
    } catch {
      // The lines stay as they were while something is half typed. Compile says what is wrong.
    }
  };
  const refresh = () => {
    fill(files, fileTable(refresh)).hidden = !choice.entries.length;
    drop.classList.toggle("filled", choice.entries.length > 0);
    tell();
    showLines();
  };
  const add = (entries) => {
    choice.add(entries);
    refresh();
    submit.focus();
  };

  const send = async () => {
    const hasSeveral = choice.entries.some((each) => each.role === SPARE);
    if (!choice.model)
      throw new Error(
        hasSeveral ? "There are several models: say which one to use." : "Choose a model first, or try the example.",
      );
    const asked = request();
    const body = new FormData();
    body.append("options", JSON.stringify(asked.options));
    body.append("no_cache", asked.noCache);
    if (asked.folder) {
      body.append("model_path", asked.parts.find((part) => part.field === "model").name);
      body.append("label", asked.folder);
    }
    for (const { field, file, name } of asked.parts)
      body.append(field, field === "model" && FOREIGN.test(name) ? file.slice(0, 4096) : file, name);
    const stop = new AbortController();
    const [bar, amount] = [h("progress", { "aria-label": "Upload" }), h("span.note")];
    tell(
      card(
        "Uploading",
        amount,
        bar,
        h("div.row", h("button", { type: "button", onclick: () => stop.abort() }, "Cancel")),
      ),
    );
    outcome.scrollIntoView({ block: "nearest" });
    const onProgress = (value, max) => {
      Object.assign(bar, { max, value });
      fill(amount, `${spell.size(value)} of ${spell.size(max)}`);
    };
    const { id } = await api.upload(body, onProgress, stop.signal);
    sessionStorage.setItem(`request ${id}`, JSON.stringify(asked));
    if (!signal.aborted) location.hash = `#/compilations/${id}`;
  };
  const guarded = (action) => async (event) => {
    event.preventDefault();
    if (submit.disabled) return;
    submit.disabled = true;
    try {
      await action(event);
    } catch (error) {
      error.name === "AbortError" ? tell() : tell(alertOf(error));
      outcome.scrollIntoView({ block: "nearest" });
    }
    submit.disabled = false;
    if (!signal.aborted) submit.focus();
  };
  const tryExample = async () => {
    choice.entries = [];
    for (const name of ["input_shapes", "test_shapes", "max_error", "error_metric", "precision"])
      form.elements[name].value = "";
    add([{ path: "example.onnx", file: new File([await (await api.fetch("example.onnx")).blob()], "example.onnx") }]);
    await send();
  };

  const pickerOf = (entriesOf, attributes) => {
    const onchange = ({ target }) => {
      add([...target.files].flatMap(entriesOf));
      target.value = "";
    };
    return h("input", { type: "file", hidden: true, onchange, ...attributes });
  };
  const picker = pickerOf((file) => ({ path: file.name, file }), { multiple: true });
  const folderPicker = pickerOf((file) => inFolder(file.webkitRelativePath, file), { webkitdirectory: true });
  const submit = h("button.primary", "Compile");
  const drop = h(
    "div.drop",
    h("strong", "Drop an ONNX model here"),
    h("p.note", "With its data files, .npz samples and patterns, if it has any. A folder or a zip works too."),
    h(
      "div.row",
      h("button", { type: "button", onclick: () => picker.click() }, "Choose files"),
      h("button", { type: "button", onclick: () => folderPicker.click() }, "Choose a folder"),
      h("button", { type: "button", onclick: guarded(tryExample) }, "Try the example"),
    ),
    picker,
    folderPicker,
  );
  const form = h(
    "form.stack",
    { onsubmit: guarded(send), oninput: showLines },
    drop,
    files,
    card("Options", null, optionFields(targets, lastValues), h("div.row", submit)),
    outcome,
  );

  const dragging = (isOver) => (event) => {
    event.preventDefault();
    form.classList.toggle("dragging", isOver);
  };
  const listen = (name, action) => document.addEventListener(name, action, { signal });
  listen("dragover", dragging(true));
  listen("dragleave", dragging(false));
  listen("drop", dragging(false));
  listen(
    "drop",
    guarded(async (event) => add(await droppedFiles(event.dataTransfer))),
  );
  refresh();
  return [
    heading(
      "Compile a model",
      "Get an optimised graph and a faster ONNX Runtime session, both checked against the original.",
    ),
    !targets.length &&
      notices(["No worker is running, so nothing can be compiled yet. Start one with: graphkiln worker"]),
    form,
    snippets,
  ];
}
