"""Find inner backward passes, which get no loss scale: they feed a forward pass, or return weight gradients."""

from __future__ import annotations

from collections.abc import Container, Iterator

from mprewrite import ops
from mprewrite.analysis.constants import source_of, uniform_value
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.training.backward_passes import named_initial_gradients
from mprewrite.analysis.training.linearity import linearity
from mprewrite.analysis.training.scaled_region import COPIES_AND_SUMS, looks_backward
from mprewrite.analysis.training.zeros import is_zero
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import RESULT, Use, Value
from mprewrite.ir.reachability import closure

_SHRINKING = ops.DIVISIONS | {"SigmoidGrad", "AvgPoolGrad", "AvgPool3DGrad"}
_SMALL_FACTOR = 1 / 16


def faint_inner_passes(flow: Flow, outer: Container[Value]) -> Iterator[dict[Value, None]]:
    """Yield the tensors of each inner pass that may underflow. `outer` holds the gradients that end in updates.

    The step's loss scale cannot be used for such a pass: an overflow would spoil the loss that a skipped step reports.
    """
    for ones in named_initial_gradients(flow):
        if ones in outer:
            continue
        values = closure([ones], lambda value: [v for v in _next_gradients(value, flow) if v not in outer])
        matmuls = [value for value in values if value.node.op in ops.HALF_BY_DEFAULT | ops.RECURRENT_GRADIENTS]
        if not (matmuls and _shrinks(values, matmuls, flow)):
            continue
        if _feeds_forward(values, flow, outer) or any(_is_returned_weight_gradient(v, values, flow) for v in matmuls):
            yield values


def _next_gradients(value: Value, flow: Flow) -> Iterator[Value]:
    for use in filter(carries_numbers, value.uses):
        is_copy_or_sum = flow.crosses(use) or use.node.op in COPIES_AND_SUMS
        if is_copy_or_sum or (looks_backward(use.node) and not _is_offset(use, flow)):
            yield from flow.targets(use)


def _is_offset(use: Use, flow: Flow) -> bool:
    """Return whether the tensor is added to forward data, as a mask is in a forward pass that is recomputed."""
    rule = linearity(use.node)
    others = (other.value for other in use.node.reads() if other != use and carries_numbers(other))
    is_sum = rule is not None and not rule.is_product and use.node.op in ops.ARITHMETIC
    return is_sum and not looks_backward(use.value.node) and not all(is_zero(other, flow) for other in others)


def _shrinks(values: dict[Value, None], matmuls: list[Value], flow: Flow) -> bool:
    """Return whether the pass may shrink its initial gradient. If not, its tensors are sized like activations."""
    late = flow.downstream(matmuls, lambda use: use.value in values)
    for value in values:
        if value.node.op in ops.MOVEMENT or value in flow.crossed_from or value.node.op in ops.MATMULS:
            continue
        factors = [use.value for use in flow.sources(value) if carries_numbers(use) and use.value not in values]
        if value.node.op in _SHRINKING or (value not in late and not all(_is_mask_like(f, flow) for f in factors)):
            return True
        if value.node.op == "Mul" and any(abs(uniform_value(f, flow) or 1) < _SMALL_FACTOR for f in factors):
            return True
    return False


def _is_mask_like(factor: Value, flow: Flow) -> bool:
    """Return whether no element of the factor lies strictly between 0 and 1 in size, as in a mask."""
    source, number = source_of(factor, flow), uniform_value(factor, flow)
    if source.node.op == "OneHot":
        return all(_is_mask_like(value, flow) for value in source.node.inputs[2:])
    return source.dtype not in FLOATS or (number is not None and not 0 < abs(number) < 1)


def _is_returned_weight_gradient(product: Value, values: Container[Value], flow: Flow) -> bool:
    """Return whether a matmul computes a weight's gradient (it reads no weight) that is returned to the caller."""
    operands = (use.value for use in flow.sources(product) if carries_numbers(use) and use.value not in values)
    if any(source_of(operand, flow).node.op in ops.STORED for operand in operands):
        return False
    for value in flow.downstream([product], lambda use: carries_numbers(use) and use.node.op not in ops.MATMULS):
        node = value.node
        is_result = any(use.node.op == RESULT for use in value.uses) and flow.is_public(node.graph)
        if is_result or (node.graph.is_top_level and node.op == "Identity" and not value.uses):
            return True
    return False


def _feeds_forward(values: dict[Value, None], flow: Flow, outer: Container[Value]) -> bool:
    """Return whether the gradients reach a loss, a later layer, or a Sign, as in an adversarial example."""
    return any(
        value in outer or value.node.op == "Sign" or (value.node.op in ops.MATMULS and value not in values)
        for value in flow.downstream(values)
    )
