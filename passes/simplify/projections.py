"""Joining the matmuls that project one tensor, such as attention's queries, keys and values, into one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from mprewrite.analysis.dimensions import Dimensions
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.dtypes import FLOAT32, INT32, Array
from mprewrite.ir.graph import Node, Shape, Value
from mprewrite.passes.simplify.dense import as_rows, with_leading_axes
from mprewrite.passes.simplify.editor import ADDS, Editor, other_input
from mprewrite.passes.simplify.known import Known
from mprewrite.passes.simplify.layers import Layer, copy_with, find_layers, moves_after, row_axis
from mprewrite.passes.simplify.weights import Weight, Weights

_MOST_ELEMENTS = 2**26  # Of one stack of kernels, which is held in memory.


@dataclass(frozen=True)
class _Projection:
    """A layer that multiplies the rows of x, with the ops after it that could be joined too."""

    layer: Layer
    x: Value
    result: Value  # With the bias, if there is one.
    bias: Value | None
    transpose: Node | None  # Of the reshaped result, as for attention's heads.


class _Joiner:
    def __init__(self, editor: Editor, known: Known, weights: Weights) -> None:
        self._editor, self._known, self._weights, self._shapes = editor, known, weights, editor.shapes
        self._dimensions = cache(lambda graph: Dimensions(graph, editor.shapes, editor.model.fed_values()))

    def run(self) -> None:
        layers_of = find_layers(self._editor, self._weights)
        siblings: dict[object, list[_Projection]] = defaultdict(list)
        for layer in (layer for layers in layers_of.values() for layer in layers):
            if projection := self._projection(layer):
                key = projection.x, layer.kernel_shape, layer.axes, layer.node.device, type(layer.weight)
                siblings[key].append(projection)
        traces: dict[tuple[Weight, ...], list[list[_Projection]]] = defaultdict(list)
        for group in siblings.values():
            traces[tuple(projection.layer.weight for projection in group)].append(group)
        for weights, groups in traces.items():
            # A weight that is applied alone somewhere would have to be stored twice.
            is_whole = all(len(layers_of[weight]) == len(groups) for weight in weights)
            is_small = sum(map(self._weights.size, weights)) <= _MOST_ELEMENTS
            if is_whole and is_small and self._saves_kernels(groups[0]) and self._weights.can_stack(weights):
                self._join_all(weights, groups)

    def _projection(self, layer: Layer) -> _Projection | None:
        editor, node = self._editor, layer.node
        x = editor.source(node.inputs[0])
        if row_axis(layer) is None or x.port.is_ref or editor.is_named(node):
            return None
        before = self._shapes.of(x.node.inputs[0]) if editor.producer(x, "Reshape") else None
        if node.op == "MatMul" and before and before[-1] == layer.kernel_shape[row_axis(layer) or 0]:
            x = editor.source(x.node.inputs[0])
        result, bias, use = node.output, None, editor.sole_reader(node.output)
        if use and (use.node.op in ADDS or (use.node.op == "BiasAdd" and takes_channels_last(use.node))):
            array = self._known.of(other_input(use))
            if array is not None and array.shape == layer.features and array.size > 1:
                result, bias = use.node.output, other_input(use)
        moves = moves_after(result, editor)
        last = editor.sole_reader(moves[-1].output if moves else result)
        transpose = last.node if last and last.node.op == "Transpose" else None
        return _Projection(layer, x, result, bias, transpose) if self._shapes.of(x) and not x.port.is_ref else None

    def _saves_kernels(self, group: list[_Projection]) -> bool:
        """Return whether joining them saves more than the op that takes the result apart."""
        return len(group) > 2 or (len(group) == 2 and (all(each.bias for each in group) or bool(self._heads(group))))

    def _heads(self, group: list[_Projection]) -> Shape | None:
        """Return the axes that each row is split into, if all the results are split and transposed alike."""
        transposes = [each.transpose for each in group if each.transpose]
        orders = {tuple(self._known.integers(node.inputs[1]) or ()) for node in transposes}
        if len(transposes) < len(group) or len(orders) != 1 or min(orders.pop(), default=-1) < 0:
            return None
        sizes = self._dimensions(transposes[0].graph).of
        leading, found = (sizes(group[0].x) or ())[:-1], set()
        for node in transposes:
            split = sizes(node.inputs[0]) or ()
            if sum(own != other for own, other in zip(split, leading, strict=False)) > 1 or len(split) <= len(leading):
                return None
            found.add((self._shapes.of(node.inputs[0]) or ())[len(leading) :])
        heads = found.pop()
        is_row = min(heads) > 0 and np.prod(heads) == np.prod(group[0].layer.features)
        return heads if is_row and not found else None

    def _join_all(self, weights: tuple[Weight, ...], groups: list[list[_Projection]]) -> None:
        arrays, axis = dict(self._weights.arrays(list(weights))), row_axis(groups[0][0].layer) or 0
        if any((row_axis(group[0].layer) or 0) != axis for group in groups):
            return
        rows_first = [np.moveaxis(arrays[weight], axis, 0) for weight in weights]
        stack = np.stack([kernel.reshape(len(kernel), -1) for kernel in rows_first])
        read = self._weights.stack(weights, stack, groups[0][0].layer.node)
        for group in groups:
            self._join(group, read(group[0].layer.node), stack.shape)

    def _join(self, group: list[_Projection], kernels: Value, stacked: Shape) -> None:
        first, (count, depth, width) = group[0], stacked
        builder, shape, heads = Builder.beside(first.layer.node), self._shapes.of(first.x) or (), self._heads(group)
        value = copy_with(first.layer.node, [as_rows(builder, first.x, depth), kernels], (count, -1, width))
        value.node.become("BatchMatMulV2", keep=("T",))
        if any(each.bias for each in group):
            biases = np.stack([self._bias(each, width) for each in group])
            value = state_shape(builder.value("AddV2", value, builder.constant(biases, FLOAT32)), (count, -1, width))
        if heads and first.transpose:
            value = with_leading_axes(builder, value, heads, first.x, shape, stacked=count)
            order = [0, *(axis + 1 for axis in self._known.integers(first.transpose.inputs[1]) or ())]
            value = builder.value("Transpose", value, builder.constant(order, INT32))
        # Taking the first axis apart copies nothing.
        for each, part in zip(group, builder.node("Unpack", value, num=count).outputs, strict=True):
            if heads and each.transpose:
                self._editor.replace(each.transpose.output, builder.value("Identity", part))
            elif each.layer.node.op == "MatMul":
                self._editor.replace(each.result, builder.value("Identity", part))
            else:
                self._editor.replace(each.result, with_leading_axes(builder, part, each.layer.features, each.x, shape))

    def _bias(self, projection: _Projection, width: int) -> Array:
        if projection.bias is None:
            return np.zeros((1, width))
        self._known.take(projection.bias)
        return np.reshape(np.asarray(self._known.of(projection.bias)), (1, width))


def join_projections(editor: Editor) -> None:
    """Stack the kernels of the layers that read one tensor, and apply them all at once.

    Before: q = heads(x @ wq + bq), k = heads(x @ wk + bk), v = heads(x @ wv + bv)
    After:  q, k, v = unstack(heads(x @ stack(wq, wk, wv) + stack(bq, bk, bv)))
    """
    editor.settle()
    weights = Weights(editor, may_change=True)
    _Joiner(editor, Known(editor, weights), weights).run()
