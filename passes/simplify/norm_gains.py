"""Folding a layer norm's gain and offset into the layers that read it, as in a pre-norm transformer."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from mprewrite import ops
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.idioms.norms import is_divided_by_a_root
from mprewrite.ir.dtypes import FLOAT32, Array
from mprewrite.ir.graph import Node, Value
from mprewrite.passes.simplify.editor import ADDS, COPIES, Editor, either_way, other_input
from mprewrite.passes.simplify.folding import suits_half
from mprewrite.passes.simplify.known import Known
from mprewrite.passes.simplify.layers import RESHAPES, Layer, copy_onto, find_layers, moves_after, row_axis
from mprewrite.passes.simplify.view import TensorFlowView
from mprewrite.passes.simplify.weights import Weight, Weights


@dataclass(eq=False)
class _Site:
    """`normalized * gain + offset`, which nothing but layers read."""

    normalized: Value
    operands: list[Value]  # The gain, and the offset if there is one.
    gain: Array
    steps: list[Node]  # The product, the sum and the reshapes on the way to the layers, producers first.
    offset: Array | None = None
    layers: list[Layer] = field(default_factory=list)


class _Folder:
    def __init__(self, editor: Editor, known: Known, weights: Weights) -> None:
        self._editor, self._known, self._weights = editor, known, weights
        self._view = TensorFlowView(editor, known)
        self._layers_of = find_layers(editor, weights)
        self._layers = {layer.node: layer for layers in self._layers_of.values() for layer in layers}

    def run(self) -> None:
        sites = [site for node in self._editor.nodes({"Mul"}) if (site := self._site(node))]
        site_of = {layer.node: site for site in sites for layer in site.layers}
        factors: dict[Weight, Array] = {}
        biases: dict[Node, Array] = {}
        wanted = dict.fromkeys(layer.weight for site in sites for layer in site.layers)
        for weight, kernel in self._weights.arrays(list(wanted)):
            layers = self._layers_of[weight]
            if all(layer.node in site_of for layer in layers):
                first, *others = (_along_rows(layer, site_of[layer.node].gain) for layer in layers)
                if all(np.array_equal(first, other) for other in others) and self._suits(weight, kernel, first):
                    factors[weight] = first
                    for layer in layers:
                        if (offset := site_of[layer.node].offset) is not None:
                            biases[layer.node] = np.tensordot(offset, kernel, (0, row_axis(layer) or 0))
        # A site needs all of its weights, and a weight all of its sites.
        while lost := [site for site in sites if any(layer.weight not in factors for layer in site.layers)]:
            sites = [site for site in sites if site not in lost]
            for layer in (layer for site in lost for layer in site.layers):
                factors.pop(layer.weight, None)
        for site in sites:
            self._bypass(site, biases)
        for weight, factor in factors.items():
            self._weights.scale(weight, factor, "a norm's gain")

    def _suits(self, weight: Weight, kernel: Array, factor: Array) -> bool:
        return suits_half(kernel, factor) and self._weights.can_scale(weight, factor)

    def _vector(self, value: Value, data: Value) -> Array | None:
        """Return a known tensor that holds one number for each element of the data's last axis."""
        array, shape = self._known.of(value), self._editor.shapes.of(data)
        if array is None or not shape or not 0 < array.ndim <= len(shape) or not np.isfinite(array).all():
            return None
        if self._known.has_scalar_variable(value, array.size):
            return None
        return array.ravel().astype(np.float64) if array.size == array.shape[-1] == shape[-1] else None

    def _site(self, product: Node) -> _Site | None:
        for data, operand in either_way(product):
            # Only a norm's result is known to suit half as well without its gain and offset as with them.
            if (gain := self._vector(operand, data)) is not None and is_divided_by_a_root(self._view, data):
                site = _Site(data, [operand], gain, [product])
                use = self._editor.sole_reader(product.output)
                if use and use.node.op in ADDS and (offset := self._vector(other_input(use), data)) is not None:
                    site.offset = offset
                    site.steps.append(use.node)
                    site.operands.append(other_input(use))
                return site if self._find_layers(site) else None
        return None

    def _find_layers(self, site: _Site) -> bool:
        """Add the layers that read the site, and return whether there are no other readers."""
        editor, values = self._editor, [site.steps[-1].output]
        for value in values:  # Grows as it is walked.
            if editor.is_named(value.node) or not editor.readers(value):
                return False
            for node, position in editor.readers(value):
                layer = self._layers.get(node)
                if node.op in RESHAPES | COPIES and editor.is_plain(node):
                    site.steps.append(node)
                    values.append(node.output)
                elif layer and position == 0 and _reads_rows(layer, len(site.gain)) and self._has_room(layer, site):
                    site.layers.append(layer)
                else:
                    return False
        return True

    def _has_room(self, layer: Layer, site: _Site) -> bool:
        """Return whether the offset, if there is one, can join a bias that the layer has anyway."""
        last = (moves_after(layer.node.output, self._editor) or [layer.node])[-1]
        use = self._editor.sole_reader(last.output)
        has_bias = use and use.node.op in (*ADDS, "BiasAdd") and self._known.of(other_input(use)) is not None
        return site.offset is None or bool(has_bias)

    def _bypass(self, site: _Site, biases: dict[Node, Array]) -> None:
        editor = self._editor
        plain = dict.fromkeys((step.output for step in site.steps[: len(site.operands)]), site.normalized)
        for step in site.steps[len(site.operands) :]:
            operand = plain[step.inputs[0]]
            plain[step.output] = operand if step.op in COPIES else copy_onto(step, operand)
        for old, new in plain.items():
            old.replace_uses(new, lambda use: use.node.op in ops.SHAPE_READERS)
        for layer in site.layers:
            layer.node.set_input(0, plain[layer.node.inputs[0]])
            if site.offset is not None:
                self._add_bias(layer.node, biases[layer.node])
                self._weights.bake(layer.weight)
        for operand in site.operands:
            self._known.take(operand)
        editor.discard(site.steps)

    def _add_bias(self, node: Node, bias: Array) -> None:
        def add(builder: Builder, value: Value) -> Value:
            return builder.value("AddV2", value, builder.constant(bias, FLOAT32))

        total = state_shape(add(Builder.beside(node), node.output), node.output.shape)
        node.output.replace_uses(total, lambda use: use.node is not total.node)
        self._editor.change_meaning(node.output, add)


def _reads_rows(layer: Layer, length: int) -> bool:
    """Return whether the layer sums rows of this length, which no reshape on the way can have split."""
    axis = row_axis(layer)
    return axis is not None and layer.kernel_shape[axis] == length


def _along_rows(layer: Layer, gain: Array) -> Array:
    return gain.reshape([-1 if axis == row_axis(layer) else 1 for axis in range(len(layer.kernel_shape))])


def fold_norm_gains(editor: Editor, known: Known, weights: Weights) -> None:
    """Move each norm's gain into the kernels that follow it, and its offset into their biases.

    Before: (normalized * gain + offset) @ kernel + bias
    After:  normalized @ (gain[:, None] * kernel) + offset @ kernel + bias, where `fold_into_layers` joins the last two
    """
    _Folder(editor, known, weights).run()
