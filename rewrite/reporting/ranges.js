// The largest magnitude of each op's output, on a logarithmic axis.
function showRanges() {
  const points = report.ranges.filter((range) => range.largest > 0);
  $("#ranges-note").textContent = points.length
    ? "Largest float32 magnitude of each op that meets half. Blue ops became half; orange ones stayed float32."
    : "No ranges were measured, because the model was not run or nothing became half.";
  if (!points.length) return;
  const half = new Set(report.decisions.filter((d) => d.dtype !== "float32").map((d) => `${d.graph} ${d.node}`));
  const logs = points.map((range) => Math.log10(range.largest));
  const top = Math.ceil(logs.reduce((a, b) => Math.max(a, b), 5.5));
  const bottom = Math.floor(logs.reduce((a, b) => Math.min(a, b), -4.5));
  const [width, height, left] = [1040, 240, 48];
  const y = (log) => 8 + ((top - log) / (top - bottom)) * (height - 32);
  const plot = add($("#ranges"), "svg", "", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  const rule = (log, kind) => add(plot, "line", "", { x1: left, x2: width, y1: y(log), y2: y(log), class: kind });
  for (let log = top; log >= bottom; log -= Math.ceil((top - bottom) / 7)) {
    rule(log, "grid");
    add(plot, "text", `1e${log}`, { x: left - 6, y: y(log) + 4, "text-anchor": "end" });
  }
  for (const [limit, label] of [[extras.largest, "largest"], [extras.smallest, "smallest normal"]]) {
    if (Math.log10(limit) > top || Math.log10(limit) < bottom) continue;
    rule(Math.log10(limit), "limit");
    add(plot, "text", `${label} ${report.dtype}`, { x: width, y: y(Math.log10(limit)) - 4, "text-anchor": "end" });
  }
  add(plot, "text", "ops, from input to output", { x: width / 2, y: height - 4, "text-anchor": "middle" });
  points.forEach((range, i) => {
    const dot = add(plot, "circle", "", {
      cx: left + ((i + 0.5) / points.length) * (width - left),
      cy: y(logs[i]),
      r: points.length > 300 ? 2 : 4,
      class: half.has(`${range.graph} ${range.node}`) ? "half" : "single",
    });
    add(dot, "title", `${range.node} (${range.op}): ${range.largest.toPrecision(4)}`);
  });
}

showRanges();
