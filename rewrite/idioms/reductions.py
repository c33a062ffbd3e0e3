"""The softmaxes and means that are sound in half. These follow tensors across TensorFlow's calls, so use no view."""

from __future__ import annotations

import math

from mprewrite import ops
from mprewrite.analysis.constants import constant_integers
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.marks import LARGEST_POOL
from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.ir.graph import RESULT, Node, Use


def is_attention(softmax: Node, flow: Flow) -> bool:
    """Return whether only matmuls read the softmax's weights, perhaps after moving or gating them.

    Backward ops do not count.
    """

    def reads(use: Use) -> bool:
        return carries_numbers(use) and not looks_backward(use.node)

    def passes_on(use: Use) -> bool:
        return reads(use) and (flow.is_copy(use) or use.node.op == "Mul")

    weights = flow.downstream([softmax.output], passes_on)
    fetched = set(softmax.graph.program.fetched_values())
    uses = [use for value in weights for use in value.uses if reads(use)]
    if not fetched.isdisjoint(weights) or any(use.node.op == RESULT and flow.is_public(use.node.graph) for use in uses):
        return False
    ends = [use for use in uses if not passes_on(use)]
    return bool(ends) and all(use.node.op in ops.MATMULS for use in ends)


def centres_rows(mean: Node, flow: Flow) -> bool:
    """Return whether it is a mean over the last axis that is only subtracted from its own operand."""
    data, result = mean.inputs[0], mean.output
    last = {-1, len(data.shape) - 1} if data.shape else {-1}
    axes = constant_integers(mean.inputs[1], flow)
    if not axes or len(axes) != 1 or axes[0] not in last or not result.uses:
        return False
    return all(use.node.op == "Sub" and use.node.inputs == [data, result] for use in result.uses)


def pools_few(mean: Node, flow: Flow) -> bool:
    """Return whether it averages an image that is no larger than the window of a pool that may be half."""
    shape, axes = mean.inputs[0].shape, constant_integers(mean.inputs[1], flow)
    if (
        not shape
        or len(shape) < 4
        or not axes
        or sorted(axis % len(shape) for axis in axes) != [*range(1, len(shape) - 1)]
    ):
        return False
    return min(shape[1:-1]) > 0 and math.prod(shape[1:-1]) <= LARGEST_POOL


def accumulates_safely(node: Node, flow: Flow) -> bool:
    """Return whether the node may be half although ops of its type stay float32 as a rule."""
    if node.op == "Mean":
        return centres_rows(node, flow) or pools_few(node, flow)
    return node.op == "Softmax" and is_attention(node, flow)
