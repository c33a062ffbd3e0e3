"""Computing the tensors around one layer from samples of its operands, to see which of them hold what."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from mprewrite import ops
from mprewrite.analysis.training.linearity import linearity
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.dtypes import FLOAT32, WIDE_INTEGERS
from mprewrite.ir.graph import Node, Value
from mprewrite.ir.reachability import closure
from mprewrite.ir.tensors import stored_elements
from mprewrite.passes.fusing.samples import Sample, broadcast_axes, reshaped, run_op, sample_of
from mprewrite.passes.simplify.editor import Editor

_DEEPEST = 48
_WITH_A_CORNER = ("Maximum", "GreaterEqual")


class Sampler:
    """Computes tensors from the given ones and from constants. `gradients` are those that depend on a given gradient.

    Two smooth formulas that agree on random numbers agree everywhere. That is not so with a corner, such as a clip. So
    a gradient passes only linear ops, and the only corner allowed is one that the layer itself has.
    """

    def __init__(self, editor: Editor, given: Mapping[Value, Sample], layer: Collection[Value]) -> None:
        self._editor, self._layer = editor, layer
        self.samples = dict(given)
        self.gradients: dict[Value, None] = {}
        self._unknown: set[Value] = set()

    def with_gradient(self, gradient: Value, sample: Sample) -> Sampler:
        """Return a sampler that knows one more tensor."""
        other = Sampler(self._editor, {**self.samples, gradient: sample}, self._layer)
        other.gradients[gradient] = None
        return other

    def of(self, value: Value, depth: int = _DEEPEST) -> Sample | None:
        """Return a tensor's sample, or None if it depends on anything else."""
        if value not in self.samples and value not in self._unknown and depth:
            node = value.node
            is_computable = self._may_compute(node) and all(self.of(each, depth - 1) for each in node.inputs)
            if not (is_computable and self._compute(node)):
                self._unknown.update(node.outputs)
        return self.samples.get(value)

    def spread(self, starts: Collection[Value], stop: Value | None = None) -> list[Value]:
        """Compute all that can be computed from these tensors, but not from `stop`, and return those with them."""

        def computed_from(value: Value) -> Iterator[Value]:
            results = (result for use in value.uses for result in use.node.outputs)
            return filter(self.of, results if value is not stop else ())

        return list(closure(starts, computed_from))

    def _may_compute(self, node: Node) -> bool:
        if node.is_stateful or self._editor.is_fed(node) or node in self._editor.retired:
            return False
        if node.op in _WITH_A_CORNER and node.inputs[0].dtype == FLOAT32:
            return any(value.node.op == "Maximum" and value.node.inputs == node.inputs for value in self._layer)
        return bool(node.inputs) or node.op == "Const"

    def _compute(self, node: Node) -> bool:
        try:
            results = _results(node, [self.samples[value] for value in node.inputs])
        except (ValueError, IndexError, TypeError):
            return False
        is_gradient = node.op not in ops.SHAPE_READERS and any(value in self.gradients for value in node.inputs)
        if is_gradient and not self._is_linear(node, results[0]):
            return False
        self.samples.update(zip(node.outputs, results, strict=True))
        self.gradients.update(dict.fromkeys(node.outputs if is_gradient else ()))
        return True

    def _is_linear(self, node: Node, result: Sample) -> bool:
        """Return whether the op is linear in the gradient. A term such as a weak penalty must not pass unnoticed."""
        rule, positions = linearity(node), {use.position for use in node.reads() if use.value in self.gradients}
        if not rule or not positions.issubset(rule.positions):
            return False
        if rule.is_product:
            return len(positions) == 1
        terms = {i: self.samples[node.inputs[i]] for i in rule.positions}
        is_sum = len(terms) > 1
        return not any(
            (is_sum and term.is_lost_in(result)) if i in positions else term.largest for i, term in terms.items()
        )


def _results(node: Node, operands: list[Sample]) -> list[Sample]:
    match node.op, operands:
        case "Const", _:
            return [sample_of(stored_elements(node), node.output.shape)]
        case "Cast", [data] if node.output.dtype == FLOAT32 and data.is_integer:
            return [sample_of(data.array.astype(np.float64))]
        case "Cast", [data] if node.output.dtype == FLOAT32 or (data.is_integer and node.output.dtype in WIDE_INTEGERS):
            return [data]
        case "BiasAdd", _ if takes_channels_last(node):
            return [run_op("AddV2", operands)]
        case "BiasAddGrad", [data] if takes_channels_last(node):
            return [run_op("Sum", [data, sample_of(np.arange(len(data.shape) - 1))])]
        case "Squeeze", [data]:
            shape = np.array(data.shape, int)
            axes = list(node.attr("squeeze_dims").list.i) or np.flatnonzero(shape == 1)
            return [reshaped(data, np.delete(shape, axes).tolist())]
        case "BroadcastGradientArgs", [first, second]:
            return broadcast_axes(first, second)
    return [run_op(node.op, operands, node.attr("keep_dims").b)]
