"""Dropping ops that change nothing, and ops whose work a matmul's own settings can do."""

from __future__ import annotations

import numpy as np

from mprewrite.analysis.shapes import Shapes, fits_within
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.graph import Node, Value
from mprewrite.passes.simplify.editor import ADDS, Editor, either_way
from mprewrite.passes.simplify.known import Known

_NEUTRAL = {"Mul": 1.0, "RealDiv": 1.0, "Add": 0.0, "AddV2": 0.0, "Sub": 0.0}
_FLIP_FLAGS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMul": ("adj_x", "adj_y"),
    "BatchMatMulV2": ("adj_x", "adj_y"),
}


def drop_idle_ops(editor: Editor, known: Known) -> None:
    """Bypass each op whose result is its operand, such as a product with 1 or a transpose that moves no axis."""
    for node in editor.nodes({*_NEUTRAL, "Transpose", "Reshape", "Pad"}):
        if operand := _unchanged_operand(node, known, editor.shapes):
            editor.replace(node.output, operand)
    for softmax in editor.nodes({"Softmax"}):
        # Libraries add 1e-9 or so ahead of a softmax, which no shift of all its inputs can change.
        if (shift := editor.producer(softmax.inputs[0], *ADDS)) and not _is_ref(shift):
            for scores, amount in either_way(shift):
                if (number := known.number(amount)) is not None and abs(number) < 1 and editor.shapes.rank(scores):
                    editor.set_input(softmax, 0, scores)
                    break


def _is_ref(node: Node) -> bool:
    return any(value.port.is_ref for value in node.inputs)


def _unchanged_operand(node: Node, known: Known, shapes: Shapes) -> Value | None:
    operand = node.inputs[0]
    if _is_ref(node):  # Its result is a snapshot, which a later write does not change.
        return None
    if node.op in _NEUTRAL:
        orders = list(either_way(node))
        for operand, other in orders[:1] if node.op in ("Sub", "RealDiv") else orders:
            array = known.of(other)
            is_neutral = array is not None and np.all(array == _NEUTRAL[node.op])
            if is_neutral and array is not None and (not array.shape or fits_within(array.shape, shapes.of(operand))):
                return operand
        return None
    if (setting := known.integers(node.inputs[1])) is None:
        return None
    if node.op == "Reshape":
        return operand if -1 not in setting and shapes.of(operand) == tuple(setting) else None
    return operand if setting == ([0] * len(setting) if node.op == "Pad" else list(range(len(setting)))) else None


def absorb_transposes(editor: Editor, known: Known) -> None:
    """Let a matmul flip its own operand, which costs nothing, instead of reading a transposed copy."""
    for matmul in editor.nodes(_FLIP_FLAGS):
        for position, flag in enumerate(_FLIP_FLAGS[matmul.op]):
            transpose = editor.producer(matmul.inputs[position], "Transpose")
            if not transpose or _is_ref(transpose) or not (order := known.integers(transpose.inputs[1])):
                continue
            if len(order) > 1 and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]:
                matmul.proto.attr[flag].b = not matmul.attr(flag).b
                editor.set_input(matmul, position, transpose.inputs[0])


def absorb_pads(editor: Editor, known: Known) -> None:
    """Let a convolution pad its own input, where the padding is what SAME would add."""
    for convolution in editor.nodes({"Conv2D", "DepthwiseConv2dNative"}):
        pad = editor.producer(convolution.inputs[0], "Pad")
        if not pad or convolution.attr("padding").s != b"VALID" or not takes_channels_last(convolution):
            continue
        amounts, kernel = known.integers(pad.inputs[1]), editor.shapes.of(convolution.inputs[1])
        image = editor.shapes.of(pad.inputs[0]) or (-1,) * 4
        strides, dilations = convolution.attr("strides").list.i, convolution.attr("dilations").list.i
        if not kernel or -1 in kernel or {len(kernel), len(image), len(strides)} != {4} or set(dilations) != {1}:
            continue
        rows, columns = (_same_padding(image[axis], kernel[axis - 1], strides[axis]) for axis in (1, 2))
        if rows and columns and amounts == [0, 0, *rows, *columns, 0, 0] and not _is_ref(pad):
            convolution.proto.attr["padding"].s = b"SAME"
            editor.set_input(convolution, 0, pad.inputs[0])


def _same_padding(size: int, window: int, stride: int) -> tuple[int, int] | None:
    if size < 0 and stride != 1:
        return None
    total = max(window - (size % stride or stride), 0)
    return total // 2, total - total // 2
