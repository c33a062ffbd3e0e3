"""Find the loss that a backward pass differentiates. No edge need lead from it to the initial gradient."""

from __future__ import annotations

from itertools import takewhile

from mprewrite.analysis.training.backward_passes import BackwardPass
from mprewrite.analysis.training.steps import Step, Training
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import Value
from mprewrite.ir.reachability import closure


def losses_of(step: Step, training: Training) -> list[Value]:
    """Return the loss of each of the step's backward passes, where one is found that the flag can wait for."""
    passes = (each for each in training.passes if each.initial_gradient in step.region.initial_gradients)
    return list(dict.fromkeys(filter(None, (_loss(each, step, training) for each in passes))))


def _loss(backward: BackwardPass, step: Step, training: Training) -> Value | None:
    """Return the first tensor of the right rank that depends on the most of what the backward pass reads."""
    ones, flow = backward.initial_gradient, training.flow
    graph = ones.node.graph
    frames, excluded = Frames(graph), training.out_of_reach(step, graph)
    read = flow.upstream(backward.region.coefficients(backward.region.values))
    candidates = [
        value
        for value in _shaped_after(ones) or _computed_last(ones, read)
        if value.dtype in FLOATS and value.node not in excluded and value not in step.region.tainted
        if frames.of_value(value) == frames.of_value(ones)
    ]
    return max(candidates, key=lambda value: len(flow.upstream([value]).keys() & read.keys() - {value}), default=None)


def _shaped_after(ones: Value) -> list[Value]:
    """Return the tensor from which the ones take their shape, if they do."""
    node = ones.node.inputs[0].node if ones.node.op == "Fill" else ones.node
    return node.inputs[:1] if node.op in ("OnesLike", "Shape") else []


def _computed_last(ones: Value, read: dict[Value, None]) -> list[Value]:
    """Return the tensors of the ones' rank that were built before them, from the last thing that their pass reads."""
    earlier = list(takewhile(lambda node: node is not ones.node, ones.node.graph))
    last = [node for node in earlier if any(value in read for value in node.outputs)][-1:]
    after = closure(last, lambda node: [use.node for value in node.outputs for use in value.uses])
    values = (value for node in earlier if node in after for value in node.outputs)
    return [value for value in values if value.shape is None or len(value.shape) == len(ones.shape or ())]
