// The first page: choose files and options, and send them.
"use strict";

// They last while other pages are shown, so that a model can be compiled again with other options.
const choice = new Choice();
let lastValues = new FormData();

function field(label, name, attributes, spec = "input", ...content) {
  const control = h(spec, { name, ...attributes }, content);
  if (lastValues.has(name)) control.value = lastValues.get(name);
  if (control.selectedIndex === -1) control.selectedIndex = 0;
  return h(spec === "textarea" ? "label.field.wide" : "label.field", label, control);
}

function tick(name, label) {
  return h("label.tick", h("input", { type: "checkbox", name, checked: lastValues.has(name) }), label);
}

function optionFields(targets) {
  const option = (value, text = value) => h("option", { value }, text);
  const offered = [...new Set(targets.map((target) => target.name))];
  return [
    h(
      "div.fields",
      field("Target", "target", {}, "select", offered.length ? offered.map((name, index) => option(!index && name.startsWith("cpu:") ? "" : name, name)) : option("", "cpu")),
      field("Threads", "threads", { type: "number", min: 1, max: 1024, placeholder: "one for each core" }),
      field("Precision", "precision", {}, "select", option("", "As the model has it"), option("int8", "int8 (needs two samples)"), option("fp16", "fp16 (GPUs, two samples)")),
      field("Fix input shapes", "input_shapes", { placeholder: "x:1,3,224,224", spellcheck: "false" }),
    ),
    tick("tune", "Tune: race alternative sessions for up to two minutes, and keep the fastest"),
    h(
      "details",
      { open: ["memory_budget", "segments", "more", "fuse_groups", "no_cache"].some((name) => lastValues.get(name)) },
      h("summary", "More options"),
      h(
        "div.fields",
        field("Error allowed to lower precision", "max_error", { type: "number", min: 0, max: 1, step: "any", placeholder: "0.05" }),
        field("Memory budget", "memory_budget", { placeholder: "512MiB" }),
        field("Standalone stages", "segments", { type: "number", min: 1, max: 1024, placeholder: "none" }),
        h("div.field", tick("fuse_groups", "Fusion groups as functions"), tick("no_cache", "Compile even if cached")),
        field("Any other option, as JSON", "more", { rows: 2, placeholder: '{"skip": ["fuse_matmul_add"]}', spellcheck: "false" }, "textarea"),
      ),
    ),
  ];
}

function readShapes(text) {
  if (/^[[(]?-?\d+(\s*[,x×]\s*-?\d+)*[\])]?$/i.test(text)) return { "": text.match(/-?\d+/g).map(Number) };
  const entry = /\s*(\S.*?):\s*[[(]?(-?\d+(?:\s*[,x×]\s*-?\d+)*)[\])]?(?:[\s;,]+|$)/giy;
  const found = [...text.matchAll(entry)];
  if (found.map((match) => match[0]).join("") !== text) throw new Error("Write each input shape as NAME:SIZES, such as x:1,3,224,224.");
  return Object.fromEntries(found.map(([, name, sizes]) => [name, sizes.match(/-?\d+/g).map(Number)]));
}

function readOptions(values) {
  const given = (name) => values.get(name)?.trim();
  const options = {};
  for (const name of ["target", "precision", "memory_budget"]) if (given(name)) options[name] = given(name);
  for (const name of ["threads", "segments"]) if (given(name)) options[name] = Number(given(name));
  for (const name of SWITCHES) if (given(name)) options[name] = true;
  if (options.precision) options.max_error = Number(given("max_error") || 0.05);
  if (given("input_shapes")) options.input_shapes = readShapes(given("input_shapes"));
  let more;
  try {
    more = JSON.parse(given("more") || "{}");
  } catch (error) {
    throw new Error(`The other options are not JSON: ${error.message}`);
  }
  if (more?.constructor !== Object) throw new Error("The other options must be a JSON object.");
  if (more.emit === "graph") delete options.target;
  return { ...options, ...more };
}

