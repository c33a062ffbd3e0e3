"""Write the report as one offline HTML page. The data is embedded as JSON, and the script shows it only as text."""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

from mprewrite import ops
from mprewrite.analysis.compiled import STAND_IN_ATTR
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.ir.dtypes import FLOAT32, FLOATS, HALF_FORMATS, HALVES
from mprewrite.ir.graph import ARGUMENT, RESULT, Node
from mprewrite.ir.model import Model
from mprewrite.kept import kept_by_rule
from mprewrite.ops import CALLERS
from mprewrite.report import Report, headline

_PLUMBING = CALLERS | ops.STORED | {"Identity", ARGUMENT, RESULT}


def _is_drawn(node: Node) -> bool:
    is_ours = (node.is_added and node.origin == node.name) or STAND_IN_ATTR in node.proto.attr
    return bool(node.outputs) and node.output.dtype in FLOATS and node.op not in _PLUMBING and not is_ours


def _graphs(model: Model) -> list[dict[str, Any]]:
    """Return each graph's float ops, with edges that skip the calls, copies and casts that are not drawn."""
    flow, drawings = Flow(model), []
    for graph in flow.live_graphs:
        index = {node: i for i, node in enumerate(filter(_is_drawn, graph))}
        edges = []
        for node, i in index.items():
            pending, seen = list(node.reads()), set()
            for value in (use.value for use in pending if carries_numbers(use)):
                if value.node in index:
                    edges.append((index[value.node], i))
                elif not (value in seen or value in flow.crossed_from or value.node.op in CALLERS):
                    seen.add(value)
                    pending += flow.sources(value)
        kinds = {
            node: "half" if node.output.dtype in HALVES else "single" if node.output.dtype == FLOAT32 else "other"
            for node in index
        }
        if index:
            nodes = [(node.origin, node.op, kinds[node]) for node in index]
            drawings.append({"name": graph.name or "top-level graph", "nodes": nodes, "edges": edges})
    return sorted(drawings, key=lambda drawing: -len(drawing["nodes"]))


def _kept(report: Report) -> list[tuple[str, list[int]]]:
    """Return each reason's heading, with the positions of its ops among the report's decisions."""
    positions = {decision: i for i, decision in enumerate(report.decisions)}
    return [(str(group), [positions[d] for d in group.decisions]) for group in kept_by_rule(report.decisions)]


def to_html(report: Report, model: Model) -> str:
    extras: dict[str, Any] = {"graphs": _graphs(model), "kept": _kept(report), "headline": headline(report)}
    if half := HALF_FORMATS.get(report.dtype):
        extras |= {"largest": half.largest, "smallest": half.smallest_normal}
    data = f"[{report.to_json()},{json.dumps(extras)}]".replace("<", "\\u003c")
    files = resources.files(__package__)
    script = "".join(files.joinpath(name).read_text(encoding="utf-8") for name in ("page.js", "ranges.js", "graph.js"))
    page = files.joinpath("page.html").read_text(encoding="utf-8").replace("/*SCRIPT*/", script)
    return page.replace("/*DATA*/", data)
