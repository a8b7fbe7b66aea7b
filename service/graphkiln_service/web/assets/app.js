// Showing the page that the address names. A page is an async function of an abort signal.

import { alertOf, api, Refusal } from "./api.js";
import { addFiles } from "./chooser.js";
import { comparisonPage } from "./comparison.js";
import { compilationPage } from "./compilation.js";
import { empty, fill, h, heading, themeButton } from "./dom.js";
import { droppedFiles } from "./files.js";
import { formPage } from "./form.js";
import { cachePage, recentPage, routesPage, workersPage } from "./lists.js";
import { forgetEndedUpload } from "./upload.js";

const PAGES = new Map([
  ["", formPage],
  ["compilations", compilationPage],
  ["compare", comparisonPage],
  ["recent", recentPage],
  ["workers", workersPage],
  ["cache", cachePage],
  ["api", routesPage],
]);
let leaving = new AbortController();

function keyPage() {
  const key = h("input", {
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    "aria-label": "API key",
    placeholder: "gk_…",
    size: 50,
  });
  const use = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", key.value.trim());
    showPage();
  };
  return [
    heading("This service needs a key", [
      "Its operator makes one with ",
      h("code", "graphkiln keys add"),
      ". It is kept until this tab closes.",
    ]),
    api.key && alertOf(new Error("That key is not valid.")),
    h("form.row", { onsubmit: use }, key, h("button.primary", "Use this key")),
  ];
}

function errorPage(error) {
  const title = error.code === "not_found" ? "Not found" : "Something went wrong";
  return [heading(title, null, [h("button", { onclick: showPage }, "Try again")]), alertOf(error)];
}

async function showPage() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const [name = "", ...words] = location.hash.split("/").slice(1);
  forgetEndedUpload();
  const main = document.getElementById("main");
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  const slow = setTimeout(() => signal.aborted || fill(main, empty("Loading…")), 400);
  let content;
  try {
    if (!PAGES.has(name)) throw new Refusal("not_found", "There is no such page.");
    content = await PAGES.get(name)(signal, ...words);
  } catch (error) {
    content = error.code === "unauthenticated" ? keyPage() : errorPage(error);
  }
  clearTimeout(slow);
  if (signal.aborted) return;
  const isFirst = document.title === "graphkiln";
  fill(main, content);
  document.title = `${main.querySelector("h1").textContent} · graphkiln`;
  if (!isFirst) main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

document.querySelector(".top").append(themeButton());
addEventListener("hashchange", showPage);
// Files may be dropped on any page, and lead to the first.
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", async (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  await addFiles(droppedFiles(event.dataTransfer));
  if (!document.querySelector(".chooser")) location.hash = "#/";
});
showPage();
