"""Find backward passes by their initial gradients: the tensors of ones that start them, among all other ones."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mprewrite import ops
from mprewrite.analysis.constants import uniform_value
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.training.linearity import linearity
from mprewrite.analysis.training.scaled_region import ScaledRegion
from mprewrite.analysis.training.zeros import is_zero
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Graph, Node, Use, Value
from mprewrite.ir.model import Variable

_ONES_NAME = re.compile(r"(^|/)(ones|ones_like|Fill|grad_ys_\d+)(_\d+)?$")
_GRAD_YS_NAME = re.compile(r"/grad_ys_\d+$")
_INNER_SCOPE = re.compile(r"(^|/)gradient_tape/|_grad(_\d+)?/")


@dataclass
class BackwardPass:
    """One initial gradient, the gradients that are computed from it, and the writes that they reach."""

    initial_gradient: Value
    region: ScaledRegion
    fed_writes: list[Node]


def backward_passes(flow: Flow, writes: Mapping[Node, list[Variable]]) -> tuple[list[BackwardPass], list[ScaledRegion]]:
    """Return the backward passes that end in updates, and the regions of those that do not.

    The latter feed a loss or an output, as a gradient penalty does, and so count as forward.
    """
    candidates = [node.output for node in in_build_order(flow) if _is_ones(node, flow)]
    named = [ones for ones in reversed(candidates) if _has_initial_gradient_name(ones.node)]
    others = [ones for ones in reversed(candidates) if not _has_initial_gradient_name(ones.node)]
    training: list[BackwardPass] = []
    forward: list[ScaledRegion] = []
    claimed: set[Value] = set()  # The coefficients of the passes found so far, and all that leads to them.
    scaled: set[Value] = set()

    def in_order() -> Iterator[ScaledRegion]:
        # An outer pass is built after the inner one that it differentiates.
        yield from (ScaledRegion([ones], flow) for ones in named if ones not in claimed)
        rest = [ScaledRegion([ones], flow) for ones in others if ones not in claimed and _may_start(ones, flow, scaled)]
        yield from sorted(rest, key=lambda region: -len(region.values))
        given = [node.output for node in reversed(flow.live_nodes) if _is_grad_ys(node)]
        covered = flow.downstream(value for region in forward for value in region.initial_gradients)
        yield from (ScaledRegion([ones], flow) for ones in given if ones not in scaled and ones not in covered)

    for region in in_order():
        ones = region.initial_gradients[0]
        fed = list(dict.fromkeys(use.node for value in region.tainted for use in value.uses if use.node in writes))
        is_trained = any(variable.trainable is not False for node in fed for variable in writes[node])
        if ones in claimed or not (region.is_anchored or (is_trained and _is_whole_gradient(region))):
            continue
        if fed:
            training.append(BackwardPass(ones, region, fed))
            claimed.update(region.prerequisites())
            scaled.update(region.tainted)
        else:
            forward.append(region)
    return training[::-1], forward


def named_initial_gradients(flow: Flow) -> list[Value]:
    """Return the tensors of ones that have a name that TensorFlow gives to initial gradients."""
    return [node.output for node in flow.live_nodes if _has_initial_gradient_name(node) and _is_ones(node, flow)]


def in_build_order(flow: Flow) -> Iterator[Node]:
    """Yield the nodes in the order in which they were built, with a function's nodes at its first call.

    So the ones in a forward loop come before the initial gradient.
    """
    seen: set[Graph] = set()

    def walk(graph: Graph) -> Iterator[Node]:
        seen.add(graph)
        for node in graph:
            yield node
            for function in callees(node):
                yield from () if function in seen else walk(function)

    return (node for graph in flow.live_graphs if graph not in seen for node in walk(graph))


def _is_ones(node: Node, flow: Flow) -> bool:
    if node.op not in ("Const", "Fill", "OnesLike") or node.output.dtype not in FLOATS:
        return False
    uses = [use for use in node.output.uses if use.node.op != "Fill"]
    return bool(uses) and uniform_value(node.output, flow) == 1


def _is_grad_ys(node: Node) -> bool:
    """Return whether the node is the Identity through which TF1 passes a gradient that the user gives.

    The backward pass is linear in it, as it is in ones.
    """
    is_float = node.op == "Identity" and node.output.dtype in FLOATS
    return is_float and node.graph.is_top_level and bool(_GRAD_YS_NAME.search(node.origin))


def _has_initial_gradient_name(node: Node) -> bool:
    return bool(_ONES_NAME.search(node.origin)) and not _INNER_SCOPE.search(node.origin)


def _is_whole_gradient(region: ScaledRegion) -> bool:
    """Return whether the initial gradient reaches the update unchanged, as when the loss is a variable itself.

    Ones that feed a Select are a fallback value, and ones that are added advance a counter.
    """
    ones, *others = region.values
    return (
        _has_initial_gradient_name(ones.node)
        and all(value.node.op in ops.VIEWS for value in others)
        and not any(use.node.op.startswith(("Select", "Add", "AssignAdd")) for use in ones.uses)
        and not any(value.node.op in ops.MATMULS for value in region.tainted)
    )


def _may_start(ones: Value, flow: Flow, scaled: set[Value]) -> bool:
    """Return whether a tensor of ones could be an initial gradient.

    This quick test avoids tracing the 1 of each `1 - x`, and the ones within known passes.
    """

    def is_linear(use: Use) -> bool:
        rule = linearity(use.node)
        if flow.crosses(use) or rule is None:
            return flow.crosses(use)
        others = (use.node.inputs[i] for i in rule.positions if i != use.position)
        is_free = not any(value in scaled for value in use.node.outputs)
        return is_free and use.position in rule.positions and (rule.is_product or all(is_zero(v, flow) for v in others))

    return any(map(is_linear, filter(carries_numbers, ones.uses)))
