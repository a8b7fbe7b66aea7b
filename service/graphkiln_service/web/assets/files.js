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
const BYSTANDERS = /\.(md|txt|json|ya?ml|py|png|jpe?g)$/i;
const NEVER_SENT = /(^|\/)\.|\.(zip|msgpack|ot)$/i;
// As on the command line, these stay on the user's machine when a whole folder is chosen.
const PRIVATE = /(credential|secret|passw)(?!.*\.onnx)[^/]*$|\/id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx)$/i;
// With one of these, a folder is what an application loads, and the service keeps its other files.
const CONFIGURATION = /^[^/]*\/(config|genai_config|model_index|modules)\.json$/;
const [CARRIED, PART] = ["kept with the model", "graph"];

/** The entry of a file whose path starts with the name of the folder that was chosen, if it is of use. */
export function inFolder(path, file) {
  return NEVER_SENT.test(path) || PRIVATE.test(path) ? [] : [{ path, file, folder: path.split("/")[0] }];
}

/** Resolves to [{path, file, folder}]. The items must be taken before the event ends. */
export async function droppedFiles(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const found = [];
  const visit = async (entry) => {
    const path = entry.fullPath.slice(1);
    if (NEVER_SENT.test(path)) return;
    if (entry.isFile) return found.push(...inFolder(path, await new Promise((...ends) => entry.file(...ends))));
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

    // A layer after the graph, such as that in `2_Dense`, needs its weights.
    const isOfLayer = ({ path }) => /^[^/]*\/\d+_[^/]*\/[^/]*$/.test(path);
    const roleOf = (each) =>
      each.folder && (BYSTANDERS.test(each.path) || isOfLayer(each))
        ? CARRIED
        : (ROLES.find(([kind]) => kind.test(each.path))?.[1] ?? "data");
    const entries = added
      .filter((each) => !FOREIGN.test(each.path) || isOfLayer(each))
      .map((each) => ({ ...each, role: roleOf(each) }));
    const models = entries.filter((each) => each.role === "model");
    const kept =
      models.length && this.model ? [] : this.entries.filter((old) => !entries.some((each) => each.path === old.path));
    this.entries = [...kept, ...entries];
    for (const each of models) each.role = SPARE;
    this.chooseIfClear();
    if (!this.folder) this.entries = this.entries.filter((each) => each.role !== CARRIED);
  }

  /** As the command line does: of those nearest the top, the one with the usual name, or else all of a folder. */
  chooseIfClear() {
    const depth = (each) => each.path.split("/").length;
    const spare = this.entries.filter((each) => each.role === SPARE);
    const top = spare.filter((each) => depth(each) === Math.min(...spare.map(depth)));
    const usual = top.filter((each) => each.file.name === "model.onnx");
    const best = usual.length ? usual : top;
    if (this.model) return;
    if (best.length === 1) this.choose(best[0]);
    else if (best.every((each) => each.folder && each.folder === best[0].folder))
      for (const each of best) each.role = PART;
  }

  choose(model) {
    for (const each of this.entries) if (["model", PART].includes(each.role)) each.role = SPARE;
    model.role = "model";
  }

  remove(entry) {
    this.entries = this.entries.filter((each) => each !== entry);
    this.chooseIfClear();
  }

  get model() {
    return this.entries.find((each) => ["model", PART].includes(each.role));
  }

  /** The folder that is sent whole, if any. */
  get folder() {
    const { folder, role } = this.model ?? {};
    const isConfigured = this.entries.some((each) => each.folder === folder && CONFIGURATION.test(each.path));
    return folder && (role === PART || isConfigured) ? folder : null;
  }

  /** A file is named by its path in the folder that is sent, or else from the model. What lies outside is not sent. */
  get parts() {
    const folder = this.folder ? `${this.folder}/` : (this.model?.path.replace(/[^/]*$/, "") ?? "");
    const fields = { model: "model", data: "files", sample: "samples", patterns: "patterns" };
    if (this.folder) Object.assign(fields, { [CARRIED]: "files", [PART]: "files" });
    return this.entries
      .filter(({ role, path }) => fields[role] && (role !== "data" || path.startsWith(folder) || !path.includes("/")))
      .map((each) => ({
        ...each,
        field: each === this.model ? "model" : fields[each.role],
        name: each.path.startsWith(folder) ? each.path.slice(folder.length) : each.path,
      }));
  }
}
