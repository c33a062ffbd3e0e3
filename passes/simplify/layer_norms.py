"""Spelling a layer, group or instance norm in its shortest form, which centres the input once."""

from __future__ import annotations

from typing import NamedTuple

from mprewrite.edit.builder import Builder, state_shape
from mprewrite.ir.graph import Node, Value
from mprewrite.passes.simplify.editor import ADDS, Editor, either_way, other_input
from mprewrite.passes.simplify.known import Known


class _Moments(NamedTuple):
    """A tensor, and the node that takes its mean."""

    data: Value
    mean: Node


class _Output(NamedTuple):
    """A norm's last tensor, and what the normalized values are multiplied by and added to."""

    value: Value
    gamma: Value | None
    beta: Value | None


class _Norms:
    def __init__(self, editor: Editor, known: Known) -> None:
        self._editor, self._known = editor, known

    def run(self) -> None:
        editor = self._editor
        for root in editor.nodes({"Rsqrt"}):
            if not (padded := editor.producer(root.inputs[0], *ADDS)):
                continue
            for variance, epsilon in either_way(padded):
                if self._known.number(epsilon) is None or not editor.sole_reader(variance):
                    continue
                if (moments := self._moments(variance)) and (output := self._output(root.output, moments)):
                    editor.replace(
                        output.value, _normalized(Builder.beside(output.value.node), moments, epsilon, output)
                    )
                    break

    def _moments(self, variance: Value) -> _Moments | None:
        """Return what `variance` is the variance of."""
        mean_square = self._editor.producer(self._uncorrected(variance), "Mean")
        square = mean_square and self._editor.producer(mean_square.inputs[0], "Square", "SquaredDifference")
        if not mean_square or not square:
            return None
        difference = self._editor.producer(square.inputs[0], "Sub") if square.op == "Square" else square
        mean = difference and self._editor.producer(self._with_gradient(difference.inputs[1]), "Mean")
        if not difference or not mean or not self._is_same(mean.inputs[0], difference.inputs[0]):
            return None
        is_stable = not mean.inputs[0].port.is_ref
        return _Moments(mean.inputs[0], mean) if is_stable and self._reduce_alike(mean, mean_square) else None

    def _uncorrected(self, variance: Value) -> Value:
        """Take off max(v - mean(x - mean(x))**2, 0), which corrects v only for the rounding of the mean."""
        editor = self._editor
        floor = editor.producer(variance, "Maximum")
        less = floor and self._known.number(floor.inputs[1]) == 0 and editor.producer(floor.inputs[0], "Sub")
        if not less:
            return variance
        mean_square, correction = editor.producer(less.inputs[0], "Mean"), editor.producer(less.inputs[1], "Square")
        square = mean_square and editor.producer(mean_square.inputs[0], "Square")
        residue = correction and editor.producer(correction.inputs[0], "Mean")
        if mean_square and square and residue and self._reduce_alike(residue, mean_square):
            return less.inputs[0] if self._is_same(residue.inputs[0], square.inputs[0]) else variance
        return variance

    def _with_gradient(self, value: Value) -> Value:
        """Look through a StopGradient on the mean. The variance's gradient with respect to the mean is zero anyway."""
        stop = self._editor.producer(value, "StopGradient")
        return stop.inputs[0] if stop else value

    def _is_same(self, first: Value, second: Value) -> bool:
        return self._editor.source(first) is self._editor.source(second)

    def _reduce_alike(self, first: Node, second: Node) -> bool:
        axes = self._known.integers(first.inputs[1])
        keep_axes = first.attr("keep_dims").b and second.attr("keep_dims").b
        return keep_axes and axes is not None and axes == self._known.integers(second.inputs[1])

    def _output(self, inverse: Value, moments: _Moments) -> _Output | None:
        """Follow 1 / deviation to the end of the norm."""
        if found := self._applied(inverse, None, moments):
            return found
        use = self._editor.sole_reader(inverse)
        return self._applied(use.node.output, other_input(use), moments) if use and use.node.op == "Mul" else None

    def _applied(self, factor: Value, gamma: Value | None, moments: _Moments) -> _Output | None:
        """Match `(x - mean) * factor`, or `x * factor + (beta - mean * factor)`."""
        editor, uses = self._editor, self._editor.readers(factor)
        if not all(use.node.op == "Mul" and editor.is_plain(use.node) for use in uses) or editor.is_named(factor.node):
            return None
        if len(uses) == 1:
            centred = editor.producer(other_input(uses[0]), "Sub")
            is_centred = centred and all(map(self._is_same, centred.inputs, (moments.data, moments.mean.output)))
            return _Output(uses[0].node.output, gamma, None) if is_centred else None
        scaled = [use for use in uses if self._is_same(other_input(use), moments.data)]
        if len(uses) != 2 or len(scaled) != 1:
            return None
        total = editor.sole_reader(scaled[0].node.output)
        if not total or total.node.op not in ADDS:
            return None
        product = next(use for use in uses if use != scaled[0])
        is_offset, beta = self._offset(other_input(total), product.node, other_input(product), moments.mean.output)
        return _Output(total.node.output, gamma, beta) if is_offset else None

    def _offset(self, offset: Value, product: Node, multiplied: Value, mean: Value) -> tuple[bool, Value | None]:
        """Return whether `offset` is `beta - mean * factor`, and beta if there is one."""
        editor = self._editor
        if self._is_same(multiplied, mean):
            less = editor.producer(offset, "Sub")
            return (True, less.inputs[0]) if less and self._is_same(less.inputs[1], product.output) else (False, None)
        negated = editor.producer(multiplied, "Neg")
        if not negated or not self._is_same(negated.inputs[0], mean):
            return False, None
        if total := editor.producer(offset, *ADDS):
            return next(((True, b) for a, b in either_way(total) if self._is_same(a, product.output)), (False, None))
        return self._is_same(offset, product.output), None


def _normalized(builder: Builder, moments: _Moments, epsilon: Value, output: _Output) -> Value:
    def like(model: Value, op: str, *inputs: Value, **attrs: bool) -> Value:
        return state_shape(builder.value(op, *inputs, **attrs), model.shape)

    data, mean = moments.data, moments.mean.output
    centred = like(data, "Sub", data, mean)
    variance = like(mean, "Mean", like(data, "Square", centred), moments.mean.inputs[1], keep_dims=True)
    result = like(data, "Mul", centred, like(mean, "Rsqrt", like(mean, "AddV2", variance, epsilon)))
    if output.gamma:
        result = builder.value("Mul", result, output.gamma)
    return builder.value("AddV2", result, output.beta) if output.beta else result


def respell_layer_norms(editor: Editor, known: Known) -> None:
    """Respell each norm as `(x - mean) * rsqrt(mean((x - mean)**2) + epsilon) * gamma + beta`."""
    _Norms(editor, known).run()
