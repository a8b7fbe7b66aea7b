// The graph view: a canvas that draws only what is in sight, with search and a node's details.

import { legend } from "./charts.js";
import { fill, h, spell } from "./dom.js";
import { listenForGestures } from "./gestures.js";
import { kernelButton } from "./kernels.js";
import { layOut, NODE_HEIGHT, RUN } from "./layout.js";

const FONT = "12px system-ui, sans-serif";
const HUES = 8;

export class GraphView {
  constructor(nodes, kernels = []) {
    this.nodes = nodes;
    this.kernels = new Map(kernels.map((each) => [each.name, each]));
    this.hasNative = nodes.some((node) => node.kernel);
    this.consumers = nodes.map(() => []);
    for (const [index, node] of nodes.entries()) for (const from of node.reads) this.consumers[from].push(index);
    this.devices = [...new Set(nodes.map((node) => node.device).filter(Boolean))].sort();
    this.colouring = this.devices.length > 1 ? "device" : this.hasNative ? "native" : "group";
    this.view = { x: 0, y: 0, scale: 1 };
    this.matches = [];
    this.selected = null;

    const keys = "Arrows pan, + and − zoom, 0 fits, N and P go to the next and the previous node.";
    this.canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": `The graph. ${keys}` });
    this.status = h("span.note", { role: "status" });
    this.details = h("div.details", { "aria-live": "polite" });
    this.legend = h("div");
    this.element = h(
      "div.graph",
      this.toolbar(),
      h("div.stage", this.canvas, this.details),
      h(
        "div.under",
        this.legend,
        h("span.note", `Columns read from left to right. Drag to pan; pinch, or click and scroll, to zoom. ${keys}`),
      ),
    );
    this.listen();
    this.recolour(this.colouring);
    this.start().catch((error) => fill(this.status, `The graph cannot be laid out: ${error.message}`));
  }

  toolbar() {
    const search = h("input", {
      type: "search",
      placeholder: "Find a node, operator or tensor",
      "aria-label": "Search the graph",
      oninput: () => this.search(search.value),
      onkeydown: (event) => event.key === "Enter" && this.nextMatch(event.shiftKey ? -1 : 1),
    });
    const option = (value, text) => h("option", { value, selected: value === this.colouring }, text);
    const colours = h(
      "select",
      { "aria-label": "Colours", onchange: () => this.recolour(colours.value) },
      this.hasNative && option("native", "By native region"),
      option("group", "By fusion group"),
      this.devices.length > 0 && option("device", "By device"),
    );
    return h(
      "div.toolbar",
      search,
      this.status,
      colours,
      h("button", { "aria-label": "Zoom out", onclick: () => this.zoom(1 / 1.5) }, "−"),
      h("button", { "aria-label": "Zoom in", onclick: () => this.zoom(1.5) }, "+"),
      h("button", { onclick: () => this.fit() }, "Fit"),
    );
  }

  labelOf(node) {
    const text = node.operator === "input" || node.operator === "output" ? node.name : node.operator;
    return text.length > 28 ? `${text.slice(0, 27)}…` : text;
  }

  async start() {
    const context = this.canvas.getContext("2d");
    const widthOf = (node) => {
      context.font = FONT;
      return Math.ceil(context.measureText(this.labelOf(node)).width) + 22;
    };
    this.layout = await layOut(this.nodes, widthOf, (part) => fill(this.status, `Laying out… ${spell.share(part)}`));
    this.search(this.query ?? "");
    new ResizeObserver(() => {
      if (!this.canvas.clientWidth) return;
      if (this.width !== this.canvas.clientWidth) this.selected === null ? this.showStart() : this.goTo(this.selected);
      this.width = this.canvas.clientWidth;
      this.element.dataset.ready = "true";
      this.redraw();
    }).observe(this.canvas);
  }

