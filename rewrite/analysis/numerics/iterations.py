"""How often a loop can run, as far as its condition shows."""

from __future__ import annotations

import math

from mprewrite import ops
from mprewrite.analysis.constants import uniform_value
from mprewrite.analysis.flow import Flow
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import INTEGERS
from mprewrite.ir.graph import Value


def most_iterations(carried: Value, flow: Flow) -> float:
    """Return the constant that bounds the counter of the loop that carries this tensor, or infinity."""
    if carried.node.op in ops.MERGES:
        conditions = [use.node.inputs[1] for use in carried.uses if use.node.op in ops.SWITCHES]
    else:
        loops = (site for site in flow.sites.get(carried.node.graph, []) if site.op in ops.LOOPS)
        conditions = [result.inputs[0] for loop in loops for result in callees(loop)[0].results]
    return max((_bound(condition, flow) for condition in conditions), default=math.inf)


def _bound(condition: Value, flow: Flow) -> float:
    node = condition.node
    if node.op in ("LoopCond", "Identity", "LogicalAnd"):
        return min(_bound(operand, flow) for operand in node.inputs)
    limit = uniform_value(node.inputs[1], flow) if node.op == "Less" and node.inputs[1].dtype in INTEGERS else None
    return limit if limit is not None and limit > 0 else math.inf
