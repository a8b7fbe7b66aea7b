// The files that were chosen, and what each is for. One that is not sent says why.

const MODEL = /\.(onnx|onnxtxt|onnxtext|zip)$/i;
const TEXT = /\.(ya?ml|json)$/i;
const ROLES = [
  [MODEL, "model"],
  [/\.npz$/i, "sample"],
  [TEXT, "patterns"],
];
export const SPARE = "not used";
// The start of such a file is enough for the service to say how to export it.
export const FOREIGN = /\.(safetensors|pt|pth|pt2|ckpt|h5|keras|tflite|gguf)$|pytorch_model.*\.bin$|saved_model\.pb$/i;
// What lies beside a model in a repository, and is none of its data.
const BYSTANDERS = /\.(md|txt|json|ya?ml|py|png|jpe?g)$/i;
const HIDDEN = /^(.*?\/)?\.[^/]*/;
// Of a file's or a folder's name. A graph and its data may have any.
const PRIVATE = /credential|secret|passw|^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx)$/i;
const isPrivate = (path) => !/\.onnx[^/]*$/i.test(path) && path.split("/").some((name) => PRIVATE.test(name));
// As on the command line, these stay on the user's machine when a whole folder is chosen.
const NEVER_SENT = [
  [HIDDEN, "it is hidden"],
  [/\.(zip|msgpack|ot)$/i, "it is an archive, or weights for another framework"],
  [{ test: isPrivate }, "its name suggests a secret"],
];
// With one of these, a folder is what an application loads, and the service keeps its other files.
const CONFIGURATION = /^[^/]*\/(config|genai_config|model_index|modules)\.json$/;
// The same graph in another precision, or after an optimiser, which the service would pass over.
const VARIANT =
  /([._-](quant(ized|ised)?|q?u?int(4|8|16)|b?fp?(16|32)|q[248](f16)?|bnb4|O[1-4]|opt|optimi[sz]ed|w[48]a(8|16)|static|dynamic|sim|slim|simplified|avx2|avx512|vnni|arm64))+$/i;
// Patterns have a list under one of these keys. A vocabulary has a number.
const PATTERNS = /\b(patterns|nodes)["']?\s*:[ \t]*([[\r\n#&]|$)/;
const [CARRIED, PART, LEFT_OUT] = ["kept with the model", "graph", "left out"];

/** The entry of a file whose path starts with the name of the folder that was chosen. */
export function inFolder(path, file) {
  const [folder, inside] = [path.split("/")[0], path.slice(path.indexOf("/"))];
  const why = NEVER_SENT.find(([kind]) => kind.test(inside))?.[1];
  // A hidden folder is one entry, however much it holds.
  return { path: folder + (inside.match(HIDDEN)?.[0] ?? inside), file, folder, why };
}

export async function loose(file) {
  const entry = { path: file.name, file };
  if (TEXT.test(file.name) && !PATTERNS.test(await file.slice(0, 1 << 16).text()))
    entry.why = "it holds no patterns. To keep it with the model, choose their folder";
  return entry;
}

/** Resolves to [{path, file, folder, why}]. The items must be taken before the event ends. */
export async function droppedFiles(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const found = [];
  const visit = async (entry) => {
    const path = entry.fullPath.slice(1);
    if (path.includes("/") && entry.name.startsWith(".")) return found.push(inFolder(path, null));
    if (entry.isFile) return found.push(inFolder(path, await new Promise((...ends) => entry.file(...ends))));
    const reader = entry.createReader();
    const next = () => new Promise((...ends) => reader.readEntries(...ends));
    for (let batch = await next(); batch.length; batch = await next()) {
      for (const each of batch) await visit(each);
    }
  };
  for (const [entry, file] of items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()])) {
    if (entry?.isDirectory) await visit(entry);
    else found.push(await loose(file));
  }
  if (!found.length) {
    throw new Error(
      "That holds no model. A browser leaves out a folder's links, as in a Hugging Face cache: drop the files themselves.",
    );
  }
  return found;
}