  listen() {
    const { canvas } = this;
    listenForGestures(canvas, {
      pan: (dx, dy) => this.pan(dx, dy),
      zoom: (factor, x, y) => this.zoom(factor, x, y),
      tap: (x, y) => this.select(this.nodeAt(x, y)),
    });
    canvas.ondblclick = (event) => this.zoom(3, event.offsetX, event.offsetY);
    canvas.onwheel = (event) => {
      // Otherwise the wheel is for scrolling past the graph.
      if (document.activeElement !== canvas && !event.ctrlKey) return;
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)), event.offsetX, event.offsetY);
    };
    const step = (by) => this.goTo(((this.selected ?? -1) + by + this.nodes.length) % this.nodes.length);
    const actions = {
      ArrowLeft: () => this.pan(80, 0),
      ArrowRight: () => this.pan(-80, 0),
      ArrowUp: () => this.pan(0, 80),
      ArrowDown: () => this.pan(0, -80),
      "+": () => this.zoom(1.5),
      "=": () => this.zoom(1.5),
      "-": () => this.zoom(1 / 1.5),
      0: () => this.fit(),
      n: () => step(1),
      p: () => step(-1),
      Escape: () => this.select(null),
    };
    canvas.onkeydown = (event) => {
      const action = actions[event.key] ?? actions[event.key.toLowerCase()];
      if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    };
    const repaint = () => {
      this.colours = null;
      this.redraw();
    };
    canvas.addEventListener("repaint", repaint);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);
  }

  pan(dx, dy) {
    this.view.x += dx;
    this.view.y += dy;
    this.redraw();
  }

  fitScale() {
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(1.2, (clientWidth - 40) / this.layout.width, (clientHeight - 50) / this.layout.height);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    if (!this.layout) return;
    const { view } = this;
    const scale = Math.min(3, Math.max(this.fitScale() / 2, view.scale * factor));
    this.centre((x - view.x) / view.scale, (y - view.y) / view.scale, scale, x, y);
  }

  /** Put the graph's point (x, y) at the canvas's (left, top). */
  centre(x, y, scale, left = this.canvas.clientWidth / 2, top = this.canvas.clientHeight / 2) {
    this.view = { scale, x: left - x * scale, y: top - y * scale };
    this.redraw();
  }

  fit() {
    if (this.layout) this.centre(this.layout.width / 2, (this.layout.height - RUN.gap) / 2, this.fitScale());
  }

  /** The whole graph if that can be read, and otherwise its beginning. */
  showStart() {
    const scale = Math.max(this.fitScale(), 0.8);
    const spare = this.canvas.clientWidth - this.layout.width * scale;
    this.centre(0, 0, scale, Math.max(30, spare / 2), 35);
  }

  nodeAt(left, top) {
    const { view } = this;
    const [x, y] = [(left - view.x) / view.scale, (top - view.y) / view.scale];
    const covers = (box) => Math.abs(box.x - x) <= box.width / 2 && Math.abs(box.y - y) <= NODE_HEIGHT / 2;
    const index = this.layout?.boxes.findIndex(covers) ?? -1;
    return index < 0 ? null : index;
  }

  search(query) {
    this.query = query;
    if (!this.layout) return;
    const wanted = query.trim().toLowerCase();
    const has = (node) =>
      [node.name, node.operator, node.makes, node.kernel].some((text) => text?.toLowerCase().includes(wanted));
    const isExact = (index) =>
      [this.nodes[index].name, this.nodes[index].operator].some((text) => text.toLowerCase() === wanted);
    this.matches = wanted ? this.nodes.flatMap((node, index) => (has(node) ? [index] : [])) : [];
    this.matches.sort((a, b) => isExact(b) - isExact(a));
    this.match = -1;
    fill(this.status, wanted && "No match");
    this.select(null);
    this.nextMatch(1);
  }

  nextMatch(by) {
    const { matches } = this;
    if (!matches.length) return;
    this.match = (this.match + by + matches.length) % matches.length;
    fill(this.status, `${spell.count(this.match + 1)} of ${spell.count(matches.length)}`);
    this.goTo(matches[this.match]);
  }

  goTo(index) {
    if (!this.layout) return;
    this.select(index);
    this.centre(this.layout.boxes[index].x, this.layout.boxes[index].y, Math.max(this.view.scale, 1));
  }

  select(index) {
    this.selected = index;
    this.redraw();
    if (index === null) return fill(this.details);
    const node = this.nodes[index];
    const link = (other) =>
      h(
        "button.link",
        {
          title: this.nodes[other].name,
          onclick: () => {
            this.goTo(other);
            this.canvas.focus();
          },
        },
        this.labelOf(this.nodes[other]),
      );
    const links = (others) =>
      others.length > 0 && [others.slice(0, 12).map(link), others.length > 12 && `and ${others.length - 12} more`];
    const members = this.nodes.flatMap((each, other) =>
      each.group != null && each.group === node.group ? [other] : [],
    );
    const rows = [
      ["Name", node.name],
      ["Tensor", node.makes],
      ["Device", node.device],
      ["Kernel", this.kernels.has(node.kernel) && kernelButton(this.kernels.get(node.kernel))],
      ["Native region", node.region != null && `${node.region + 1}`],
      ["Reads", links(node.reads)],
      ["Read by", links(this.consumers[index])],
      ["Group", links(members)],
    ];
    fill(
      this.details,
      h("strong", node.operator),
      h(
        "dl",
        rows.map(([name, value]) => value && [h("dt", name), h("dd", value)]),
      ),
    );
  }

  recolour(colouring) {
    this.colouring = colouring;
    const byDevice = this.devices.map((device, index) => [device, `var(--hue-${index})`]);
    const byGroup = [
      ["neighbours of one colour can be one kernel", "var(--hue-1)"],
      ["alone", "var(--node)"],
    ];
    const byRegion = [
      ["each colour is a region: one call of graphkiln's library", "var(--hue-1)"],
      ["a native kernel by itself", "var(--hue-0)"],
      ["ONNX Runtime", "var(--node)"],
    ];
    fill(this.legend, legend({ device: byDevice, group: byGroup, native: byRegion }[colouring]));
    this.redraw();
  }

  colourOf(node) {
    if (node.operator === "input" || node.operator === "output") return this.colours.text;
    if (this.colouring === "native")
      return this.colours[
        node.region != null ? `hue-${1 + (node.region % (HUES - 1))}` : node.kernel ? "hue-0" : "node"
      ];
    const number = this.colouring === "device" ? this.devices.indexOf(node.device) : (node.group ?? -1);
    return number < 0 ? this.colours.node : this.colours[`hue-${number % HUES}`];
  }

  /** A canvas cannot read variables, so an element resolves them. */
  readColours() {
    const names = ["text", "card", "node", "edge", "accent", ...Array.from({ length: HUES }, (_, n) => `hue-${n}`)];
    const resolved = (name) => {
      this.canvas.style.color = `var(--${name})`;
      return getComputedStyle(this.canvas).color;
    };
    return Object.fromEntries(names.map((name) => [name, resolved(name)]));
  }

  redraw() {
    if (this.frame || !this.layout) return;
    this.frame = requestAnimationFrame(() => {
      this.frame = null;
      if (this.canvas.isConnected) this.draw();
    });
  }

  draw() {
    const { canvas, view } = this;
    const ratio = devicePixelRatio;
    this.colours ??= this.readColours();
    canvas.width = canvas.clientWidth * ratio;
    canvas.height = canvas.clientHeight * ratio;
    const context = canvas.getContext("2d");
    context.setTransform(ratio * view.scale, 0, 0, ratio * view.scale, ratio * view.x, ratio * view.y);
    const [left, top] = [-view.x / view.scale - 300, -view.y / view.scale - 300];
    const [right, bottom] = [
      left + canvas.clientWidth / view.scale + 600,
      top + canvas.clientHeight / view.scale + 600,
    ];
    const inSight = (a, b = a) =>
      Math.max(a.x, b.x) > left &&
      Math.min(a.x, b.x) < right &&
      Math.max(a.y, b.y) > top &&
      Math.min(a.y, b.y) < bottom;
    this.drawEdges(context, inSight);
    this.drawNodes(context, inSight);
  }

  drawEdges(context, inSight) {
    const { boxes, edges } = this.layout;
    const [near, far, chosen] = [new Path2D(), new Path2D(), new Path2D()];
    for (const { from, to, points } of edges) {
      const [a, b] = [boxes[from], boxes[to]];
      const isFar = !points && (b.y < a.y || Math.hypot(a.x - b.x, a.y - b.y) > 900);
      const path = from === this.selected || to === this.selected ? chosen : isFar ? far : near;
      if (!inSight(a, b)) continue;
      if (path === far) {
        // Whole, these would hide the rest. Each end shows a stub until its node is selected.
        path.moveTo(a.x, a.y);
        path.lineTo(a.x + 26, a.y + 30);
        path.moveTo(b.x, b.y);
        path.lineTo(b.x - 26, b.y - 30);
      } else if (points) {
        path.moveTo(points[0].x, points[0].y);
        points.slice(1, -1).forEach((point, at) => {
          const next = points[at + 2];
          path.quadraticCurveTo(point.x, point.y, (point.x + next.x) / 2, (point.y + next.y) / 2);
        });
        path.lineTo(points.at(-1).x, points.at(-1).y);
      } else {
        path.moveTo(a.x, a.y);
        path.bezierCurveTo(a.x, a.y + 70, b.x, b.y - 70, b.x, b.y);
      }
    }
    context.lineWidth = Math.max(1.2, 0.5 / this.view.scale);
    context.strokeStyle = this.colours.edge;
    context.globalAlpha = this.view.scale > 0.3 ? 1 : 0.4;
    context.stroke(near);
    context.globalAlpha = 1;
    context.setLineDash([3, 3]);
    if (this.view.scale > 0.3) context.stroke(far);
    context.setLineDash([]);
    context.lineWidth *= 2;
    context.strokeStyle = this.colours.accent;
    context.stroke(chosen);
  }

  drawNodes(context, inSight) {
    const { colours, view } = this;
    const found = new Set(this.matches);
    const isReadable = view.scale > 0.35;
    Object.assign(context, { font: FONT, textAlign: "center", textBaseline: "middle", strokeStyle: colours.accent });
    this.layout.boxes.forEach((box, index) => {
      if (!inSight(box)) return;
      const node = this.nodes[index];
      const area = [box.x - box.width / 2, box.y - NODE_HEIGHT / 2, box.width, NODE_HEIGHT];
      const colour = this.colourOf(node);
      context.fillStyle = colour;
      context.beginPath();
      if (isReadable) context.roundRect(...area, colour === colours.text ? 13 : 5);
      else context.rect(...area);
      context.fill();
      if (index === this.selected || found.has(index)) {
        context.lineWidth = (index === this.selected ? 3 : 1.5) / Math.min(view.scale, 1);
        context.stroke();
      }
      context.fillStyle = colour === colours.text ? colours.card : colours.text;
      if (isReadable) context.fillText(this.labelOf(node), box.x, box.y + 0.5);
    });
  }
}
