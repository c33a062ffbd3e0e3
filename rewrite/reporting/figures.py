"""The report's headline figures, counted on the rewritten model itself."""

from __future__ import annotations

from mprewrite.analysis import ops
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.sizes import Sizes
from mprewrite.analysis.variable_use import VariableUse
from mprewrite.ir.calls import referenced_functions
from mprewrite.ir.dtypes import FLOAT32, HALVES
from mprewrite.ir.graph import Node
from mprewrite.ir.model import Model
from mprewrite.ir.reachability import closure
from mprewrite.report import Finding, Report


def add_figures(model: Model, report: Report) -> None:
    flow = Flow(model)
    nodes = flow.live_nodes
    matmuls = [node for node in nodes if node.op in ops.MATMULS and node.output.dtype in HALVES | {FLOAT32}]
    half = [node for node in matmuls if node.output.dtype in HALVES]
    report.matmuls, report.half_matmuls = len(matmuls), len(half)
    report.half_work_share = float(bool(half))
    if 0 < len(half) < len(matmuls):
        sizes = Sizes(flow, VariableUse(flow))
        report.half_work_share = sum(map(sizes.multiply_adds, half)) / sum(map(sizes.multiply_adds, matmuls))
    fetched = {value.node for program in model.programs for value in program.fetched_values()}
    # A cast that only keeps an old name fetchable costs nothing until someone fetches it.
    report.casts = sum(
        bool(node.output.uses) or node in fetched for node in nodes if node.is_added and node.op == "Cast"
    )
    unknown = {
        node.op for node in model.nodes() if not node.is_registered and node.op not in node.graph.program.functions
    }
    for op in sorted(unknown):
        report.findings.append(
            Finding("read", "warning", op, "is an op that TensorFlow does not know; it stays as it is")
        )
    detail = "runs layers in a function of its own, which stays float32; loop over iter(dataset) to have them converted"
    report.findings += [Finding("read", "warning", node.origin, detail) for node in nodes if _hides_layers(node)]


def _hides_layers(node: Node) -> bool:
    """AutoGraph puts the body of `for batch in dataset` into a dataset's function, where no pass goes."""
    if "Dataset" not in node.op:
        return False
    functions = closure(referenced_functions(node), lambda graph: [f for n in graph for f in referenced_functions(n)])
    held = {inner.op for function in functions for inner in function}
    return bool(held & ops.MATMULS and held & ops.RESOURCE_READS)
