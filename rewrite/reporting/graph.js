// One name scope at a time, so that the drawing stays small however large the graph is.
const MOST_BOXES = 120;
const BOX = { width: 150, height: 40, gap: 26, perRow: 6 };

function fold(graph, members, depth) {
  const groups = new Map();
  for (const i of members) {
    const parts = graph.nodes[i][0].split("/");
    const label = parts[Math.min(depth, parts.length - 1)] + (parts.length > depth + 1 ? "/" : "");
    if (!groups.has(label)) groups.set(label, { label, members: [], depth: depth + 1 });
    groups.get(label).members.push(i);
  }
  const boxes = [...groups.values()];
  if (boxes.length === 1 && boxes[0].label.endsWith("/")) return fold(graph, members, depth + 1);
  if (boxes.length <= MOST_BOXES) return boxes;
  const runs = [];  // A flat graph has no scopes to fold by, so neighbours are folded instead.
  for (let i = 0, step = Math.ceil(boxes.length / 30); i < boxes.length; i += step) {
    const run = boxes.slice(i, i + step);
    runs.push({ label: `${run[0].label} …`, members: run.flatMap((box) => box.members), depth });
  }
  return runs;
}

function layOut(graph, boxes) {
  const boxOf = new Map(boxes.flatMap((box, b) => box.members.map((i) => [i, b])));
  const links = new Map();
  for (const [from, to] of graph.edges.map((edge) => edge.map((i) => boxOf.get(i)))) {
    if (from !== undefined && to !== undefined && from !== to) links.set(`${from} ${to}`, [from, to]);
  }
  const edges = [...links.values()];
  const filled = [];
  boxes.forEach((box, b) => {
    box.row = Math.max(0, ...edges.filter(([from, to]) => to === b && from < b).map(([from]) => boxes[from].row + 1));
    while (filled[box.row] >= BOX.perRow) box.row += 1;
    box.column = filled[box.row] ?? 0;
    filled[box.row] = box.column + 1;
  });
  for (const box of boxes) {
    box.x = 8 + (box.column + (BOX.perRow - filled[box.row]) / 2) * (BOX.width + BOX.gap / 2);
    box.y = 8 + box.row * (BOX.height + BOX.gap);
  }
  return [edges, filled.length];
}

function drawBox(canvas, graph, box, open) {
  const isScope = box.members.length > 1;
  const group = add(canvas, "g", "", { transform: `translate(${box.x} ${box.y})`, class: isScope ? "scope" : "" });
  const [name, op] = graph.nodes[box.members[0]];
  add(group, "title", isScope ? box.label : name);
  add(group, "rect", "", { width: BOX.width, height: BOX.height, class: "box" });
  add(group, "text", box.label.length > 22 ? `${box.label.slice(0, 21)}…` : box.label, { x: 6, y: 14 });
  add(group, "text", isScope ? `${box.members.length} ops` : op.slice(0, 22), { x: 6, y: 28, opacity: 0.65 });
  let x = 0;
  for (const kind of ["half", "single", "other"]) {
    const width = (BOX.width * box.members.filter((i) => graph.nodes[i][2] === kind).length) / box.members.length;
    add(group, "rect", "", { x, y: BOX.height - 7, width, height: 7, class: kind });
    x += width;
  }
  if (isScope) group.onclick = open;
}

function showScope(graph, path) {
  const boxes = fold(graph, path.at(-1).members, path.at(-1).depth);
  const [edges, rows] = layOut(graph, boxes);
  $("#graph-path").replaceChildren();
  path.forEach((scope, i) => {
    add($("#graph-path"), "button", scope.label).onclick = () => showScope(graph, path.slice(0, i + 1));
  });
  $("#graph").replaceChildren();
  const canvas = add($("#graph"), "svg", "", {
    width: BOX.perRow * (BOX.width + BOX.gap / 2) + 8,
    height: rows * (BOX.height + BOX.gap),
  });
  for (const [from, to] of edges.map((edge) => edge.map((b) => boxes[b]))) {
    const [x1, y1, x2, y2] = [from.x + BOX.width / 2, from.y + BOX.height, to.x + BOX.width / 2, to.y];
    const bow = Math.abs(to.row - from.row) > 1 && x1 === x2 ? BOX.width : 0;  // Round the boxes in between.
    add(canvas, "path", "", { d: `M${x1} ${y1}C${x1 + bow} ${y1 + 20} ${x2 + bow} ${y2 - 20} ${x2} ${y2}`, class: "edge" });
  }
  for (const box of boxes) drawBox(canvas, graph, box, () => showScope(graph, [...path, box]));
}

function showGraph() {
  const graph = extras.graphs[$("#graph-choice").value];
  if (graph) showScope(graph, [{ label: "all", members: [...graph.nodes.keys()], depth: 0 }]);
}

extras.graphs.forEach((graph, i) => add($("#graph-choice"), "option", `${graph.name} (${counted(graph.nodes.length, "op")})`, { value: i }));
$("#graph-choice").onchange = showGraph;
showGraph();
