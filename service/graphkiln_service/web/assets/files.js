// The files that were chosen, and what each is for.

const ROLES = [
  [/\.(onnx|onnxtxt|onnxtext|zip)$/i, "model"],
  [/\.npz$/i, "sample"],
  [/\.(ya?ml|json)$/i, "patterns"],
  [/\.npy$|(in|out)put_\d+\.pb$/i, "not used: a sample must be an .npz file"],
];
export const SPARE = "not used";
// The start of such a file is enough for the service to say how to export it.
export const FOREIGN = /\.(safetensors|pt|pth|pt2|ckpt|h5|keras|tflite|gguf)$|pytorch_model.*\.bin$|saved_model\.pb$/i;
// What lies beside a model in a repository, and is none of its data.
const BYSTANDERS = /(^|\/)\.|\.(md|txt|json|ya?ml|py|png|jpe?g|zip|msgpack|ot)$/i;

/** Resolves to [{path, file}]. The items must be taken before the event ends. */
export async function droppedFiles(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const found = [];
  const visit = async (entry) => {
    const path = entry.fullPath.slice(1);
    if (entry.isFile)
      return BYSTANDERS.test(path) || found.push({ path, file: await new Promise((...ends) => entry.file(...ends)) });
    const reader = entry.createReader();
    const next = () => new Promise((...ends) => reader.readEntries(...ends));
    for (let batch = await next(); batch.length; batch = await next()) {
      for (const each of batch) await visit(each);
    }
  };
  for (const [entry, file] of items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()])) {
    if (entry?.isDirectory) await visit(entry);
    else found.push({ path: file.name, file });
  }
  if (!found.length) {
    throw new Error(
      "That holds no model. A browser leaves out a folder's links, as in a Hugging Face cache: drop the files themselves.",
    );
  }
  return found;
}

export class Choice {
  entries = [];

  /** A new model takes the place of the last, with the files that came before it. */
  add(added) {
    const hasOnnx = [...added, ...this.entries].some((each) => ROLES[0][0].test(each.path));
    const foreign = added.find((each) => FOREIGN.test(each.path));
    // The service can also say what a lone file of an unknown kind is.
    const lone =
      added.length === 1 &&
      !this.entries.length &&
      !ROLES.some(([kind]) => kind.test(added[0].path)) &&
      !/data$/.test(added[0].path);
    if (!hasOnnx && (foreign || lone)) {
      this.entries = [{ ...(foreign ?? added[0]), role: "model" }];
      return;
    }

    const roleOf = ({ path }) => ROLES.find(([kind]) => kind.test(path))?.[1] ?? "data";
    const entries = added.filter((each) => !FOREIGN.test(each.path)).map((each) => ({ ...each, role: roleOf(each) }));
    const models = entries.filter((each) => each.role === "model");
    const kept =
      models.length && this.model ? [] : this.entries.filter((old) => !entries.some((each) => each.path === old.path));
    this.entries = [...kept, ...entries];
    for (const each of models) each.role = SPARE;
    this.chooseIfClear();
  }

  /** As the command line does: of those nearest the top, the only one or the one with the usual name. */
  chooseIfClear() {
    const depth = (each) => each.path.split("/").length;
    const spare = this.entries.filter((each) => each.role === SPARE);
    const top = spare.filter((each) => depth(each) === Math.min(...spare.map(depth)));
    const usual = top.filter((each) => each.file.name === "model.onnx");
    const best = usual.length ? usual : top;
    if (!this.model && best.length === 1) this.choose(best[0]);
  }

  choose(model) {
    for (const each of this.entries) if (each.role === "model") each.role = SPARE;
    model.role = "model";
  }

  remove(entry) {
    this.entries = this.entries.filter((each) => each !== entry);
    this.chooseIfClear();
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
      .map((each) => ({
        ...each,
        field: fields[each.role],
        name: each.path.startsWith(folder) ? each.path.slice(folder.length) : each.path,
      }));
  }
}
