"""Rough element counts: exact where the file states shapes, carried forward where it does not."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mprewrite import ops
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.ir.frames import Frames, loops, topological_order
from mprewrite.ir.graph import Graph, Node, Shape, Value
from mprewrite.ops import LOOPS

NOMINAL_DIMENSION = 32
_NOMINAL_TENSOR = 32 * 1024
_NOMINAL_ITERATIONS = 16
_MOST_ELEMENTS = 2**40


class Sizes:
    """Estimates each tensor's number of elements, and how often each node runs. Unknowns get nominal values."""

    def __init__(self, flow: Flow, use: VariableUse, more_graphs: Iterable[Graph] = ()) -> None:
        self._flow = flow
        self._elements: dict[Value, int] = {}
        self._shapes: dict[Value, Shape] = {}
        self._frames = {graph: Frames(graph) for graph in (*flow.live_graphs, *more_graphs)}
        self._depths: dict[Graph, int] = {}
        for variable in flow.model.variables:
            for value in use.values_read(variable):
                if variable.shape is not None and value.node.op not in ops.LOOKUPS:
                    self._shapes[value] = variable.shape
        for graph in self._frames:
            for node in topological_order(graph):
                for value in node.outputs:
                    self._elements[value] = min(self._estimate(value), _MOST_ELEMENTS)

    def _estimate(self, value: Value) -> int:
        node = value.node
        shape = self._shapes.get(value, value.shape)
        if shape is None and node.op in ("Identity", "Enter", "Cast"):
            shape = self._shapes.get(node.inputs[0])
        if shape is not None:
            self._shapes[value] = shape
            return math.prod(NOMINAL_DIMENSION if size < 0 else size for size in shape)
        operands = [use.value for use in self._flow.sources(value) if carries_numbers(use)]
        if node.op in ops.MATMULS or node.op in ops.LOOKUPS:
            operands = operands[:1] if node.op in ops.MATMULS else []
        largest = max((self._elements.get(operand, 1) for operand in operands), default=_NOMINAL_TENSOR)
        if node.op in ops.REDUCTIONS:
            return max(largest // NOMINAL_DIMENSION, 1)
        return max(largest, _NOMINAL_TENSOR) if node.op in ops.MATMULS or node.op == "Fill" else largest

    def elements(self, value: Value) -> int:
        return self._elements.get(value, _NOMINAL_TENSOR)

    def repeats(self, node: Node) -> int:
        """How often the node runs for each run of the model."""
        frames = self._frames[node.graph]
        depth = self._depth(node.graph) + (len(loops(frames.of_node(node))) if frames.has_control_flow else 0)
        return int(_NOMINAL_ITERATIONS ** min(depth, 3))

    def _depth(self, graph: Graph) -> int:
        if graph not in self._depths:
            sites = self._flow.sites.get(graph, [])
            self._depths[graph] = max((self._depth(site.graph) + (site.op in LOOPS) for site in sites), default=0)
        return self._depths[graph]