function withRole(entry) {
  const { path, folder } = entry;
  // A layer after the graph, such as that in `2_Dense`, needs its weights.
  const isOfLayer = /^[^/]*\/\d+_[^/]*\/[^/]*$/.test(path);
  const why =
    entry.why ??
    (/\.npy$|(in|out)put_\d+\.pb$/i.test(path) && !isOfLayer
      ? "a sample must be an .npz file"
      : FOREIGN.test(path) && !isOfLayer && "it is for another framework");
  if (why) return { ...entry, role: LEFT_OUT, why };
  if (folder && (BYSTANDERS.test(path) || isOfLayer)) return { ...entry, role: CARRIED };
  return { ...entry, role: ROLES.find(([kind]) => kind.test(path))?.[1] ?? "data" };
}

export class Choice {
  entries = [];

  /** A new model takes the place of the last and of its folder. Returns the entries that went. */
  add(added) {
    const entries = [...new Map(added.map((each) => [each.path, withRole(each)])).values()];
    // A browser lists a folder in any order, and the first graph stands for it in the request.
    if (added[0]?.folder) entries.sort((a, b) => (a.path < b.path ? -1 : 1));
    const isOnnx = (each) => each.role !== LEFT_OUT && MODEL.test(each.path);
    if (![...entries, ...this.entries].some(isOnnx)) {
      // The service can say what a foreign file is, or a lone one of an unknown kind.
      const isLone = entries.length === 1 && !this.model && entries[0].role === "data" && !/data$/.test(added[0].path);
      const guess = entries.find((each) => each.file && FOREIGN.test(each.path)) ?? (isLone && entries[0]);
      if (guess) Object.assign(guess, { role: "model", why: null });
    }
    const models = entries.filter((each) => each.role === "model");
    const paths = new Set(entries.map((each) => each.path));
    const last = models.length ? this.model : null;
    const isOfLast = (each) => each === last || (last?.folder && each.folder === last.folder && each.role !== "sample");
    const others = this.entries.filter((each) => !paths.has(each.path));
    this.entries = [...others.filter((each) => !isOfLast(each)), ...entries];
    for (const each of models) each.role = SPARE;
    this.chooseIfClear(models);
    return others.filter(isOfLast);
  }

  /** As the command line does: of those nearest the top, the one with the usual name, or else all of a folder but the variants. */
  chooseIfClear(spare) {
    const depth = (each) => each.path.split("/").length;
    const top = spare.filter((each) => depth(each) === Math.min(...spare.map(depth)));
    const usual = top.filter((each) => each.file.name === "model.onnx");
    const stem = (each) => each.path.replace(MODEL, "");
    const isVariant = (each) =>
      top.some((plain) => stem(plain) !== stem(each) && stem(plain) === stem(each).replace(VARIANT, ""));
    const best = usual.length ? usual : top.filter((each) => !isVariant(each));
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
    this.chooseIfClear(this.entries.filter((each) => each.role === SPARE));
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

  /** Each entry, with its `field` and `name` in the request, or else `why` it is not sent. A spare model has neither. */
  get uses() {
    const { model, folder } = this;
    const root = folder ? `${folder}/` : (model?.path.replace(/[^/]*$/, "") ?? "");
    const fields = { sample: "samples", patterns: "patterns", data: "files", [CARRIED]: "files", [PART]: "files" };
    return this.entries.map((entry) => {
      const { role, path } = entry;
      const field = entry === model ? "model" : fields[role];
      const isInside = path.startsWith(root);
      if (model && field === "files" && !isInside && path.includes("/"))
        return { entry, why: "it lies outside the model's folder" };
      if (model && role === CARRIED && !folder)
        return { entry, why: "a folder's other files are kept only if it has a config.json or several graphs" };
      return { entry, field, name: isInside ? path.slice(root.length) : path, why: entry.why };
    });
  }

  get parts() {
    return this.uses
      .filter((use) => use.field)
      .map(({ entry: { path, file }, field, name }) => ({ path, file, field, name }));
  }
}
