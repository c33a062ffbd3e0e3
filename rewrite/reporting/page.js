"use strict";
// The verdict, the figures and the tables. Text from the model only ever goes through textContent.
const [report, extras] = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const isMixed = report.dtype !== "float32";
const PAGE_ROWS = 100;

function add(parent, tag, text = "", attributes = {}) {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = document.createElementNS(namespace, tag);
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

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
  const count = add(parent, "p", `${Math.min(limit, rows.length)} of ${counted(rows.length, "row")} `);
  if (rows.length > limit) add(count, "button", "Show more").onclick = () => table(parent, columns, rows, limit * 4);
}

const percent = (share) => `${Math.round(100 * (share < 1 ? Math.min(share, 0.99) : share))}%`;

function halfFigures() {
  const madeHalf = report.decisions.filter((d) => d.dtype !== "float32");
  const before = Math.max(report.half_matmuls - madeHalf.filter((d) => d.is_matmul).length, 0);
  // The decisions of a model that was widened first do not show what was half in it.
  const change = report.findings.some((f) => f.stage === "widen" && f.kind === "widened") ? "" : `${before} → `;
  return [
    ["Matmuls in half", `${change}${report.half_matmuls} of ${report.matmuls}`,
      `${percent(report.half_work_share)} of the work on a GPU`],
    ["Casts added", `${report.casts}`, `${counted(madeHalf.length, "op")} made half`],
  ];
}

function showVerdict() {
  const [headline, isQualified] = extras.headline;
  $("#verdict").className = isQualified ? "qualified" : report.verdict;
  $("#verdict h1").textContent = headline;
  $("#verdict p").textContent = `${report.source} (${report.source_format}) to ${report.dtype}: ${report.verdict_detail}.`
    + (report.device ? ` Checked on ${report.device}.` : "")
    + (report.given_up_share > 0.1 ? ` The search gave up ${percent(report.given_up_share)} of the work.` : "");
  const errors = Object.entries(report.errors).filter(([name]) => !name.endsWith("/updates"));
  const figures = [
    ["Size", `${size(report.bytes_before)} → ${size(report.bytes_after)}`,
      isMixed ? `${counted(report.half_weights, "weight")} stored in half` : "without the reports"],
    ...(isMixed ? halfFigures() : [["Matmuls in float32", `${report.matmuls - report.half_matmuls} of ${report.matmuls}`, ""]]),
    ["Largest error", errors.length ? Math.max(...errors.map(([, e]) => e ?? Infinity)).toExponential(1) : "not measured",
      `relative to the largest ${isMixed ? "float32" : "original"} output`],
  ];
  for (const [title, figure, note] of figures) {
    const card = add($("#figures"), "div", title);
    add(card, "b", figure);
    add(card, "p", note);
  }
}

// One line for each reason. Its table is built when it is opened, which a search does.
function showKept() {
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  $("#kept").replaceChildren();
  for (const [heading, positions] of extras.kept) {
    const rows = positions
      .map((i) => report.decisions[i])
      .map((d) => [d.node, d.op, d.reason, d.graph])
      .filter((row) => words.every((word) => row.join(" ").toLowerCase().includes(word)));
    if (!rows.length) continue;
    const group = add($("#kept"), "details", "", words.length ? { open: "" } : {});
    add(group, "summary", heading);
    const body = add(group, "div");
    group.ontoggle = () => table(body, [["Node", "34%"], ["Op", "14%"], ["Why", "36%"], ["Function", "16%"]], rows);
    if (group.open) group.ontoggle();
  }
  if (!$("#kept").children.length) add($("#kept"), "p", "None.");
}

function showCandidates() {
  const forms = [...report.candidates].sort((a, b) => (a.milliseconds ?? Infinity) - (b.milliseconds ?? Infinity));
  $("#tuning").hidden = false;
  $("#tuning-note").textContent = `The result is ${report.speedup.toFixed(2)} times as fast as the input on ${report.device}.`
    + " With the same samples, a row's flags give that form without --tune.";
  table($("#candidates"), [["Milliseconds", "12%"], ["Error", "10%"], ["Work in half", "12%"], ["Verdict", "20%"], ["Flags", "46%"]],
    forms.map((f) => [f.milliseconds ?? "-", f.error?.toExponential(1) ?? "-", percent(f.half_work_share),
      f.verdict + (f.chosen ? ", written" : ""), f.flags.join(" ")]));
}

showVerdict();
if (report.candidates) showCandidates();
$("#about-half").hidden = !isMixed;
table($("#findings"), [["Stage", "14%"], ["Kind", "12%"], ["Subject", "34%"], ["Detail", "40%"]],
  report.findings.map((f) => [f.stage, f.kind, f.subject, f.detail]));
$("#search").oninput = showKept;
showKept();
