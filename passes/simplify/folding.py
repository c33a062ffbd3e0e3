"""Folding what follows a matmul, such as a batch norm or a constant factor, into its kernel and one bias."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, replace

import numpy as np

from mprewrite import ops
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.dtypes import FLOAT32, Array
from mprewrite.ir.graph import Node, Use, Value
from mprewrite.ops.families import AFFINE
from mprewrite.passes.simplify.editor import ADDS, COPIES, Editor, divided_by, other_input
from mprewrite.passes.simplify.known import Known
from mprewrite.passes.simplify.layers import RESHAPES, Layer, copy_onto, find_layers
from mprewrite.passes.simplify.settings import has_scalar_variable, is_norm_factor
from mprewrite.passes.simplify.weights import Weights

_BATCH_NORMS = frozenset({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"})
_MOVES = RESHAPES | COPIES | {"Transpose", "BatchToSpaceND"}  # The last one ends a dilated convolution.
# A kernel whose elements leave this range would lose digits in float16, or overflow there.
_SMALLEST_TYPICAL, _LARGEST = 2.0**-12, 2.0**12
_MOST_GAIN, _MOST_GAIN_OF_A_NORM = 32, 256


class _Taken(enum.IntEnum):
    """What the variables are that a tail has met so far. Any that are no bias and no part of a norm are settings."""

    NOTHING = enum.auto()
    BIAS = enum.auto()
    SETTINGS = enum.auto()  # Unless a norm's divisor follows: then they were its mean and gain.
    DIVISOR = enum.auto()
    GAIN = enum.auto()
    WHOLE_NORM = enum.auto()


@dataclass(frozen=True)
class _Tail:
    """The ops after a layer. Apart from moving its result, together they compute `result * scale + shift`."""

    layer: Layer
    scale: Array
    shift: Array
    steps: tuple[Node, ...] = ()
    operands: tuple[Value, ...] = field(default=())  # The known tensors that went into the scale and the shift.
    keeps_features_last: bool = True
    taken: _Taken = _Taken.NOTHING

    @property
    def end(self) -> Value:
        return self.steps[-1].output if self.steps else self.layer.node.output

    @property
    def scales(self) -> bool:
        return bool(np.any(self.scale != 1))

    @property
    def saves_work(self) -> bool:
        return self.scales or sum(step.op not in _MOVES for step in self.steps) > 1


class _Folder:
    def __init__(self, editor: Editor, known: Known, weights: Weights) -> None:
        self._editor, self._known, self._weights = editor, known, weights

    def run(self) -> None:
        weights = self._weights
        tails = {
            weight: [self._tail(layer) for layer in layers]
            for weight, layers in find_layers(self._editor, weights).items()
        }
        wanted = [weight for weight, found in tails.items() if all(tail.saves_work for tail in found)]
        for weight, kernel in weights.arrays(wanted):
            first, *others = (self._factor(tail) for tail in tails[weight])
            # Every function that applies the weight must want the same of it.
            if not all(np.array_equal(first, other) for other in others) or not suits_half(kernel, first):
                continue
            if not _keeps_gain_moderate(tails[weight][0], kernel):
                continue
            is_public = any(tail.layer.node.is_public for tail in tails[weight])
            if np.all(first != 0) or (not is_public and weights.can_scale(weight, first)):
                for tail in tails[weight]:
                    self._rebuild(tail)
                if tails[weight][0].scales:
                    self._scale(tails[weight], first)

    def _factor(self, tail: _Tail) -> Array:
        layer = tail.layer
        return layer.in_shape(layer.along_kernel(tail.scale), self._weights.shape(layer.weight))

    def _tail(self, layer: Layer) -> _Tail:
        """Follow the layer's result for as long as one op at a time scales, shifts or moves it."""
        tail = best = _Tail(layer, np.ones(layer.features), np.zeros(layer.features))
        while (use := self._editor.sole_reader(tail.end)) and (longer := self._through(use, tail)):
            tail = replace(longer, steps=(*tail.steps, use.node))
            if not (np.isfinite(tail.scale).all() and np.isfinite(tail.shift).all()):
                break
            # A negation stays in the graph, where the hazard rules can see that two layers are subtracted.
            if use.node.op not in _MOVES and not np.all(tail.scale < 0) and self._may_take_variables(tail):
                best = tail
        return best

    def _may_take_variables(self, tail: _Tail) -> bool:
        """Return whether the tail's variables are worth giving up. A bias is if its kernel changes too."""
        if tail.taken is _Taken.BIAS:
            return tail.scales or tail.layer.weight in self._weights.changed
        return tail.taken is not _Taken.SETTINGS

    def _taken_with(self, use: Use, taken: _Taken) -> _Taken | None:
        """Return what a tail has taken once it includes this step, or None if the step applies a setting to a norm."""
        operand, is_factor = other_input(use), use.node.op in ("Mul", "RealDiv")
        if not self._known.variables_behind(operand):
            return taken
        if is_factor and is_norm_factor(operand, self._known):
            return _Taken.DIVISOR
        if taken < _Taken.DIVISOR:
            is_bias = taken is _Taken.NOTHING and use.node.op in (*ADDS, "BiasAdd")
            return _Taken.BIAS if is_bias else _Taken.SETTINGS
        after = _Taken.GAIN if is_factor else _Taken.WHOLE_NORM
        return after if after > taken else None

    def _through(self, use: Use, tail: _Tail) -> _Tail | None:
        node = use.node
        if node.op in _MOVES:
            return replace(tail, keeps_features_last=tail.keeps_features_last and self._keeps_last_axes(node, tail))
        if node.op in _BATCH_NORMS:
            return self._normalized(node, tail) if use.position == 0 else None
        if node.op == "Neg":
            return replace(tail, scale=-tail.scale, shift=-tail.shift)
        if node.op not in AFFINE or (node.op == "BiasAdd" and not takes_channels_last(node)):
            return None
        amount = self._per_feature(other_input(use), tail)
        if amount is None or (use.position == 1 and node.op in ("BiasAdd", "RealDiv")):
            return None
        if (taken := self._taken_with(use, tail.taken)) is None:
            return None
        tail = replace(tail, operands=(*tail.operands, other_input(use)), taken=taken)
        if node.op == "Sub" and use.position == 1:
            return replace(tail, scale=-tail.scale, shift=amount - tail.shift)
        if node.op not in ("Mul", "RealDiv"):
            return replace(tail, shift=tail.shift - amount if node.op == "Sub" else tail.shift + amount)
        with np.errstate(all="ignore"):
            factor = amount if node.op == "Mul" else 1 / amount
            return replace(tail, scale=tail.scale * factor, shift=tail.shift * factor)

    def _keeps_last_axes(self, move: Node, tail: _Tail) -> bool:
        features, shape = tail.layer.features, self._editor.shapes.of(move.output)
        if move.op == "BatchToSpaceND":
            blocks, rank = self._known.integers(move.inputs[1]), self._editor.shapes.rank(move.inputs[0])
            return blocks is not None and len(blocks) + len(features) < (rank or len(tail.layer.kernel_shape))
        if move.op == "Transpose":
            order = self._known.integers(move.inputs[1]) or []
            return order[-len(features) :] == list(range(len(order)))[-len(features) :] and bool(order)
        return move.op in COPIES or (shape is not None and shape[-len(features) :] == features)

    def _per_feature(self, value: Value, tail: _Tail) -> Array | None:
        """Return a known operand as one number for each feature, if that is all that it holds."""
        array, features = self._known.of(value), tail.layer.features
        if array is None or array.ndim > (self._editor.shapes.rank(tail.end) or len(features)):
            return None
        if has_scalar_variable(value, self._known, math.prod(features)):
            return None
        if array.size == 1:
            return np.full(features, array.item(), np.float64)
        last = array.shape[-len(features) :]
        fits = all(size in (1, full) for size, full in zip(last[::-1], features[::-1], strict=False))
        if not (tail.keeps_features_last and fits and np.prod(last) == array.size):
            return None
        return np.broadcast_to(array.reshape(last), features).astype(np.float64)

    def _normalized(self, norm: Node, tail: _Tail) -> _Tail | None:
        gamma, beta, mean, variance = (self._per_feature(value, tail) for value in norm.inputs[1:])
        if gamma is None or beta is None or mean is None or variance is None:
            return None
        is_fetched = any(
            value.node is norm and value.index
            for program in self._editor.model.programs
            for value in program.fetched_values()
        )
        if (
            norm.attr("is_training").b
            or not takes_channels_last(norm)
            or is_fetched
            or any(v.uses for v in norm.outputs[1:])
        ):
            return None
        with np.errstate(all="ignore"):
            factor = gamma / np.sqrt(variance + norm.attr("epsilon").f)
            scale, shift = tail.scale * factor, (tail.shift - mean) * factor + beta
        operands = (*tail.operands, *norm.inputs[1:])
        return replace(tail, scale=scale, shift=shift, operands=operands, taken=_Taken.WHOLE_NORM)

    def _rebuild(self, tail: _Tail) -> None:
        """Put one bias straight after the layer, and then the tail's moves."""
        node = tail.layer.node
        value, builder = node.output, Builder.beside(node)
        if np.any(tail.shift):
            is_vector = tail.shift.ndim == 1 and (node.op != "Einsum" or (self._editor.shapes.rank(value) or 0) > 1)
            added = builder.value("BiasAdd" if is_vector else "AddV2", value, builder.constant(tail.shift, FLOAT32))
            value = state_shape(added, node.output.shape)
        for step in tail.steps:
            if step.op in _MOVES - COPIES:
                value = copy_onto(step, value)
            step.output.replace_uses(value, lambda use: use.node.op in ops.SHAPE_READERS)
        for operand in tail.operands:
            self._known.take(operand)
        # Retired nodes that read the layer itself get its old result back, and those that read the tail must not.
        self._editor.replace(tail.end, builder.value("Identity", value) if value is node.output else value)

    def _scale(self, tails: list[_Tail], factor: Array) -> None:
        is_norm = any(step.op in _BATCH_NORMS for step in tails[0].steps) or len(np.unique(factor)) > 1
        self._weights.scale(
            tails[0].layer.weight, factor, "a factor for each feature" if is_norm else "a constant factor"
        )
        for tail in tails:
            layer = tail.layer
            self._editor.change_meaning(layer.node.output, divided_by(tail.scale))
        restore_views(
            [tail.layer for tail in tails],
            [tail.layer.along_kernel(tail.scale) for tail in tails],
            self._editor,
        )


