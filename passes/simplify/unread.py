"""Computing a tensor only at the positions that are read: one token of a sequence, or every other pixel."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mprewrite import ops
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.dtypes import FLOAT32, INT32, WIDE_INTEGERS
from mprewrite.ir.frames import topological_order
from mprewrite.ir.graph import RESULT, Node, Shape, Use, Value
from mprewrite.passes.simplify.dense import as_rows, dense_ending_at, with_leading_axes
from mprewrite.passes.simplify.editor import COPIES, Editor
from mprewrite.passes.simplify.known import Known
from mprewrite.passes.simplify.layers import copy_with

# The positions to keep, by axis from the end. Each slice keeps an axis of size 1 whole, so broadcasting still holds.
Pick = Mapping[int, slice]
_FIRST, _LAST = slice(0, 1), slice(-1, None)
_HEIGHT, _WIDTH = -3, -2


def skip_unread_rows(editor: Editor, known: Known) -> None:
    """Take the first or last token ahead of the layers that treat each token alone.

    Before: norm(x + feed_forward(x))[:, 0]
    After:  norm(first + feed_forward(first))[:, 0], where first = x[:, :1]
    """
    for reader in editor.nodes({"StridedSlice"}):
        if pick := _sliced_rows(reader, editor, known):
            _Narrowing(editor, known, pick).run([Use(reader, 0)])


def skip_unread_pixels(editor: Editor, known: Known) -> None:
    """Move the stride of 1x1 convolutions, which skips pixels, ahead of the ops that compute those pixels.

    Before: conv1x1(relu(conv3x3(x) + shortcut), stride=2)
    After:  conv1x1(relu(conv3x3(x, stride=2) + shortcut[:, ::2, ::2]))
    """
    waiting = list(editor.nodes({"Conv2D"}))
    while waiting:
        convolution = waiting.pop()
        if convolution.inputs and convolution not in editor.retired and (pick := _skipped_pixels(convolution, editor)):
            uses = editor.readers(convolution.inputs[0])
            readers = [use for use in uses if use.position == 0 and _skipped_pixels(use.node, editor) == pick]
            if strided := _Narrowing(editor, known, pick).run(readers):
                for reader, _ in readers:
                    reader.proto.attr["strides"].list.i[:] = [1] * 4
                waiting += strided


def _sliced_rows(node: Node, editor: Editor, known: Known) -> Pick:
    rank = editor.shapes.rank(node.inputs[0])
    begins, ends, strides = map(known.integers, node.inputs[1:])
    if not (rank and begins and ends and strides) or node.attr("new_axis_mask").i or node.attr("ellipsis_mask").i:
        return {}
    pick = {}
    for axis, (begin, end, stride) in enumerate(zip(begins[: rank - 1], ends, strides, strict=False)):
        is_single, is_from_start, is_to_end = (
            node.attr(f"{name}_mask").i >> axis & 1 for name in ("shrink_axis", "begin", "end")
        )
        begin = 0 if is_from_start and not is_single else begin
        if stride == 1 and begin == 0 and (is_single or (end == 1 and not is_to_end)):
            pick[axis - rank] = _FIRST
        elif stride == 1 and begin == -1 and (is_single or is_to_end):
            pick[axis - rank] = _LAST
    return pick


def _skipped_pixels(node: Node, editor: Editor) -> Pick:
    if node.op != "Conv2D" or not takes_channels_last(node) or node.attr("padding").s == b"EXPLICIT":
        return {}
    _, down, across, _ = node.attr("strides").list.i
    if (editor.shapes.of(node.inputs[1]) or ())[:2] != (1, 1) or down == across == 1 or not editor.is_plain(node):
        return {}
    return {_HEIGHT: slice(None, None, down), _WIDTH: slice(None, None, across)}


@dataclass(frozen=True)
class _Step:
    """Some ops that can compute the picked positions of their result from the same positions of some operands."""

    nodes: list[Node]
    operands: list[Use]
    rebuild: Callable[[list[Value]], Value]  # Takes those operands, narrowed.


class _Narrowing:
    """Finds the ops whose results are read only at the picked positions, and repeats them on just those."""

    def __init__(self, editor: Editor, known: Known, pick: Pick) -> None:
        self._editor, self._known, self._shapes, self._pick = editor, known, editor.shapes, pick
        self._steps: dict[Value, _Step] = {}  # Readers first.
        self._narrow_uses: set[Use] = set()
        self._replaced: set[Node] = set()

    def run(self, readers: list[Use]) -> list[Node]:
        """Give these readers the narrowed tensor, if that spares a matmul some work. Return the new matmuls."""
        start = readers[0].value
        self._find_steps(readers)
        if not any(node.op in ops.MATMULS for node in self._replaced):
            return []
        narrowed: dict[Value, Value] = {}
        for value, step in reversed(self._steps.items()):
            for operand in dict.fromkeys(use.value for use in step.operands if use.value not in narrowed):
                narrowed[operand] = self._picked(operand)
            narrowed[value] = step.rebuild([narrowed[use.value] for use in step.operands])
        for reader, position in readers:
            self._editor.set_input(reader, position, narrowed[start])
        return [value.node for value in narrowed.values() if value.node.op in ops.MATMULS]

    def _find_steps(self, readers: list[Use]) -> None:
        self._narrow_uses.update(readers)
        if not self._step(readers[0].value):
            return  # Spares sorting the graph.
        order = topological_order(readers[0].node.graph)
        position = {node: i for i, node in enumerate(order)}
        waiting = [-position[readers[0].value.node]]
        while waiting:
            node = order[-heapq.heappop(waiting)]
            if node not in self._replaced and (step := self._step(node.output)):
                self._replaced.update(step.nodes)
                inner = (use for each in step.nodes[:-1] for use in each.output.uses if use.node not in step.nodes)
                if not all(map(self._is_spare, inner)) or not all(map(self._is_narrow, node.output.uses)):
                    self._replaced.difference_update(step.nodes)
                    continue
                self._steps[node.output] = step
                self._narrow_uses.update(step.operands)
                for use in step.operands:
                    heapq.heappush(waiting, -position[use.value.node])

    def _is_narrow(self, use: Use) -> bool:
        return use in self._narrow_uses or self._is_spare(use)

    def _is_spare(self, use: Use) -> bool:
        """Return whether no run needs this use, or only the old reshapes do, for their sizes."""
        node = use.node
        if node in self._editor.retired or (node in self._replaced and node.op == "Reshape" and use.position == 1):
            return True
        is_sizes = node.op != RESULT and bool(node.outputs) and all(v.dtype in WIDE_INTEGERS for v in node.outputs)
        is_free = is_sizes and self._editor.is_plain(node) and not self._editor.is_named(node)
        return is_free and all(self._is_spare(later) for value in node.outputs for later in value.uses)

    def _step(self, value: Value) -> _Step | None:
        node, editor = value.node, self._editor
        if len(node.outputs) != 1 or not editor.is_plain(node) or editor.is_named(node) or not self._own_pick(value):
            return None
        if any(operand.port.is_ref or self._shapes.of(operand) is None for operand in node.inputs):
            return None
        if node.op == "Reshape":
            return self._dense(node)
        if node.op == "Conv2D":
            return self._convolution(node)
        if not self._is_by_position(node):
            return None
        count = len(node.inputs) if node.op in ops.ELEMENTWISE else 1
        operands = [use for use in list(node.reads())[:count] if self._own_pick(use.value)]

        def rebuild(narrowed: list[Value]) -> Value:
            given = dict(zip(operands, narrowed, strict=True))
            return copy_with(node, [given.get(use, use.value) for use in node.reads()], self._narrow_shape(value))

        return _Step([node], operands, rebuild)

    def _is_by_position(self, node: Node) -> bool:
        """Return whether the op mixes nothing along any axis but the last."""
        if node.op in ("Mean", "Sum", "Max"):
            last = (self._shapes.rank(node.output) or 0) - 1
            return node.attr("keep_dims").b and self._known.integers(node.inputs[1]) in ([-1], [last])
        if node.op in ("BatchMatMul", "BatchMatMulV2"):
            return self._shapes.rank(node.inputs[1]) == 2 and not node.attr("adj_x").b
        if node.op == "BiasAdd":
            return takes_channels_last(node)
        return node.op in ops.ELEMENTWISE or node.op in COPIES or node.op in ("StopGradient", "Softmax")

    def _dense(self, end: Node) -> _Step | None:
        if not (dense := dense_ending_at(end, self._editor)):
            return None
        shape, width = self._narrow_shape(dense.x), (self._shapes.of(end.output) or (0,))[-1]

        def rebuild(narrowed: list[Value]) -> Value:
            builder = Builder.beside(end)
            value = as_rows(builder, narrowed[0], shape[-1])
            for node in dense.nodes[1:-1]:
                value = copy_with(node, [value, node.inputs[1]], (-1, width))
            return with_leading_axes(builder, value, (width,), narrowed[0], shape)

        return _Step(dense.nodes, [Use(dense.flatten, 0)], rebuild)

    def _convolution(self, node: Node) -> _Step | None:
        """Return the step of a convolution, which needs all of its input, but can take the stride itself."""
        strides = [self._pick.get(axis, _FIRST).step for axis in (_HEIGHT, _WIDTH)]
        window = (self._shapes.of(node.inputs[1]) or ())[:2]
        is_dense = {*node.attr("strides").list.i, *node.attr("dilations").list.i} == {1}
        if None in strides or -1 in window or not is_dense or not takes_channels_last(node):
            return None

        def rebuild(_: list[Value]) -> Value:
            value = copy_with(node, node.inputs, self._narrow_shape(node.output))
            attrs = value.node.proto.attr
            attrs["strides"].list.i[:] = [1, *strides, 1]
            if node.attr("padding").s == b"SAME" and window != (1, 1):  # With a stride, SAME would pad otherwise.
                sides = [amount for size in window for amount in ((size - 1) // 2, size // 2)]
                attrs["padding"].s = b"EXPLICIT"
                attrs["explicit_paddings"].list.i[:] = [0, 0, *sides, 0, 0]
            return value

        return _Step([node], [], rebuild)

    def _own_pick(self, value: Value) -> Pick:
        """Return the pick along those axes that the tensor has, and that may be longer than 1."""
        shape = self._shapes.of(value) or ()
        return {axis: kept for axis, kept in self._pick.items() if len(shape) >= -axis and shape[axis] != 1}

    def _narrow_shape(self, value: Value) -> Shape:
        shape = list(self._shapes.of(value) or ())
        for axis, kept in self._own_pick(value).items():
            shape[axis] = len(range(shape[axis])[kept]) if shape[axis] >= 0 else -1
        return tuple(shape)

    def _picked(self, value: Value) -> Value:
        builder, shape, pick = Builder.beside(value.node), self._narrow_shape(value), self._own_pick(value)
        kept = [pick.get(axis, slice(None)) for axis in range(-len(shape), 0)]
        strides = [each.step or 1 for each in kept]
        if len(shape) == 4 and max(strides) > 1 and value.dtype == FLOAT32:  # Many times as fast as a slice.
            picked = builder.value("AvgPool", value, ksize=[1] * 4, strides=strides, padding="VALID")
        else:
            lists = [each.start or 0 for each in kept], [each.stop or 0 for each in kept], strides
            open_ends = sum(1 << axis for axis, each in enumerate(kept) if each.stop is None)
            bounds = (builder.constant(numbers, INT32) for numbers in lists)
            picked = builder.value("StridedSlice", value, *bounds, end_mask=open_ends)
        return state_shape(picked, shape)
