// The files that were chosen, and what each is for.
"use strict";

const ROLES = [
  [/\.(onnx|onnxtxt|onnxtext|zip)$/i, "model"],
  [/\.npz$/i, "sample"],
  [/\.(ya?ml|json)$/i, "patterns"],
];
// What lies beside a model in a repository, and is none of its data.
const BYSTANDERS = /(^|\/)\.|\.(md|txt|json|ya?ml|py|png|jpe?g|zip|safetensors|h5|msgpack|ot)$|pytorch_model/i;

/** Resolves to [{path, file}]. The items must be taken before the event ends. */
async function droppedFiles(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const found = [];
  const visit = async (entry) => {
    const path = entry.fullPath.slice(1);
    if (entry.isFile) return BYSTANDERS.test(path) || found.push({ path, file: await new Promise((...ends) => entry.file(...ends)) });
    const reader = entry.createReader();
    for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
      for (const each of batch) await visit(each);
    }
  };
  for (const [entry, file] of items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()])) {
    if (entry?.isDirectory) await visit(entry);
    else found.push({ path: file.name, file });
  }
  return found;
}

class Choice {
  entries = [];

  /** A new model takes the place of the last, with the files that came before it. */
  add(added) {
    const entries = added.map((each) => ({ ...each, role: ROLES.find(([pattern]) => pattern.test(each.path))?.[1] ?? "data" }));
    const models = entries.filter((each) => each.role === "model");
    const kept = models.length && this.model ? [] : this.entries.filter((old) => !entries.some((each) => each.path === old.path));
    this.entries = [...kept, ...entries];
    if (models.length) this.choose(models.find((each) => each.file.name === "model.onnx") ?? models[0]);
    // The service can say what a lone file of another kind is.
    else if (this.entries.length === 1 && entries[0]?.role === "data" && !/data$/.test(entries[0].path)) entries[0].role = "model";
  }

  choose(model) {
    for (const each of this.entries) if (each.role === "model") each.role = "not used";
    model.role = "model";
  }

  remove(entry) {
    this.entries = this.entries.filter((each) => each !== entry);
  }

  get model() {
    return this.entries.find((each) => each.role === "model");
  }

  /** Data is named by its path from the model. What lies outside the model's folder is not its. */
  get parts() {
    const folder = this.model?.path.replace(/[^/]*$/, "") ?? "";
    const fields = { model: "model", data: "files", sample: "samples", patterns: "patterns" };
    return this.entries
      .filter(({ role, path }) => fields[role] && (role !== "data" || path.startsWith(folder) || !path.includes("/")))
      .map((each) => ({ ...each, field: fields[each.role], name: each.path.startsWith(folder) ? each.path.slice(folder.length) : each.path }));
  }
}
