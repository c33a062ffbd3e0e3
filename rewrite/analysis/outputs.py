"""What the graph says of an output's values, which decides how they are judged."""

from __future__ import annotations

import numpy as np

from mprewrite import ops
from mprewrite.analysis.constants import source_of
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.ir.graph import Use, Value
from mprewrite.ir.tensors import stored_elements
from mprewrite.ops.schema import Math

_FADING = ops.computing(Math.SATURATE, Math.SOFTMAX, Math.LOG_SOFTMAX)
_EXPONENTIALS = ops.computing(Math.EXPONENTIAL)
_RECTIFIERS = ops.computing(Math.MAXIMUM, Math.STEP, Math.CLIP)
_POOLS = ops.computing(Math.MEAN, Math.SUM, Math.LARGEST)
_SCALINGS = ops.computing(Math.MULTIPLY, Math.DIVIDE)
_UNIT_CHANGE = 1000  # A smaller factor may be a percentage, or the count in a mean.


def ranked_values(flow: Flow) -> dict[Value, None]:
    """Return the outputs of sorts and box suppressions, and what is computed from them item by item."""

    def keeps_items(use: Use) -> bool:
        return not (use.node.op in ops.MATMULS or use.node.op in ops.REDUCTIONS)

    sorts = (node for node in flow.model.nodes() if node.op in ops.RANKINGS)
    return flow.downstream((value for node in sorts for value in node.outputs), keeps_items)


def tails(flow: Flow) -> dict[Value, bool]:
    """Return, for what follows a matmul or an activation, whether its small values are tails that fade to zero.

    Those of a sigmoid, a softmax or a pooled rectifier are. Those of a linear layer are in small units. An
    exponential is left out, as it may give a probability or a quantity.
    """

    def results(kinds: frozenset[str]) -> list[Value]:
        return [value for node in flow.live_nodes if node.op in kinds for value in node.outputs]

    def within_layer(use: Use) -> bool:
        return carries_numbers(use) and use.node.op not in ops.MATMULS

    def keeps_units(use: Use) -> bool:
        return within_layer(use) and not (use.node.op in _SCALINGS and _changes_units(use, flow))

    pooled = [value for value in flow.downstream(results(_RECTIFIERS), within_layer) if value.node.op in _POOLS]
    activations = [*results(_FADING | ops.RECURRENT_LAYERS), *pooled]
    known = flow.downstream([*results(ops.MATMULS), *activations], within_layer)
    unclear = flow.downstream(results(_EXPONENTIALS), keeps_units)
    linear = {value: False for value in known if value not in unclear}
    return linear | dict.fromkeys(flow.downstream(activations, keeps_units), True)


def _changes_units(use: Use, flow: Flow) -> bool:
    """Return whether the product or quotient brings some of the operand's elements into far smaller units."""
    other = source_of(use.node.inputs[1 - use.position], flow).node
    if other.op != "Const":
        return False
    factors = np.abs(stored_elements(other)).astype(np.float64)
    is_divisor = use.node.op in ops.DIVISIONS and use.position == 0
    return bool((factors > _UNIT_CHANGE if is_divisor else (factors > 0) & (factors < 1 / _UNIT_CHANGE)).any())
