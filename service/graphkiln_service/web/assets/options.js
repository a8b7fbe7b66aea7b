// The form's controls for options. The service writes controls.js from the options' declarations.

import { CONTROLS } from "./controls.js";
import { h } from "./dom.js";

const READERS = { integer: readNumber, number: readNumber, list: readList, pairs: readPairs, shapes: readShapes };
const NO_CACHE = { name: "no_cache", kind: "switch", label: "Compile even if cached", default: false };
const BY_NAME = new Map(CONTROLS.map((each) => [each.name, each]));

/** `last` has the values of the last visit, if there was one. */
export function optionFields(targets, last) {
  const entry = (value, text = value) => h("option", { value }, text);
  const field = (label, control) => {
    const value = last?.get(control.name);
    if (value && control.options && ![...control.options].some((each) => each.value === value))
      control.append(entry(value, `${value} (no longer offered)`));
    if (value) control.value = value;
    control.id = `option-${control.name}`;
    return h("div.field", h("label", { for: control.id }, label), control);
  };
  const tick = ({ name, label, default: isOn }) =>
    h(
      "div.field",
      h("label.tick", h("input", { type: "checkbox", name, checked: last ? last.has(name) : isOn }), label),
    );
  const entriesOf = ({ name, choices, hint }) => {
    if (name !== "target") return choices.length ? [entry("", hint), choices.map((each) => entry(each))] : null;
    const offered = [...new Set(targets.map((target) => target.name))];
    return offered.length
      ? offered.map((each, index) => entry(!index && each.startsWith("cpu:") ? "" : each, each))
      : entry("", hint);
  };
  const input = (control) => {
    const { name, label, help: title, hint: placeholder } = control;
    const entries = entriesOf(control);
    // Numbers are text too: of a number field, a browser hands over nothing that it cannot read.
    return field(
      label,
      entries ? h("select", { name, title }, entries) : h("input", { name, title, placeholder, spellcheck: "false" }),
    );
  };
  const group = (controls) => [
    h("div.fields", controls.filter((each) => each.kind !== "switch").map(input)),
    h("div.field", controls.filter((each) => each.kind === "switch").map(tick)),
  ];
  const further = [...CONTROLS.filter((each) => !each.isProminent), NO_CACHE];
  const json = h("textarea", {
    name: "more",
    rows: 2,
    placeholder: '{"emit": "graph"}',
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
  return eachOnce(found.map(([, name, sizes]) => [name, sizes.match(/-?\d+/g).map(Number)]));
}

function readList(text) {
  return text.split(/\s*,\s*/).filter(Boolean);
}

/** The service reads what is no plain number, such as "2%", or says what is wrong with it. */
function readNumber(text) {
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

function readPairs(text) {
  const pairs = readList(text).map((each) => each.match(/^(.+?)\s*=\s*([^=]+)$/)?.slice(1));
  if (!pairs.every(Boolean)) throw new Error("Write each as NAME=VALUE.");
  return eachOnce(pairs);
}

function eachOnce(pairs) {
  const twice = pairs.find(([name], index) => pairs.findIndex(([other]) => other === name) < index);
  if (twice) throw new Error(`${twice[0]} is given twice.`);
  return Object.fromEntries(pairs);
}

function readMore(text, given) {
  let more;
  try {
    more = JSON.parse(text || "{}");
  } catch (error) {
    throw new Error(`This is not JSON: ${error.message}`);
  }
  if (more?.constructor !== Object) throw new Error("This must be a JSON object.");
  const twice = Object.keys(more).find((name) => Object.hasOwn(given, name));
  if (twice) throw new Error(`${twice} is given in its own field too.`);
  return more;
}

/** The options that differ from their defaults, and the refusals of those that cannot be read. */
export function readOptions(values) {
  const [options, refusals] = [{}, []];
  const attempt = (option, read) => {
    try {
      Object.assign(options, read(values.get(option)?.trim()));
    } catch (error) {
      refusals.push({ option, reason: error.message });
    }
  };
  for (const { name, kind, default: usual } of CONTROLS.filter((each) => isGiven(each, values)))
    attempt(name, (text) => ({ [name]: kind === "switch" ? !usual : (READERS[kind] ?? String)(text) }));
  attempt("more", (text) => readMore(text, options));
  return { options, refusals };
}

/** The name of the field that a refusal is about, and its reason with options called as the form calls them. */
export function placed({ option, reason }, values) {
  const control = BY_NAME.get(option);
  if (!control || !isGiven(control, values))
    return ["more", option && option !== "more" && !reason.startsWith(option) ? `${option}: ${reason}` : reason];
  const called = (name) => (BY_NAME.has(name) ? `“${BY_NAME.get(name).label.split(/[,:]/)[0]}”` : name);
  return [option, reason.replace(new RegExp(`^(${option}|Input) `), "This ").replace(/(?<=needs |or )\w+/g, called)];
}