def fold_into_layers(editor: Editor, known: Known, weights: Weights) -> None:
    """Fold each layer's batch norm, factors and offsets into its kernel and one bias."""
    _Folder(editor, known, weights).run()


def restore_views(layers: list[Layer], factors: list[Array], editor: Editor) -> None:
    """Keep the meaning of the named tensors between a weight and its layers, whose kernels took these factors."""
    views = {
        view: layer.in_shape(factor, editor.shapes.of(view.output) or ())
        for layer, factor in zip(layers, factors, strict=True)
        for view in layer.views
    }
    for view, factor in views.items():
        editor.change_meaning(view.output, divided_by(factor))


def _keeps_gain_moderate(tail: _Tail, kernel: Array) -> bool:
    """Return whether the layer's result stays near the size of its operand, as the hazard rules take it to."""
    layer = tail.layer
    others = tuple(axis for axis in range(len(layer.kernel_shape)) if axis not in layer.axes)
    before = np.sqrt(np.square(kernel.reshape(layer.kernel_shape)).sum(others, keepdims=True, dtype=np.float64))
    after = before * np.abs(layer.along_kernel(tail.scale))
    # A batch norm has a large factor for a feature that hardly varies, and a small one behind raw pixels.
    limit = _MOST_GAIN if len(np.unique(tail.scale)) == 1 else _MOST_GAIN_OF_A_NORM
    return bool(after.max() <= max(limit, before.max()) and np.median(after) >= min(1 / limit, np.median(before)))


def suits_half(kernel: Array, factor: Array) -> bool:
    """Return whether the scaled kernel fits float16 about as well as the kernel did."""
    sizes = np.abs(kernel)
    largest, typical = sizes.max(), sizes.mean()
    with np.errstate(all="ignore"):
        sizes *= np.abs(factor).astype(np.float32)  # In place, as allocating takes longer than computing.
    return bool(sizes.max() <= max(_LARGEST, largest) and sizes.mean() >= min(_SMALLEST_TYPICAL, typical))
