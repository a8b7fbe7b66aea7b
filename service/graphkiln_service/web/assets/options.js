// The form's controls for options. The service writes controls.js from the options' declarations.

import { CONTROLS } from "./controls.js";
import { h } from "./dom.js";

const STEPS = { integer: 1, number: "any" };
const READERS = { integer: Number, number: Number, text: String, list: readList, shapes: readShapes };
const NO_CACHE = { name: "no_cache", kind: "switch", label: "Compile even if cached", default: false };

/** `last` is the FormData of the last visit, if there was one. */
export function optionFields(targets, last) {
  const entry = (value, text = value) => h("option", { value }, text);
  const field = (label, control) => {
    if (last?.has(control.name)) control.value = last.get(control.name);
    if (control.selectedIndex === -1) control.selectedIndex = 0;
    return h("label.field", label, control);
  };
  const tick = ({ name, label, default: isOn }) =>
    h("label.tick", h("input", { type: "checkbox", name, checked: last ? last.has(name) : isOn }), label);
  const entriesOf = ({ name, choices, hint }) => {
    if (name !== "target") return choices.length ? [entry("", hint), choices.map((each) => entry(each))] : null;
    const offered = [...new Set(targets.map((target) => target.name))];
    return offered.length
      ? offered.map((each, index) => entry(!index && each.startsWith("cpu:") ? "" : each, each))
      : entry("", hint);
  };
  const input = (control) => {
    const { name, kind, label, help: title, hint: placeholder } = control;
    const entries = entriesOf(control);
    if (entries) return field(label, h("select", { name, title }, entries));
    const typed = STEPS[kind] ? { type: "number", step: STEPS[kind] } : { spellcheck: "false" };
    return field(label, h("input", { name, title, placeholder, ...typed }));
  };
  const group = (controls) => [
    h("div.fields", controls.filter((each) => each.kind !== "switch").map(input)),
    h("div.field", controls.filter((each) => each.kind === "switch").map(tick)),
  ];
  const further = [...CONTROLS.filter((each) => !each.isProminent), NO_CACHE];
  const json = h("textarea", {
    name: "more",
    rows: 2,
    placeholder: '{"skip": ["fuse_matmul_add"]}',
    spellcheck: "false",
  });
  return [
    group(CONTROLS.filter((each) => each.isProminent)),
    h(
      "details",
      { open: Boolean(last && (last.get("more") || further.some((each) => isGiven(each, last)))) },
      h("summary", "More options"),
      h("div.stack", group(further), field("Any other option, as JSON", json)),
    ),
  ];
}

function isGiven({ name, kind, default: usual }, values) {
  return kind === "switch" ? values.has(name) !== usual : Boolean(values.get(name)?.trim());
}

function readShapes(text) {
  if (/^[[(]?-?\d+(\s*[,x×]\s*-?\d+)*[\])]?$/i.test(text)) return { "": text.match(/-?\d+/g).map(Number) };
  const entry = /\s*(\S.*?):\s*[[(]?(-?\d+(?:\s*[,x×]\s*-?\d+)*)[\])]?(?:[\s;,]+|$)/giy;
  const found = [...text.matchAll(entry)];
  if (found.map((match) => match[0]).join("") !== text)
    throw new Error("Write each input shape as NAME:SIZES, such as x:1,3,224,224.");
  return Object.fromEntries(found.map(([, name, sizes]) => [name, sizes.match(/-?\d+/g).map(Number)]));
}

function readList(text) {
  return text.split(/\s*,\s*/).filter(Boolean);
}

/** The options that differ from their defaults. */
export function readOptions(values) {
  const options = {};
  for (const { name, kind, default: usual } of CONTROLS.filter((each) => isGiven(each, values))) {
    const read = kind === "switch" ? () => !usual : READERS[kind];
    options[name] = read(values.get(name)?.trim());
  }
  let more;
  try {
    more = JSON.parse(values.get("more").trim() || "{}");
  } catch (error) {
    throw new Error(`The other options are not JSON: ${error.message}`);
  }
  if (more?.constructor !== Object) throw new Error("The other options must be a JSON object.");
  if (more.emit === "graph") delete options.target;
  return { ...options, ...more };
}
