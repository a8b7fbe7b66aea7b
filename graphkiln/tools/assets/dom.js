// Building elements and spelling figures. Text only ever becomes text nodes, never markup.

/** h("a.button", {href}, "text", child, [children]); null and false are left out. */
export function h(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  const element = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, parts);
}

export function fill(element, ...parts) {
  const shown = parts.flat(Infinity).filter((part) => part != null && part !== false && part !== "");
  element.replaceChildren(...shown);
  return element;
}

/** [name, text] pairs, with one for many that are numbered and alike, as a decoder's caches are. */
export function inFamilies(pairs) {
  const families = new Map();
  for (const [name, text] of pairs) {
    const key = JSON.stringify([name.replace(/\d.*/s, "*"), text]);
    families.set(key, [...(families.get(key) ?? []), name]);
  }
  return [...families].flatMap(([key, names]) => {
    const [stem, text] = JSON.parse(key);
    return (names.length < 4 ? names : [`${names.length} × ${stem}`]).map((name) => [name, text]);
  });
}

export const spell = {
  count: (number) => number.toLocaleString("en"),
  counted: (number, noun) => `${spell.count(number)} ${noun}${number === 1 ? "" : "s"}`,
  digits: (number) => spell.count(Number(number.toPrecision(3))),
  share: (part) => (part < 0.001 ? "<0.1%" : `${(100 * part).toFixed(part < 0.1 ? 1 : 0)}%`),
  error: (number) => (number == null ? "not finite" : number ? number.toExponential(1) : "0"),
  shapes: (shapes) =>
    inFamilies(Object.entries(shapes).map(([name, sizes]) => [name, `[${sizes.join(", ")}]`]))
      .map((pair) => pair.join(" "))
      .join(", "),
  /** Of a summary. An old one has none. */
  options(options) {
    if (!options) return "options not recorded";
    const text = (value) =>
      value?.constructor === Object
        ? Object.values(value).every(Array.isArray)
          ? spell.shapes(value)
          : Object.entries(value)
              .map((pair) => pair.join("="))
              .join(", ")
        : [value].flat().join(", ");
    const one = ([name, value]) => (value === true ? name : `${name} ${value === false ? "off" : text(value)}`);
    return Object.entries(options).map(one).join("; ") || "default options";
  },
  size(bytes) {
    const [unit, scale] =
      [
        ["GB", 1e9],
        ["MB", 1e6],
        ["kB", 1e3],
      ].find((each) => bytes >= each[1]) ?? [];
    return unit ? `${(bytes / scale).toFixed(1)} ${unit}` : `${bytes} B`;
  },
  time(seconds) {
    if (seconds >= 1) return `${spell.digits(seconds)} s`;
    return seconds >= 1e-3 ? `${spell.digits(seconds * 1e3)} ms` : `${spell.digits(seconds * 1e6)} µs`;
  },
};

export function heading(title, note, actions = []) {
  return h("div.heading", h("div", h("h1", title), note && h("p.note", note)), h("div.row", actions));
}

export function card(title, note, ...content) {
  return h("section.card", h("h2", title), note && h("p.note", note), content);
}

export function empty(title, ...more) {
  return h(
    "div.empty",
    h("strong", title),
    more.map((each) => h("p", each)),
  );
}

export function table(heads, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      heads.map((text) => h("th", { scope: "col" }, text)),
    ),
  );
  const cell = (content, index) => h("td", { "data-label": heads[index] || null }, content);
  const body = h(
    "tbody",
    rows.map((cells) => h("tr", cells.map(cell))),
  );
  return h("div.scroll", h("table", head, body));
}

/** `build(items)` of the first few, and a button for the rest. */
export function abridged(items, build, few = 10) {
  if (items.length <= few + 1) return build(items);
  const holder = h("div", build(items.slice(0, few)));
  let isOpen = false;
  const toggle = () => {
    isOpen = !isOpen;
    fill(holder, build(isOpen ? items : items.slice(0, few)));
    fill(button, isOpen ? "Show fewer" : `Show all ${spell.count(items.length)}`);
  };
  const button = h("button.link", { type: "button", onclick: toggle }, `Show all ${spell.count(items.length)}`);
  return [holder, button];
}

export function figure(label, value, detail, tone = "plain") {
  return h(`div.figure.${tone}`, h("span.label", label), h("strong", value), h("span.note", detail));
}

export function themeButton() {
  const root = document.documentElement;
  const stored = (action) => {
    try {
      return action(localStorage);
    } catch {
      return null; // A browser may give a file no storage.
    }
  };
  const isDark = () =>
    root.style.colorScheme ? root.style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  const name = () => fill(button, isDark() ? "Light" : "Dark");
  const toggle = () => {
    root.style.colorScheme = isDark() ? "light" : "dark";
    stored((storage) => storage.setItem("theme", root.style.colorScheme));
    name();
    document.querySelector("canvas")?.dispatchEvent(new Event("repaint"));
  };
  const button = h("button.theme", { onclick: toggle, title: "Switch the theme" });
  root.style.colorScheme = stored((storage) => storage.getItem("theme")) ?? "";
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", name);
  return name();
}
