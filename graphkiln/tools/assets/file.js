// The start of a report that is one file.

import { fill, heading, themeButton } from "./dom.js";
import { interfaceCard, modelView, reportView } from "./report.js";

const { title, model, report, drawing } = JSON.parse(document.getElementById("data").textContent);
document.querySelector(".top").append(themeButton());
fill(
  document.getElementById("main"),
  heading(title, report ? `Compiled for ${report.summary.target}` : model.producer),
  report ? [reportView(report, drawing), model && interfaceCard(model)] : modelView(model, drawing),
);
