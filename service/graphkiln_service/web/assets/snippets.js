// The curl, command-line and Python lines that do what the page does.
// A request is {parts: [{field, path, name}], folder, options, noCache}.

import { api } from "./api.js";
import { CONTROLS } from "./controls.js";
import { card, fill, h } from "./dom.js";

function shellWord(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${`${text}`.replaceAll("'", "'\\''")}'`;
}

function pythonValue(value) {
  if (Array.isArray(value)) return `[${value.map(pythonValue).join(", ")}]`;
  if (value && typeof value === "object") {
    return `{${Object.entries(value)
      .map((pair) => pair.map(pythonValue).join(": "))
      .join(", ")}}`;
  }
  return (
    new Map([
      [true, "True"],
      [false, "False"],
      [null, "None"],
    ]).get(value) ?? JSON.stringify(value)
  );
}

function pathsOf({ parts }, field) {
  return parts.filter((part) => part.field === field).map((part) => part.path.replace(/^-/, "./-"));
}

function modelOf(request) {
  return request.folder ? `./${request.folder}` : pathsOf(request, "model")[0];
}

function curlLines({ parts, folder, options, noCache }) {
  const quoted = (text) => (/[,;"\\]|^[\s-]|\s$/.test(text) ? `"${text.replace(/["\\]/g, "\\$&")}"` : text);
  const file = ({ field, path, name }) =>
    `${field}=@${quoted(path)}${field === "files" && name.includes("/") ? `;filename=${quoted(name)}` : ""}`;
  const words = [
    api.key && '-H "Authorization: Bearer $GRAPHKILN_API_KEY"',
    folder && `--form-string ${shellWord(`model_path=${parts.find((part) => part.field === "model").name}`)}`,
    ...parts.map((part) => `-F ${shellWord(file(part))}`),
    Object.keys(options).length && `--form-string ${shellWord(`options=${JSON.stringify(options)}`)}`,
    noCache && "-F no_cache=true",
    shellWord(`${api.base}/v1/compilations?wait=600`),
  ];
  const key = words[0] ? `${words[0]} ` : "";
  return [
    `curl ${words.filter(Boolean).join(" \\\n  ")} | tee done.json`,
    `curl ${key}--fail -O ${shellWord(api.base)}"/v1/compilations/$(jq -r .id done.json)/bundle.zip"`,
  ].join("\n");
}

function commandLines(request) {
  const words = [
    `graphkiln compile ${shellWord(modelOf(request))} -o ${request.options.emit === "graph" ? "out.onnx" : "bundle/"}`,
  ];
  words.push(`--server ${shellWord(api.base)}`);
  words.push(...pathsOf(request, "samples").map((path) => `--sample ${shellWord(path)}`));
  words.push(...pathsOf(request, "patterns").map((path) => `--patterns ${shellWord(path)}`));
  const others = {};
  for (const [name, value] of Object.entries(request.options)) {
    const { kind, flag, default: usual } = CONTROLS.find((each) => each.name === name) ?? {};
    const hasNoFlag = kind === "switch" ? value !== !usual : kind === "list" && !Array.isArray(value);
    if (!kind || value === null || hasNoFlag) others[name] = value;
    else if (kind === "list") words.push(...value.map((each) => `${flag} ${shellWord(each)}`));
    else if (kind === "switch") words.push(value ? flag : flag.replace("--", "--no-"));
    else if (kind === "pairs" && value.constructor === Object)
      words.push(...Object.entries(value).map((pair) => `${flag} ${shellWord(pair.join("="))}`));
    else if (kind === "shapes")
      words.push(...Object.entries(value).map((pair) => `${flag} ${shellWord(pair.filter(Boolean).join(":"))}`));
    else words.push(`${flag} ${shellWord(value)}`);
  }
  if (Object.keys(others).length) words.push(`--options <(printf %s ${shellWord(JSON.stringify(others))})`);
  if (request.noCache) words.push("--no-cache");
  return words.join(" \\\n  ");
}

function pythonLines(request) {
  const isGraph = request.options.emit === "graph";
  const files = ["samples", "patterns"]
    .map((field) => [field, pathsOf(request, field)])
    .filter(([, paths]) => paths.length);
  const keywords = [...files, ...Object.entries(request.options), ...(request.noCache ? [["no_cache", true]] : [])];
  const given = [pythonValue(modelOf(request)), isGraph ? '"out.onnx"' : '"bundle/"'];
  given.push(
    ...keywords.map(([name, value]) =>
      /^\w+$/.test(name) ? `${name}=${pythonValue(value)}` : `**${pythonValue({ [name]: value })}`,
    ),
  );
  return [
    "import graphkiln\n",
    `with graphkiln.Client(${pythonValue(api.base)}) as client:`,
    `    report = client.compile(${given.join(", ")})`,
    ...(isGraph ? [] : ['session = graphkiln.load_session("bundle/")']),
  ].join("\n");
}

const LANGUAGES = { curl: curlLines, CLI: commandLines, Python: pythonLines };

/** A card with `show(request)`. */
export function snippetsCard(title, caveat) {
  const code = h("pre", { tabindex: 0, "aria-label": "The lines to copy" });
  let [language, request] = ["curl", null];
  const show = (next) => {
    request = next;
    fill(code, LANGUAGES[language](request));
    for (const tab of tabs) tab.setAttribute("aria-pressed", tab.textContent === language);
    fill(copy, "Copy");
  };
  const tabs = Object.keys(LANGUAGES).map((name) =>
    h(
      "button",
      {
        type: "button",
        onclick: () => {
          language = name;
          show(request);
        },
      },
      name,
    ),
  );
  const toClipboard = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      fill(copy, "Copied");
    } catch {
      // Without TLS, only loopback has a clipboard.
      getSelection().selectAllChildren(code);
      fill(copy, document.execCommand("copy") ? "Copied" : "Selected");
    }
  };
  const copy = h("button.copy", { type: "button", onclick: toClipboard, "aria-live": "polite" });
  const note = [caveat, api.key && "Each takes your key from GRAPHKILN_API_KEY."].filter(Boolean).join(" ");
  return Object.assign(card(title, note, h("div.row.tabs", tabs, copy), code), { show });
}
