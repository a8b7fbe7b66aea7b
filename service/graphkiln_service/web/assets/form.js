// The first page: choose files and options, and send them.

import { alertOf, api } from "./api.js";
import { addFiles, choice, chooser, tellOfFiles } from "./chooser.js";
import { card, fill, h, heading } from "./dom.js";
import { SPARE } from "./files.js";
import { optionFields, placed, readOptions } from "./options.js";
import { clearRefusals, refuse } from "./refusals.js";
import { notices } from "./report.js";
import { snippetsCard } from "./snippets.js";
import { isUploading, upload } from "./upload.js";

export async function formPage(signal) {
  const { targets } = await api.json("v1/targets", { signal });
  const [outcome, snippets] = [h("div", { hidden: true }), snippetsCard("The same from a script")];
  const tell = (...content) => (fill(outcome, content).hidden = !content.length);

  const read = () => {
    const values = new FormData(form);
    const parts = choice.model ? choice.parts : [{ field: "model", path: "model.onnx" }];
    const { options, refusals } = readOptions(values);
    return { refusals, request: { parts, folder: choice.folder, options, noCache: values.has("no_cache") } };
  };
  const showLines = () => {
    const { refusals, request } = read();
    // The lines stay as they were while something is half typed. Compile says what is wrong.
    if (!refusals.length) snippets.show(request);
  };
  const onInput = ({ target }) => {
    clearRefusals(target.closest(".field") ?? outcome);
    sessionStorage.setItem("options", new URLSearchParams(new FormData(form)));
    showLines();
  };
  const refuseOptions = (refusals) =>
    refuse(refusals.map((each) => placed(each, new FormData(form))).map(([name, why]) => [form.elements[name], why]));
  const refuseFiles = (error) => {
    tellOfFiles(alertOf(error));
    form.querySelector(".chooser [role=alert]").scrollIntoView({ block: "center" });
  };
  const onRefusal = (error) => {
    if (signal.aborted) return false;
    if (error.code === "unknown_target") refuseOptions([{ option: "target", reason: error.message }]);
    else if (["invalid_options", "invalid_request", "too_large"].includes(error.code)) refuseFiles(error);
    else return false;
    return true;
  };

  const send = async () => {
    if (!choice.model) {
      const hasSeveral = choice.entries.some((each) => each.role === SPARE);
      const message = hasSeveral
        ? "There are several models: say which one to use."
        : "Choose a model first, or try the example.";
      return refuseFiles({ message });
    }
    const { refusals, request } = read();
    refusals.push(...(await api.json("v1/options/check", { method: "POST", body: request.options })).refusals);
    if (refusals.length) return refuseOptions(refusals);
    // A file may have been removed while the options were checked.
    if (!choice.model) return send();
    tellOfFiles();
    await upload(read().request, onRefusal);
  };
  const guarded = (action) => async (event) => {
    event.preventDefault();
    if (isUploading()) return tell(alertOf({ message: "An upload is under way: wait for it, or cancel it." }));
    if (submit.disabled) return;
    submit.disabled = true;
    clearRefusals(form);
    tell();
    await action().catch((error) => tell(alertOf(error)));
    submit.disabled = false;
  };
  const tryExample = async () => {
    const isOwn = choice.entries.some((each) => !each.isExample);
    if (isOwn && !confirm("Put the example in the place of the files that you chose?")) return;
    const file = new File([await (await api.fetch("example.onnx")).blob()], "example.onnx");
    choice.entries = [];
    await addFiles([{ path: file.name, file, isExample: true }]);
    await send();
  };

  const submit = h("button.primary", "Compile");
  const last = sessionStorage.getItem("options");
  const form = h(
    "form.stack",
    { onsubmit: guarded(send), oninput: onInput },
    chooser(signal, showLines, h("button", { type: "button", onclick: guarded(tryExample) }, "Try the example")),
    card("Options", null, optionFields(targets, last && new URLSearchParams(last)), h("div.row", submit), outcome),
  );
  showLines();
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
