// Where a graph's nodes go.
//
// A layered layout takes much more than linear time, so the nodes are cut, in their order, into
// runs that few edges leave. dagre lays out each run, and the runs fill columns as text does.

export const NODE_HEIGHT = 26;
export const RUN = { least: 20, most: 44, edges: 300, gap: 30, gutter: 90 };

function cutIntoRuns(nodes) {
  const change = new Int32Array(nodes.length + 1);
  for (const [to, node] of nodes.entries()) {
    for (const from of node.reads) {
      change[from + 1]++;
      change[to + 1]--;
    }
  }
  let open = 0;
  const crossing = change.map((step) => (open += step));
  const runs = [];
  for (let start = 0; start < nodes.length; start = runs.at(-1)[1]) {
    let end = nodes.length;
    if (end - start > RUN.most) {
      end = start + RUN.most;
      for (let at = end; at >= start + RUN.least; at--) if (crossing[at] < crossing[end]) end = at;
    }
    runs.push([start, end]);
  }
  return runs;
}

function layOutRun(nodes, [start, end], widthOf) {
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 14, edgesep: 8, ranksep: 22 });
  for (let to = start; to < end; to++) {
    graph.setNode(`${to}`, { width: widthOf(nodes[to]), height: NODE_HEIGHT });
    for (const from of nodes[to].reads) {
      if (from >= start && graph.edgeCount() < RUN.edges) graph.setEdge(`${from}`, `${to}`, {});
    }
  }
  dagre.layout(graph);
  return graph;
}

/** Resolves to {boxes, edges, width, height}. It lets the page run between two runs. */
export async function layOut(nodes, widthOf, onProgress) {
  const laid = [];
  let rested = performance.now();
  for (const run of cutIntoRuns(nodes)) {
    laid.push(layOutRun(nodes, run, widthOf));
    if (performance.now() - rested > 40) {
      onProgress(run[1] / nodes.length);
      await new Promise((resolve) => setTimeout(resolve));
      rested = performance.now();
    }
  }
  const sizes = laid.map((graph) => graph.graph());
  const tallest = Math.max(...sizes.map((size) => size.height));
  const area = sizes.reduce((sum, size) => sum + (size.width + RUN.gutter) * size.height, 0);
  const limit = Math.max(tallest, Math.sqrt(area / 1.5));

  const columns = [];
  for (const graph of laid) {
    const { width, height } = graph.graph();
    if (!columns.length || columns.at(-1).height + height > limit) columns.push({ runs: [], width: 0, height: 0 });
    const column = columns.at(-1);
    column.runs.push({ graph, top: column.height });
    column.width = Math.max(column.width, width);
    column.height += height + RUN.gap;
  }

  const boxes = [];
  const routes = new Map();
  let left = 0;
  for (const column of columns) {
    for (const { graph, top } of column.runs) {
      const shift = left + (column.width - graph.graph().width) / 2;
      const moved = (point) => ({ x: point.x + shift, y: point.y + top });
      for (const id of graph.nodes()) boxes[id] = { ...moved(graph.node(id)), width: graph.node(id).width };
      for (const edge of graph.edges()) routes.set(`${edge.v} ${edge.w}`, graph.edge(edge).points.map(moved));
    }
    left += column.width + RUN.gutter;
  }
  const edges = nodes.flatMap((node, to) =>
    node.reads.map((from) => ({ from, to, points: routes.get(`${from} ${to}`) })),
  );
  return { boxes, edges, width: left - RUN.gutter, height: Math.max(...columns.map((column) => column.height)) };
}
