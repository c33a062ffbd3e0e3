"""Rough element counts: exact where the file states shapes, carried forward where it does not."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mprewrite.analysis import ops
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.variable_use import VariableUse
from mprewrite.ir.calls import LOOPS
from mprewrite.ir.frames import Frames, loops, topological_order
from mprewrite.ir.graph import Graph, Node, Shape, Value

NOMINAL_DIMENSION = 32
_NOMINAL_TENSOR = 32 * 1024
_NOMINAL_ITERATIONS = 16
_MOST_ELEMENTS = 2**40
_GATES = {b"lstm": 4, b"gru": 3}
_FILTER_POSITIONS = {"FusedPadConv2D": 2, "FusedResizeAndPadConv2D": 3}


class Sizes:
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
        self._reads = list(self._shapes)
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

    def multiply_adds(self, node: Node) -> int:
        """The work of a matmul, a convolution, or an op that holds some."""
        if node.op in ops.RECURRENT_LAYERS:
            work = self._recurrent_work(node)
        elif node.op in ops.RECURRENT_CELLS:
            operands = {use.port.argument: use.value for use in node.reads()}
            weights = sum(self.elements(operands[name]) for name in ("w", "w_ru", "w_c") if name in operands)
            work = self._rows(operands["x"]) * weights
        elif node.op == "XlaCallModule":
            work = self._module_work(node)
        elif "Conv" in node.op:
            work = self._convolution_work(node)
        else:
            # Each of the three tensors lacks one of the product's three extents.
            shapes = [self._shapes.get(value) or () for value in node.inputs[:2]]
            batch = math.prod(NOMINAL_DIMENSION if size < 1 else size for size in min(shapes, key=len)[:-2])
            work = math.isqrt(math.prod(map(self.elements, (*node.inputs[:2], *node.outputs[:1]))) // batch)
        return max(work, 1) * self.repeats(node)

    def _extent(self, value: Value, axis: int) -> int:
        size = (self._shapes.get(value) or (0,))[axis]
        return size if size > 0 else NOMINAL_DIMENSION

    def _rows(self, value: Value) -> int:
        return max(self.elements(value) // self._extent(value, -1), 1)

    def _convolution_work(self, node: Node) -> int:
        output = node.outputs[0] if node.outputs else node.inputs[0]
        kernel = output if "Filter" in node.op else node.inputs[_FILTER_POSITIONS.get(node.op, 1)]
        image = node.inputs[-1] if "Backprop" in node.op else output
        axis = 1 if node.attr("data_format").s.startswith(b"NC") else -1
        channels = self._extent(image, axis) if len(self._shapes.get(image, ())) > 1 else self._extent(kernel, -1)
        return self.elements(image) * self.elements(kernel) // channels

    def _recurrent_work(self, node: Node) -> int:
        sequence, state = node.inputs[:2]
        units, layers = self._extent(state, -1), self._extent(state, 0) if state in self._shapes else 1
        step = _GATES.get(node.attr("rnn_mode").s, 1) * units * (self._extent(sequence, -1) + units)
        return self._rows(sequence) * layers * step * (2 if "Backprop" in node.op else 1)

    def _module_work(self, node: Node) -> int:
        """Take it that the operand with the most rows meets every element of the others, and every constant."""
        weights = sum(map(self.elements, node.inputs)) + len(node.attr("module").s) // 4
        stored = self._flow.copies(self._reads)
        activations = [value for value in node.inputs if value not in stored] or node.inputs
        rows = max(activations, key=self._rows, default=None)
        return weights if rows is None else self._rows(rows) * (weights - self.elements(rows))
