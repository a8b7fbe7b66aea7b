// The start of a report that is one file.
"use strict";

{
  const { title, model, report, drawing } = JSON.parse(document.getElementById("data").textContent);
  document.querySelector(".top").append(themeButton());
  fill(
    document.getElementById("main"),
    h("div.heading", h("div", h("h1", title), h("p.note", report ? `Compiled for ${report.summary.target}` : model.producer))),
    report ? [reportView(report, drawing), interfaceCard(model)] : modelView(model, drawing),
  );
}
