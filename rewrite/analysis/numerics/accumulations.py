"""Long sums that no reduction op spells out. Half stops growing once a term is 2048 times smaller than the total."""

from __future__ import annotations

import math
from collections.abc import Iterator

import networkx as nx

from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.numerics import old_ops as ops
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Use, Value
from mprewrite.ops import LOOPS, NEXT_ITERATIONS

_LARGEST_POOL = 64  # The CPU kernel sums the window in half.
_SUM_PATH = ops.ADDITIONS | ops.VIEWS | ops.names("Select SelectV2")


def long_sums(flow: Flow) -> Iterator[Value]:
    for node in flow.live_nodes:
        if node.op in ("AvgPool", "AvgPool3D") and math.prod(node.attr("ksize").list.i) > _LARGEST_POOL:
            yield node.output
    yield from _running_sums(flow)


def _running_sums(flow: Flow) -> Iterator[Value]:
    """What goes round a loop and is only ever added to."""

    def keeps_total(use: Use) -> bool:
        return carries_numbers(use) and (use.node.op in _SUM_PATH or flow.crosses(use))

    bodies = [body for node in flow.live_nodes if node.op in LOOPS for body in callees(node)[-1:]]
    carriers = [node for node in flow.live_nodes if node.op in NEXT_ITERATIONS]
    carriers += [argument for body in bodies for argument in body.arguments]
    carried = {node.output for node in carriers if node.output.dtype == FLOAT32}
    reached = flow.downstream((node.output for node in carriers if node.output in carried), keeps_total)
    paths: nx.DiGraph[Value] = nx.DiGraph()
    paths.add_edges_from(
        (value, target) for value in reached for use in filter(keeps_total, value.uses) for target in flow.targets(use)
    )
    on_cycles = {value for cycle in nx.strongly_connected_components(paths) if cycle & carried for value in cycle}
    yield from (value for value in reached if value in on_cycles and value.node.op in ops.ADDITIONS)