function fileTable(refresh) {
  const act = (action) => () => (action(), refresh(), document.querySelector("form .primary").focus());
  const row = (entry) => [
    entry.path,
    entry.role === SPARE ? h("button.link", { type: "button", onclick: act(() => choice.choose(entry)) }, "Use this model") : entry.role,
    spell.size(entry.file.size),
    h("button.link", { type: "button", "aria-label": `Remove ${entry.path}`, onclick: act(() => choice.remove(entry)) }, "Remove"),
  ];
  return choice.entries.length > 0 && card("Files", null, table(["Name", "Used as", "Size", ""], choice.entries.map(row)));
}

async function formPage(signal) {
  const { targets } = await api.json("v1/targets", { signal });
  const [files, outcome, snippets] = [h("div", { hidden: true }), h("div", { hidden: true }), snippetsCard("The same from a script")];
  const tell = (...content) => (fill(outcome, content).hidden = !content.length);

  const request = () => {
    lastValues = new FormData(form);
    const parts = choice.model ? choice.parts : [{ field: "model", path: "model.onnx" }];
    return { parts, options: readOptions(lastValues), noCache: lastValues.has("no_cache") };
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
  const add = (entries) => (choice.add(entries), refresh(), submit.focus());

  const send = async () => {
    const hasSeveral = choice.entries.some((each) => each.role === SPARE);
    if (!choice.model) throw new Error(hasSeveral ? "There are several models: say which one to use." : "Choose a model first, or try the example.");
    const asked = request();
    const body = new FormData();
    body.append("options", JSON.stringify(asked.options));
    body.append("no_cache", asked.noCache);
    for (const { field, file, name } of asked.parts) body.append(field, FOREIGN.test(name) ? file.slice(0, 4096) : file, name);
    const stop = new AbortController();
    const [bar, amount] = [h("progress", { "aria-label": "Upload" }), h("span.note")];
    tell(card("Uploading", amount, bar, h("div.row", h("button", { type: "button", onclick: () => stop.abort() }, "Cancel"))));
    outcome.scrollIntoView({ block: "nearest" });
    const onProgress = (value, max) => (Object.assign(bar, { max, value }), fill(amount, `${spell.size(value)} of ${spell.size(max)}`));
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
    for (const name of ["input_shapes", "precision"]) form.elements[name].value = "";
    add([{ path: "example.onnx", file: new File([await (await api.fetch("example.onnx")).blob()], "example.onnx") }]);
    await send();
  };

  const picked = () => (add([...picker.files].map((file) => ({ path: file.name, file }))), (picker.value = ""));
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: picked });
  const submit = h("button.primary", "Compile");
  const drop = h(
    "div.drop",
    h("strong", "Drop an ONNX model here"),
    h("p.note", "With its data files, .npz samples and patterns, if it has any. A folder or a zip works too."),
    h("div.row", h("button", { type: "button", onclick: () => picker.click() }, "Choose files"), h("button", { type: "button", onclick: guarded(tryExample) }, "Try the example")),
    picker,
  );
  const form = h("form.stack", { onsubmit: guarded(send), oninput: showLines }, drop, files, card("Options", null, optionFields(targets), h("div.row", submit)), outcome);

  const dragging = (isOver) => (event) => (event.preventDefault(), form.classList.toggle("dragging", isOver));
  const listen = (name, action) => document.addEventListener(name, action, { signal });
  listen("dragover", dragging(true));
  listen("dragleave", dragging(false));
  listen("drop", dragging(false));
  listen("drop", guarded(async (event) => add(await droppedFiles(event.dataTransfer))));
  refresh();
  return [
    heading("Compile a model", "Get an optimised graph and a faster ONNX Runtime session, both checked against the original."),
    !targets.length && notices(["No worker is running, so nothing can be compiled yet. Start one with: graphkiln worker"]),
    form,
    snippets,
  ];
}
