"use strict";
// The verdict, the figures and the tables. Text from the model only ever goes through textContent.
const [report, extras] = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const PAGE_ROWS = 100;

function add(parent, tag, text = "", attributes = {}) {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = document.createElementNS(namespace, tag);
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB"][power]}`;
}

function table(parent, columns, rows, limit = PAGE_ROWS) {
  parent.replaceChildren();
  if (!rows.length) return add(parent, "p", "None.");
  const element = add(add(parent, "div", "", { class: "frame" }), "table");
  const head = add(element, "tr");
  for (const [title, width] of columns) add(head, "th", title, { width });
  for (const row of rows.slice(0, limit)) {
    const line = add(element, "tr");
    row.forEach((cell) => add(line, "td", cell));
  }
  const count = add(parent, "p", `${Math.min(limit, rows.length)} of ${rows.length} rows `);
  if (rows.length > limit) add(count, "button", "Show more").onclick = () => table(parent, columns, rows, limit * 4);
}

const percent = (share) => `${Math.round(100 * (share < 1 ? Math.min(share, 0.99) : share))}%`;

function showVerdict() {
  $("#verdict").className = report.verdict;
  $("#verdict h1").textContent = report.verdict[0].toUpperCase() + report.verdict.slice(1);
  $("#verdict p").textContent = `${report.source} (${report.source_format}) to ${report.dtype}: ${report.verdict_detail}.`
    + (report.device ? ` Checked on ${report.device}.` : "")
    + (report.given_up_share > 0.1 ? ` The search gave up ${percent(report.given_up_share)} of the work.` : "");
  const madeHalf = report.decisions.filter((d) => d.is_matmul && d.dtype !== "float32").length;
  const errors = Object.entries(report.errors).filter(([name]) => !name.endsWith("/updates"));
  const figures = [
    ["Size", `${size(report.bytes_before)} → ${size(report.bytes_after)}`, `${report.half_weights} weights stored in half`],
    ["Matmuls in half", `${Math.max(report.half_matmuls - madeHalf, 0)} → ${report.half_matmuls} of ${report.matmuls}`,
      `${percent(report.half_work_share)} of the work on a GPU`],
    ["Casts added", `${report.casts}`, `${report.decisions.filter((d) => d.dtype !== "float32").length} ops made half`],
    ["Largest error", errors.length ? Math.max(...errors.map(([, e]) => e ?? Infinity)).toExponential(1) : "not measured",
      "relative to the largest float32 output"],
  ];
  for (const [title, figure, note] of figures) {
    const card = add($("#figures"), "div", title);
    add(card, "b", figure);
    add(card, "p", note);
  }
}

const isRoutine = (d) => ["unrelated", "interface"].includes(d.rule) || /Variable|VarHandle|Call|Const|Identity/.test(d.op);

function showKept() {
  const words = $("#search").value.toLowerCase().split(/\s+/);
  const rows = report.decisions
    .filter((d) => d.dtype === "float32")
    .sort((a, b) => b.is_matmul - a.is_matmul || isRoutine(a) - isRoutine(b))
    .map((d) => [d.node, d.op, d.reason, d.graph])
    .filter((row) => words.every((word) => row.join(" ").toLowerCase().includes(word)));
  table($("#kept"), [["Node", "34%"], ["Op", "14%"], ["Why", "36%"], ["Function", "16%"]], rows);
}

showVerdict();
table($("#findings"), [["Stage", "14%"], ["Kind", "12%"], ["Subject", "34%"], ["Detail", "40%"]],
  report.findings.map((f) => [f.stage, f.kind, f.subject, f.detail]));
$("#search").oninput = showKept;
showKept();
