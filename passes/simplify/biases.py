"""Spelling a bias as runtimes fuse it: a BiasAdd, straight after its matmul."""

from __future__ import annotations

import math

from mprewrite import ops
from mprewrite.analysis.shapes import Shapes
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.dtypes import INT32
from mprewrite.ir.graph import Value
from mprewrite.ops.families import FUSING_A_BIAS
from mprewrite.passes.simplify.editor import ADDS, COPIES, Editor, other_input
from mprewrite.passes.simplify.layers import RESHAPES, moves_after, repeat_moves


def move_biases(editor: Editor) -> None:
    """Add each bias before its matmul's result is reshaped, and with the op that is meant for biases."""
    editor.settle()
    for matmul in editor.nodes(FUSING_A_BIAS):
        moves = moves_after(matmul.output, editor)
        value = moves[-1].output if moves else matmul.output
        use = editor.sole_reader(value)
        if not use or len(use.node.inputs) != 2 or (matmul.op != "MatMul" and not takes_channels_last(matmul)):
            continue
        add = use.node
        is_late_bias = add.op == "BiasAdd" and use.position == 0 and takes_channels_last(add) and bool(moves)
        if add.op in ADDS or is_late_bias:
            bias = other_input(use)
            if _is_bias(bias, matmul.output, value, editor.shapes) and _is_stored(bias) and not bias.port.is_ref:
                total = Builder.beside(add).value("BiasAdd", matmul.output, as_vector(bias, editor.shapes))
                editor.replace(add.output, repeat_moves(state_shape(total, matmul.output.shape), moves))


def _is_bias(bias: Value, product: Value, moved: Value, shapes: Shapes) -> bool:
    return is_per_feature(bias, moved, shapes) and (shapes.of(product) or ())[-1:] == (shapes.of(moved) or ())[-1:]


def is_per_feature(vector: Value, data: Value, shapes: Shapes) -> bool:
    """Return whether a tensor holds one number for each element of the data's last axis, and adds no axis to it."""
    own, full = shapes.of(vector), shapes.of(data)
    if not own or not full or len(own) > len(full):
        return False
    return full[-1] == own[-1] == math.prod(own) > 1 and -1 not in own


def _is_stored(value: Value) -> bool:
    """Return whether the tensor is a constant or a variable's value, and so cannot depend on the matmul."""
    while value.node.op in RESHAPES | COPIES and all(other.node.op == "Const" for other in value.node.inputs[1:]):
        value = value.node.inputs[0]
    return value.node.op in ("Const", "ReadVariableOp", *ops.VARIABLES) and not value.node.controls


def as_vector(bias: Value, shapes: Shapes) -> Value:
    while shapes.rank(bias) != 1 and bias.node.op in RESHAPES | COPIES and not bias.node.inputs[0].port.is_ref:
        bias = bias.node.inputs[0]
    if shapes.rank(bias) == 1:
        return bias
    builder = Builder.beside(bias.node)
    return builder.value("Reshape", bias, builder.constant([-1], INT32))
