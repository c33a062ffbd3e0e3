"""Decide for each node whether XLA may take it, and if not, why."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from functools import cache

from mprewrite import ops
from mprewrite.analysis.flow import is_composite
from mprewrite.analysis.implementations import is_swappable
from mprewrite.edit.gradient_guards import GUARD_ATTR
from mprewrite.ir.calls import callees, reachable_functions
from mprewrite.ir.captures import gradient_rule
from mprewrite.ir.dtypes import FLOATS, RESOURCE, STRING, VARIANT
from mprewrite.ir.graph import ARGUMENT, RESULT, Graph, Node
from mprewrite.passes.xla.kernels import KERNELS, constant_operands, has_kernel, unchecked_operands
from mprewrite.passes.xla.variation import Variation

_PLAIN_CALLS = ops.CALLS - ops.BATCHING_CALLS
_PLUMBING = {ARGUMENT, RESULT, "NoOp"}
_LARGEST_EMBEDDED = 64  # XLA would keep a copy of a constant for each input shape, so weights are passed in.


class Obstacle(enum.Enum):
    """Why a node stays uncompiled. Each value ends the sentence "It stays uncompiled, as"."""

    NO_KERNEL = "XLA cannot run it, or would run it differently"
    VARYING_SHAPE = "its operands' shapes depend on values, so XLA would keep compiling it anew"
    VARYING_CONSTANT = "XLA would compile it anew for each value of an operand"
    UNCHECKED = "XLA would let a bad index or divisor pass"
    MISCOMPILED = "XLA would compute it wrongly on a CPU"
    GRADIENT = "its gradient has to run uncompiled"
    NAMED = "something refers to it by name"
    REFERENCE = "it reads a TF1 variable in place"


def is_small_constant(node: Node) -> bool:
    """Return whether the node is a constant that compiled code may hold."""
    is_numeric = node.op == "Const" and node.output.dtype != STRING
    return is_numeric and math.prod(node.output.shape or ()) <= _LARGEST_EMBEDDED


class Obstacles:
    """Finds what keeps each node from XLA. `known` holds the obstacles that a node itself does not show.

    Loops and branches are never taken whole: their gradients pass tensor lists, which cannot leave compiled code.
    """

    def __init__(self, variation: Variation, known: Mapping[Node, Obstacle]) -> None:
        self.variation, self._known = variation, known
        self._is_clear = cache(self._is_clear_throughout)

    def of(self, node: Node) -> Obstacle | None:
        """Return the node's obstacle, or None if XLA may take it."""
        if node in self._known:
            return self._known[node]
        if not (self._is_clear_call(node) if node.op in _PLAIN_CALLS else has_kernel(node)):
            return Obstacle.NO_KERNEL
        if any(value.port.is_ref for value in node.inputs):
            return Obstacle.REFERENCE
        if _has_uncompiled_gradient(node):
            return Obstacle.GRADIENT
        return self._of_operands(node)

    def _of_operands(self, node: Node) -> Obstacle | None:
        varying = self.variation.elements
        if not self.variation.shapes.isdisjoint(node.inputs):
            return Obstacle.VARYING_SHAPE
        if any(use.value in varying for use in constant_operands(node)):
            return Obstacle.VARYING_CONSTANT
        if any(use.value in varying for use in unchecked_operands(node)):
            return Obstacle.UNCHECKED
        # If XLA needs one result of a call as a constant, it takes all the call's operands for constants.
        has_steady_result = any(value.uses and value not in varying for value in node.outputs)
        if node.op in (*_PLAIN_CALLS, "IdentityN") and has_steady_result and not varying.isdisjoint(node.inputs):
            return Obstacle.VARYING_CONSTANT
        return None

    def _is_clear_call(self, call: Node) -> bool:
        functions = callees(call)
        return bool(functions) and self._is_clear(functions[0]) and all(v.dtype != RESOURCE for v in call.outputs)

    def _is_clear_throughout(self, function: Graph) -> bool:
        """Return whether XLA may take the whole function, which may read float variables."""
        if is_swappable(function) or is_composite(function):
            return False
        return all(not node.device and (_is_passive(node) or not self.of(node)) for node in function)


def _is_passive(node: Node) -> bool:
    if node.op == "ReadVariableOp":
        return node.output.dtype in FLOATS
    if node.op == ARGUMENT:  # Only its readers show that a handle is a variable's, and not a table's.
        return bool(node.output.uses) if node.output.dtype == RESOURCE else node.output.dtype not in (STRING, VARIANT)
    return is_small_constant(node) or node.op in _PLUMBING


def _has_uncompiled_gradient(node: Node) -> bool:
    """Return whether the node has a saved gradient that XLA cannot run, or is part of a guard, which must raise."""
    if GUARD_ATTR in node.proto.attr:  # A TF1 model's guards raise while the gradient is built.
        return bool(node.graph.program.meta.HasField("object_graph_def"))
    rule = gradient_rule(node)
    used = {inner.op for function in reachable_functions([rule] if rule else []) for inner in function}
    return not used <= {*KERNELS, *_PLAIN_CALLS, *_PLUMBING, "Const"}
