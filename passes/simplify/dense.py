"""Dense layers on tensors with more than two axes: reshaped to a matrix, multiplied, and reshaped back."""

from __future__ import annotations

from dataclasses import dataclass

from mprewrite.analysis.shape_arithmetic import Unknown
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.edit.einsums import spell_as_matmul
from mprewrite.ir.dtypes import INT32
from mprewrite.ir.einsums import equation_of
from mprewrite.ir.graph import Node, Shape, Value
from mprewrite.passes.simplify.editor import Editor
from mprewrite.passes.simplify.layers import copy_with


@dataclass(frozen=True)
class Dense:
    """`end` is `x @ kernel + bias`, and has x's leading axes."""

    x: Value
    flatten: Node
    matmul: Node
    bias_add: Node | None
    end: Node

    @property
    def nodes(self) -> list[Node]:
        return [self.flatten, self.matmul, *([self.bias_add] if self.bias_add else []), self.end]


def dense_ending_at(end: Node, editor: Editor) -> Dense | None:
    """Return the layer whose last op is this Reshape, if nothing else reads the tensors inside it."""
    bias_add = editor.producer(end.inputs[0], "BiasAdd")
    matmul = editor.producer((bias_add or end).inputs[0], "MatMul")
    flatten = editor.producer(matmul.inputs[0], "Reshape") if matmul and not matmul.attr("transpose_a").b else None
    if not matmul or not flatten:
        return None
    dense, shapes = Dense(flatten.inputs[0], flatten, matmul, bias_add, end), editor.shapes
    before, rows, product, after = (shapes.of(v) for v in (dense.x, flatten.output, matmul.output, end.output))
    if not (before and rows and product and after and len(before) == len(after)):
        return None
    is_private = all(editor.sole_reader(node.output) for node in dense.nodes[:-1])
    keeps_rows = before[-1] == rows[-1] > 0 and product[-1] == after[-1] > 0
    return dense if is_private and keeps_rows and _keeps_leading_axes(dense, before, after, editor) else None


def _keeps_leading_axes(dense: Dense, before: Shape, after: Shape, editor: Editor) -> bool:
    """Return whether all leading sizes but one are the same. The rows are as many, so that one is too."""
    wanted = editor.shapes.facts(dense.end.inputs[1]).elements or after
    sources = {dense.x, editor.source(dense.x)}
    doubtful = [
        axis
        for axis, size in enumerate(before[:-1])
        if not (size == after[axis] > 0 or wanted[axis] in [Unknown(1, ((x, axis),)) for x in sources])
    ]
    return len(doubtful) <= 1


def as_rows(builder: Builder, x: Value, width: int) -> Value:
    """Return a tensor as a matrix with rows of this width."""
    return state_shape(builder.value("Reshape", x, builder.constant([-1, width], INT32)), (-1, width))


def with_leading_axes(
    builder: Builder, rows: Value, features: Shape, x: Value, shape: Shape, stacked: int = 0
) -> Value:
    """Reshape a matrix, or a stack of so many, to the leading axes of x, whose shape is given, and the features."""
    ahead = (stacked,) if stacked else ()
    wanted = (*ahead, *shape[:-1], *features)
    if wanted.count(-1) <= 1 and 0 not in wanted:
        sizes = builder.constant(wanted, INT32)
    else:
        bounds = (builder.constant([number], INT32) for number in (0, -1, 1))
        parts = [builder.value("StridedSlice", builder.value("Shape", x), *bounds), builder.constant(features, INT32)]
        parts[:0] = [builder.constant(ahead, INT32)] if ahead else []
        sizes = builder.value("ConcatV2", parts, builder.constant(0, INT32))
    return state_shape(builder.value("Reshape", rows, sizes), wanted)


def flatten_matmuls(editor: Editor) -> None:
    """Apply each matrix with a plain MatMul, the only kind that oneDNN fuses with a bias and an activation.

    Before: BatchMatMul(x, w)                         Einsum(x, w), abc,cd->abd
    After:  Reshape(MatMul(Reshape(x), w))
    """
    for node in editor.nodes({"BatchMatMul", "BatchMatMulV2"}):
        x, is_flipped = node.inputs[0], node.attr("adj_y").b
        shape, stack = map(editor.shapes.of, node.inputs)
        if not shape or not stack or len(stack) > len(shape) or set(stack[:-2]) - {1} or min(stack) < 1:
            continue
        if node.attr("adj_x").b or x.port.is_ref:
            continue
        builder, (depth, width) = Builder.beside(node), stack[-2:][:: -1 if is_flipped else 1]
        kernel = _as_matrix(builder, node.inputs[1], stack, editor)
        matmul = copy_with(node, [as_rows(builder, x, depth), kernel], (-1, width)).node
        matmul.become("MatMul", keep=("T",))
        matmul.proto.attr["transpose_b"].b = is_flipped
        editor.replace(node.output, with_leading_axes(builder, matmul.output, (width,), x, shape))
    for node in editor.nodes({"Einsum"}):
        if (equation := equation_of(node)).is_matrix_product and not equation.batch:
            spell_as_matmul(node, Builder.beside(node))
            editor.edits += 1


def _as_matrix(builder: Builder, kernel: Value, shape: Shape, editor: Editor) -> Value:
    """Return a stack of one matrix as that matrix."""
    if (stacking := editor.producer(kernel, "Pack", "ExpandDims")) and editor.shapes.of(stacking.inputs[0]) == shape[
        -2:
    ]:
        return stacking.inputs[0]
    return kernel if len(shape) == 2 else as_rows(builder, kernel, shape[-1])
