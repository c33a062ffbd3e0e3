"""Proving that two sizes are equal on every run, even though the input decides them."""

from __future__ import annotations

from typing import NamedTuple

from mprewrite import ops
from mprewrite.analysis.shape_arithmetic import Unknown
from mprewrite.analysis.shapes import Shapes
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.frames import topological_order
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ops.families import KEEPING_SHAPE, OVER_AXES, SLIDING_A_WINDOW

_KEEPING_SHAPE = ops.FUSED_NORMS | KEEPING_SHAPE


class Derived(NamedTuple):
    """The size `(n + offset) // divisor`, where n is that of one axis of one tensor."""

    tensor: Value
    axis: int
    offset: int = 0
    divisor: int = 1

    def then(self, offset: int, divisor: int = 1) -> Derived:
        """Return `(self + offset) // divisor`."""
        return self._replace(offset=self.offset + offset * self.divisor, divisor=self.divisor * divisor)


Dimension = int | Derived


class Dimensions:
    """Traces the unknown sizes in one graph back to the tensors that decide them. Equal answers mean equal sizes."""

    def __init__(self, graph: Graph, shapes: Shapes, fed: set[Value]) -> None:
        self._shapes = shapes
        self._found: dict[Value, tuple[Dimension, ...]] = {}
        for node in topological_order(graph):
            if node.outputs and node.output not in fed and (shape := shapes.of(node.output)) and -1 in shape:
                traced = self._trace(node, len(shape))
                own = self.of(node.output) or ()
                self._found[node.output] = tuple(
                    size if isinstance(size, int) or traced.get(axis) is None else traced[axis] or 0
                    for axis, size in enumerate(own)
                )

    def of(self, value: Value) -> tuple[Dimension, ...] | None:
        """Return a tensor's sizes, or None if its rank is unknown."""
        if value in self._found or (shape := self._shapes.of(value)) is None:
            return self._found.get(value)
        return tuple(Derived(value, axis) if size < 0 else size for axis, size in enumerate(shape))

    def _trace(self, node: Node, rank: int) -> dict[int, Dimension | None]:
        """Return what the node's operands say of its sizes, by axis."""
        if node.op == "Reshape":
            return self._reshaped(node)
        if node.op in ops.ELEMENTWISE - _KEEPING_SHAPE:
            return {axis: self._broadcast(node, axis - rank) for axis in range(rank)}
        data = self.of(node.inputs[0]) if node.inputs else None
        if not data:
            return {}
        if node.op in _KEEPING_SHAPE or (node.op in OVER_AXES and node.attr("keep_dims").b):
            return dict(enumerate(data))  # The size of a reduced axis is known to be 1.
        if node.op in SLIDING_A_WINDOW and takes_channels_last(node) and len(data) == 4:
            return {0: data[0], 1: self._windowed(node, data[1], 1), 2: self._windowed(node, data[2], 2)}
        setting = self._shapes.integers(node.inputs[1]) if node.op in ("Pad", "Transpose", *OVER_AXES) else None
        if setting is None:
            return {}
        if node.op == "Pad":
            return {i: size.then(int(setting[i].sum())) for i, size in enumerate(data) if isinstance(size, Derived)}
        axes = [int(axis) % len(data) for axis in setting.flat]
        kept = axes if node.op == "Transpose" else [axis for axis in range(len(data)) if axis not in axes]
        return dict(enumerate(data[axis] for axis in kept))

    def _broadcast(self, node: Node, axis: int) -> Dimension | None:
        operands = list(map(self.of, node.inputs))
        sizes = {each[axis] for each in operands if each and len(each) >= -axis} - {1}
        return sizes.pop() if len(sizes) == 1 and None not in operands else None

    def _reshaped(self, reshape: Node) -> dict[int, Dimension | None]:
        found: dict[int, Dimension | None] = {}
        for axis, size in enumerate(self._shapes.facts(reshape.inputs[1]).elements or ()):
            if isinstance(size, Unknown) and size.factor == 1 and len(size.symbols) == 1:
                (symbol,) = size.symbols
                if isinstance(symbol, tuple) and (source := self.of(symbol[0])):
                    found[axis] = source[symbol[1]]
        return found

    def _windowed(self, node: Node, size: Dimension, axis: int) -> Dimension | None:
        stride, padding = node.attr("strides").list.i[axis], node.attr("padding").s
        if not isinstance(size, Derived):
            return None
        if padding == b"SAME":
            return size.then(stride - 1, stride)
        if "Pool" in node.op:
            window = node.attr("ksize").list.i[axis]
        elif (kernel := self._shapes.of(node.inputs[1])) and kernel[axis - 1] > 0:
            window = (kernel[axis - 1] - 1) * node.attr("dilations").list.i[axis] + 1
        else:
            return None
        padded = sum(node.attr("explicit_paddings").list.i[2 * axis : 2 * axis + 2])
        return size.then(padded - window + stride, stride)
