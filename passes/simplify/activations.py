"""Spelling GELU with the fewest ops, and with those that runtimes have fast kernels for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mprewrite.analysis.marks import SATURATING_ATTR
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.idioms.gelus import ERF_SLOPE, ROUGHLY, TANH_SLOPE, Gelu, gelus_at
from mprewrite.idioms.view import Kind
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Value
from mprewrite.ops.families import FUSED_WITH_A_MATMUL, SHORTEST_GELU
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.repair.widen import widen_model
from mprewrite.passes.simplify.editor import Editor
from mprewrite.passes.simplify.known import Known
from mprewrite.passes.simplify.layers import copy_with, moves_after, repeat_moves
from mprewrite.passes.simplify.view import TensorFlowView
from mprewrite.passes.simplify.weights import Weights

_GROUPED_ATTR = "_grappler_ArithmeticOptimizer_MinimizeBroadcasts"  # Grappler does not regroup a product that has it.
_ROUNDING = 2**-8  # The most by which bfloat16, the coarser format, changes a number.


def respell_gelus(editor: Editor, known: Known) -> None:
    """Give every GELU one spelling, with the constants that it has.

    Before: 0.5 * x * erfc(-x / sqrt(2))                   h / 2 * (1 + tanh(a * (h + b * h**3)))
    After:  (x * 0.5) * (erf(x * sqrt(0.5)) + 1)           h * sigmoid(h * (h * h * 2ab + 2a))
    """
    for gelu in _gelus(editor, known, Kind.ERF, Kind.ERFC, Kind.TANH, Kind.SIGMOID):
        if gelu.cubic:
            editor.replace(gelu.end, _with_sigmoid(gelu))
        elif sorted(value.node.op for value in gelu.inner) != SHORTEST_GELU:
            editor.replace(gelu.end, _with_erf(gelu, gelu.stretch * ERF_SLOPE))


def fuse_activations(editor: Editor, known: Known) -> None:
    """Put each activation straight after its matmul, in the spelling that oneDNN makes a part of the matmul.

    Before: gelu(reshape(x @ w + b))
    After:  reshape(gelu(x @ w + b))
    """
    layers = {}  # For the last of the reshapes after each layer, the layer's result and those reshapes.
    for matmul in editor.nodes({"MatMul"}):
        use = editor.sole_reader(matmul.output)
        result = use.node.output if use and use.node.op == "BiasAdd" else matmul.output
        moves = moves_after(result, editor)
        layers[editor.source(moves[-1].output if moves else result)] = result, moves
    for gelu in _gelus(editor, known, Kind.ERF, Kind.TANH, Kind.SIGMOID):
        result, moves = layers.get(x := editor.source(gelu.x), (x, []))
        if moves or (gelu.cubic and x in layers):
            flat = replace(gelu, x=result)
            spelled = _with_tanh(flat) if gelu.cubic else _with_erf(flat, gelu.stretch * ERF_SLOPE)
            editor.replace(gelu.end, repeat_moves(state_shape(spelled, result.shape), moves))
    for activation in editor.nodes(FUSED_WITH_A_MATMUL):
        result, moves = layers.get(x := editor.source(activation.inputs[0]), (x, []))
        if moves and editor.sole_reader(moves[-1].output):
            spelled = copy_with(activation, [result], result.shape)
            editor.replace(activation.output, repeat_moves(spelled, moves))


@named_pass("restore-gelus")
def restore_gelus(context: Context) -> bool:
    """Give each exact GELU back the constant that half had rounded, so that TFLite's converter finds it.

    Before: (0.5 * x) * erfc(x * -0.70703125)
    After:  (x * 0.5) * (erf(x * sqrt(0.5)) + 1)
    """
    if context.options.dtype != "float32" or widen_model.name not in context.edited_by:
        return False
    editor = Editor(context)
    for gelu in _gelus(editor, Known(editor, Weights(editor, may_change=False)), Kind.ERF, Kind.ERFC):
        if abs(gelu.stretch - 1) <= _ROUNDING:
            editor.replace(gelu.end, _with_erf(gelu, ERF_SLOPE))
    editor.finish()
    return editor.edits > 0


def _gelus(editor: Editor, known: Known, *calls: Kind) -> Iterator[Gelu[Value]]:
    """Yield each GELU that needs no factor before or after it, with the fewest ops that make it up."""
    view = TensorFlowView(editor, known)
    for call in view.steps(*calls):
        for gelu in gelus_at(view, call):
            if abs(gelu.stretch - 1) <= ROUGHLY and gelu.is_one(gelu.scale * gelu.stretch):
                yield gelu
                break


def _with_erf(gelu: Gelu[Value], slope: float) -> Value:
    """TFLite has no Erf, and finds a GELU only with the factors in this order. Grappler takes them in any."""
    builder, x = Builder.beside(gelu.end.node), gelu.x
    erf = builder.value("Erf", builder.value("Mul", x, builder.constant(slope, FLOAT32)))
    gate = builder.value("AddV2", erf, builder.constant(1, FLOAT32))
    return builder.value("Mul", builder.value("Mul", x, builder.constant(0.5, FLOAT32)), gate)


def _with_sigmoid(gelu: Gelu[Value]) -> Value:
    """This needs no Pow, and loses no digits where the tanh nears -1."""
    builder, x, (linear, cubic) = Builder.beside(gelu.end.node), gelu.x, gelu.sigmoid_terms

    def step(op: str, first: Value, second: Value) -> Value:
        return builder.value(op, first, second, **{SATURATING_ATTR: True})

    squares = step("Mul", step("Mul", x, x), builder.constant(cubic, FLOAT32))
    slope = step("AddV2", squares, builder.constant(linear, FLOAT32))
    return builder.value("Mul", x, builder.value("Sigmoid", step("Mul", x, slope)))


def _with_tanh(gelu: Gelu[Value]) -> Value:
    """Grappler finds the tanh form only with its products grouped like this."""
    builder, x = Builder.beside(gelu.end.node), gelu.x

    def step(op: str, *operands: Value | float, saturates: bool = True) -> Value:
        values = (each if isinstance(each, Value) else builder.constant(each, FLOAT32) for each in operands)
        marks = [_GROUPED_ATTR, SATURATING_ATTR] if saturates else [_GROUPED_ATTR]
        return builder.value(op, *values, **dict.fromkeys(marks, True))

    cube = step("Mul", step("Mul", gelu.cubic * gelu.stretch**2, x), step("Square", x))
    tanh = builder.value("Tanh", step("Mul", step("AddV2", x, cube), TANH_SLOPE * gelu.stretch))
    gate = step("Mul", step("AddV2", tanh, 1.0, saturates=False), 0.5, saturates=False)
    return step("Mul", gate, x, saturates=False)
