"""Whether the stored biases of a cuDNN layer show a slow gate.

Such a layer keeps its state in the dtype of its matmuls, so all of it must stay float32 if the state must.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mprewrite import ops
from mprewrite.analysis.numerics.ranges import Ranges
from mprewrite.analysis.numerics.terms import Term
from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import Node
from mprewrite.ops.families import KEEPING_ORDER
from mprewrite.ops.schema import Math

_FORWARD_LAYERS = ops.RECURRENT_LAYERS - ops.RECURRENT_GRADIENTS
_SLOW_BIAS = 3.9  # The gate then keeps 98% a step, and a float16 state may stall 2% short.
_GATES = {b"lstm": 4, b"gru": 3}  # In both, the second gate is the one that keeps the state.
_MOST_STEPS = 32  # From a stored bias to the layer's parameters.


class _Tail(NamedTuple):
    """As many of a tensor's last elements as are known."""

    elements: Array
    is_whole: bool


_UNKNOWN = _Tail(np.zeros(0), False)


def slow_layers(terms: list[Term], ranges: Ranges) -> list[Term]:
    """Return the outputs of the cuDNN layers in which some unit forgets slowly."""
    layers = [term for term in terms if term.node.op in _FORWARD_LAYERS and not term.value.index]
    if not layers:
        return []
    reader = _BiasReader(terms, ranges)
    return [layer for layer in layers if reader.keeping_biases(layer).max(initial=0) > _SLOW_BIAS]


class _BiasReader:
    def __init__(self, terms: list[Term], ranges: Ranges) -> None:
        self._ranges, alternatives = ranges, ranges.flow.alternative_parameters
        self._passed: dict[Node, Term] = {
            other: term for term in terms if not term.is_input for other in alternatives.get(term.node, ())
        }

    def keeping_biases(self, layer: Term) -> Array:
        """Return the total bias of the gate that keeps the state, for each unit of which that is known."""
        node = layer.node
        gates = _GATES.get(node.attr("rnn_mode").s)
        state, parameters = layer.operand_at(2 if gates == _GATES[b"lstm"] else 1), layer.operand_at(3)
        shape = self._ranges.extents.shape(state) if state else None
        if not (gates and parameters and shape and len(shape) == 3 and shape[-1] > 0):
            return np.zeros(0)
        # The parameters end with two biases for each gate of each layer and direction.
        stacked = max(shape[0 if node.op != "CudnnRNNV3" or node.attr("time_major").b else 1], 1)
        each, known = 2 * gates * shape[-1], self._tail(parameters, _MOST_STEPS).elements
        biases = known[len(known) - min(stacked, len(known) // each) * each :].reshape(-1, 2, gates, shape[-1])
        return np.asarray(biases.sum(axis=1)[:, 1])

    def _tail(self, term: Term, steps: int) -> _Tail:
        node = term.node
        if not steps:
            return _UNKNOWN
        if term.is_input:  # Nothing calls the cuDNN form. It gets what the function that it replaces is given.
            return self._tail(self._passed[node], steps - 1) if node in self._passed else _UNKNOWN
        if term.math in (Math.CONSTANT, Math.VARIABLE, Math.SHAPE) or node.op == "Fill":
            return self._stored(term)
        if term.original and (node.op in (*KEEPING_ORDER, "IdentityN") or term.math is not Math.COPY):
            return self._tail(term.original, steps - 1)
        if node.op == "Split" and len(self._ranges.extents.shape(term) or (0,)) == 1:
            whole = self._tail(term.operands[0], steps - 1)
            parts = np.array_split(whole.elements, len(node.outputs))
            return _Tail(parts[term.value.index], True) if whole.is_whole else _UNKNOWN
        return self._joined(term, steps) if node.op.startswith(("Concat", "CudnnRNNCanonicalToParams")) else _UNKNOWN

    def _stored(self, term: Term) -> _Tail:
        shape, statistics = self._ranges.extents.shape(term), self._ranges.statistics(term)
        size = math.prod(shape) if shape is not None and -1 not in shape else None
        if (number := self._ranges[term].scalar) is not None and size is not None:
            return _Tail(np.broadcast_to(number, size), True)
        if statistics is None or statistics.tail is None:
            return _UNKNOWN
        return _Tail(statistics.tail, len(statistics.tail) == size)

    def _joined(self, term: Term, steps: int) -> _Tail:
        parts: list[_Tail] = []
        for operand in reversed(term.operands):
            parts.insert(0, self._tail(operand, steps - 1))
            if not parts[0].is_whole:
                break
        return _Tail(np.concatenate([part.elements for part in parts]), parts[0].is_whole) if parts else _UNKNOWN
