"""Matmuls and convolutions that apply a weight, and where in that weight each feature of their result lies."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from mprewrite import ops
from mprewrite.edit.builder import state_shape
from mprewrite.edit.functions import copy_node
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.dtypes import Array
from mprewrite.ir.einsums import written_equation
from mprewrite.ir.graph import SCOPE, Node, Shape, Value
from mprewrite.passes.simplify.editor import COPIES, Editor
from mprewrite.passes.simplify.weights import Weight, Weights

_CONVOLUTIONS = frozenset({"Conv", "Conv2D", "Conv3D"})
_TRANSPOSED = frozenset({"Conv2DBackpropInput", "Conv3DBackpropInputV2"})
RESHAPES = frozenset({"Reshape", "Squeeze", "ExpandDims"})


@dataclass(frozen=True)
class Layer:
    """A matmul whose second operand, the kernel, holds a weight."""

    node: Node
    weight: Weight
    views: tuple[Node, ...]  # The ops from the weight to the kernel, which add or drop axes of size 1.
    kernel_shape: Shape
    axes: tuple[int, ...]  # The kernel's axes that end the result, in the result's order.

    @property
    def features(self) -> Shape:
        """The last dimensions of the result."""
        sizes = tuple(self.kernel_shape[axis] for axis in self.axes)
        return (math.prod(sizes),) if self.node.op == "DepthwiseConv2dNative" else sizes

    def along_kernel(self, factor: Array) -> Array:
        """Lay out one number for each feature so that it broadcasts to the kernel."""
        by_axis = factor.reshape([self.kernel_shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))
        return by_axis.reshape([size if axis in self.axes else 1 for axis, size in enumerate(self.kernel_shape)])

    def in_shape(self, along_kernel: Array, shape: Shape) -> Array:
        """Lay out a factor of the kernel for the weight, or for a view between the two."""
        sizes = iter(size for size, full in zip(along_kernel.shape, self.kernel_shape, strict=True) if full != 1)
        return along_kernel.reshape([1 if size == 1 else next(sizes) for size in shape])


def find_layers(editor: Editor, weights: Weights) -> dict[Weight, list[Layer]]:
    """Return the layers of each weight that nothing but layers read, so that changing it concerns only them."""
    found: dict[Weight, list[Layer]] = {}
    for node in editor.nodes(ops.MATMULS):
        if len(node.inputs) > 1 and (layer := _layer(node, editor, weights)):
            found.setdefault(layer.weight, []).append(layer)
    return {weight: layers for weight, layers in found.items() if _is_theirs(weight, layers, editor, weights)}


def _layer(node: Node, editor: Editor, weights: Weights) -> Layer | None:
    kernel, views = node.inputs[1], []
    while not (weight := weights.held_by(kernel)):
        if kernel.node.op not in RESHAPES | COPIES or not editor.is_plain(kernel.node):
            return None
        views.append(kernel.node)
        kernel = kernel.node.inputs[0]
    stored = weights.shape(weight)
    seen = [editor.shapes.of(view.output) for view in views]
    if 0 in stored or any(shape is None or _without_ones(shape) != _without_ones(stored) for shape in seen):
        return None
    shape = seen[0] or () if views else stored
    axes = _feature_axes(node, len(shape))
    return Layer(node, weight, tuple(views), shape, axes) if axes else None


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _feature_axes(node: Node, rank: int) -> tuple[int, ...]:
    if rank < 2:
        return ()
    if "MatMul" in node.op:
        return (rank - 2,) if node.attr("transpose_b").b or node.attr("adj_y").b else (rank - 1,)
    if node.op == "Einsum":
        equation = written_equation(node)
        return equation.feature_axes(1) if len(equation.operands[-1]) == rank else ()
    if not takes_channels_last(node):
        return ()
    if node.op == "DepthwiseConv2dNative":
        return rank - 2, rank - 1
    return (rank - 1,) if node.op in _CONVOLUTIONS else (rank - 2,) if node.op in _TRANSPOSED else ()


def row_axis(layer: Layer) -> int | None:
    """Return the kernel's axis that meets the last axis of the data, if all its other axes are features."""
    node, rank = layer.node, len(layer.kernel_shape)
    if layer.views or len(layer.axes) != rank - 1 or list(layer.axes) != sorted(layer.axes):
        return None
    (axis,) = set(range(rank)) - set(layer.axes)
    if node.op != "Einsum":
        is_flipped = node.attr("transpose_a").b or node.attr("adj_x").b
        return axis if "MatMul" in node.op and not is_flipped else None
    equation = written_equation(node)
    data, kernel = equation.operands
    sums_last = data[-1:] == kernel[axis] and kernel[axis] not in data[:-1]
    return axis if sums_last and equation.result[: -len(layer.axes)] == data[:-1] else None


def _is_theirs(weight: Weight, layers: list[Layer], editor: Editor, weights: Weights) -> bool:
    views = {view for layer in layers for view in layer.views}
    kernels = {(layer.node, 1) for layer in layers} | {(view, 0) for view in views}
    readers = [*weights.readers(weight), *(use for view in views for use in editor.readers(view.output))]
    is_fetched = weights.is_fetched(weight) or any(map(editor.is_named, views))
    return not is_fetched and all((use.node, use.position) in kernels for use in readers)


def copy_onto(node: Node, operand: Value) -> Value:
    """Add a copy of the node that reads `operand` in place of its first input, and return its result."""
    proto = deepcopy(node.proto)
    proto.name, proto.op = f"{node.name}/mprewrite_moved", node.op
    copy = node.graph.adopt(proto)
    copy.drop_attr("_class")
    copy.set_inputs([operand, *node.inputs[1:]])
    return copy.output


def copy_with(node: Node, inputs: list[Value], shape: Shape | None) -> Value:
    """Add a copy of the node with other inputs, and so another shape. Reports and patterns take it for the node."""
    copy = copy_node(node, node.graph)
    node.graph.rename(copy, f"{node.name}/{SCOPE}_moved")
    copy.is_added = True
    for name in ("_class", "_output_shapes"):
        copy.drop_attr(name)
    copy.set_inputs(inputs)
    return state_shape(copy.output, shape) if len(copy.outputs) == 1 else copy.output


def moves_after(value: Value, editor: Editor) -> list[Node]:
    """Return the reshapes and copies through which a tensor passes, for as long as nothing else reads it."""
    moves = []
    while (use := editor.sole_reader(value)) and use.node.op in RESHAPES | COPIES:
        moves.append(use.node)
        value = use.node.output
    return moves


def repeat_moves(value: Value, moves: list[Node]) -> Value:
    """Reshape a tensor as these moves did another of its shape. Readers of their shapes follow, so that they can go."""
    for move in moves:
        value = value if move.op in COPIES else copy_onto(move, value)
        move.output.replace_uses(value, lambda use: use.node.op in ops.SHAPE_READERS)
    return value
