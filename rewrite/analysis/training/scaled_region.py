"""Find the tensors that carry the loss scale: those of a backward pass that are linear in its initial gradient."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from functools import cache

from mprewrite import ops
from mprewrite.analysis.constants import source_of
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.training.linearity import linearity
from mprewrite.analysis.training.zeros import is_zero
from mprewrite.analysis.variables.use import is_write
from mprewrite.ir.dtypes import COMPLEXES, FLOATS, VARIANT
from mprewrite.ir.graph import RESULT, SCOPE, Graph, Node, Use, Value
from mprewrite.ir.reachability import closure
from mprewrite.ops import COLLECTIVES, MERGES

_BACKWARD_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape|[^/]+_grad(_\d+)?)/")
COPIES_AND_SUMS = ops.MOVEMENT | {"AddN", "Cast", "UnsortedSegmentSum"}


def has_backward_scope(node: Node) -> bool:
    return bool(_BACKWARD_SCOPE.search(node.origin)) and not node.origin.startswith(f"{SCOPE}/")


def looks_backward(node: Node) -> bool:
    """Return whether the node's op or name scope marks it as part of a backward pass."""
    return bool(re.search(r"Grad(V\d)?$|BackpropFilter", node.op)) or has_backward_scope(node)


def tainted_by(starts: Iterable[Value], flow: Flow) -> dict[Value, None]:
    """Return every float tensor that is computed from the starts without passing through a variable."""

    def passes_on(use: Use) -> bool:
        is_complex = use.value.dtype in COMPLEXES and use.node.op not in ops.SHAPE_READERS  # As in a spectral loss.
        return (is_complex or carries_numbers(use)) and not is_write(use.node)

    reached = flow.downstream(starts, passes_on)
    return {value: None for value in reached if value.dtype in FLOATS or value.dtype == VARIANT}


class ScaledRegion:
    """The tensors of a backward pass that carry the loss scale (`values`).

    `tainted` holds all that the initial gradients reach, and `anchors` the linear ones among them that look like
    backward ops. Any set of linear tensors is sound, because operands are scaled on entry and unscaled on exit.
    """

    def __init__(
        self,
        initial_gradients: list[Value],
        flow: Flow,
        outermost: Container[Graph] = (),
        from_slots: Container[Value] = (),
    ) -> None:
        """Grow the region from the initial gradients.

        It does not leave the `outermost` functions through their results, and does not grow toward an optimizer's own
        matmuls, which are among `from_slots`.
        """
        self.initial_gradients, self._flow, self._outermost = initial_gradients, flow, outermost
        self.tainted = tainted_by(initial_gradients, flow)
        self._operands = cache(self._find_operands)
        unbroken = closure(initial_gradients, self._linear_targets)
        backward = (value for value in self.tainted if looks_backward(value.node) or value.node.op in COLLECTIVES)
        self.anchors = list(filter(self._is_linear, backward))
        self.is_anchored = not closure(unbroken, self._gradient_targets).keys().isdisjoint(self.anchors)
        matmuls = [value for value in unbroken if value.node.op in ops.MATMULS and value not in from_slots]
        self.values = closure([*initial_gradients, *self.anchors, *matmuls], self._linear_sources)
        self.values = closure(self.values, self._tail)

    def _linear_targets(self, value: Value) -> list[Value]:
        targets = (target for use in filter(carries_numbers, value.uses) for target in self._flow.targets(use))
        return list(filter(self._is_linear, targets))

    def _gradient_targets(self, value: Value) -> list[Value]:
        """Return the linear targets, and the results of Python code, which may be a loss's gradient function."""
        calls = (use.node for use in value.uses if "PyFunc" in use.node.op)
        return [*self._linear_targets(value), *(result for call in calls for result in call.outputs)]

    def _is_linear(self, value: Value) -> bool:
        return value in self.tainted and self._operands(value) is not None

    def _find_operands(self, value: Value) -> list[Use] | None:
        """Return the operands to scale if `value` is to be scaled, or None if it is not linear in the tainted ones."""
        node, flow = value.node, self._flow
        sources = [use for use in flow.sources(value) if carries_numbers(use)]
        if value in self.initial_gradients:
            return []
        if value in flow.crossed_from:
            leaves = any(use.node.op == RESULT and use.node.graph in self._outermost for use in sources)
            return None if leaves else sources
        rule = linearity(node)
        if rule is None:
            return None
        tainted = [use for use in sources if use.value in self.tainted]
        if rule.is_product:
            return tainted if len(tainted) == 1 and tainted[0].position in rule.positions else None
        if any(use.position not in rule.positions for use in tainted):
            return None
        sources = [use for use in sources if use.position in rule.positions]
        is_join = node.op in MERGES or node.op in ops.CONTAINER_OPS
        return sources if is_join or all(use in tainted or is_zero(use.value, flow) for use in sources) else None

    def _linear_sources(self, value: Value) -> Iterator[Value]:
        for use in self._operands(value) or []:
            if self._is_linear(use.value):
                yield use.value
            # The other tensors computed from this use, in other outputs or branches, are scaled too.
            yield from (v for v in self._flow.targets(use) if v.dtype in FLOATS or v.dtype == VARIANT)

    def _tail(self, value: Value) -> Iterator[Value]:
        """Yield the copies and sums of a gradient. With them in the region it is unscaled once, and outside loops."""
        for use in filter(carries_numbers, value.uses):
            node = use.node
            if node.op.startswith("Select"):  # Its other side, such as a clipped gradient, is part of the update.
                continue
            if node.op == RESULT or (node.op in COPIES_AND_SUMS and not self._flow.crosses(use)):
                yield from filter(self._is_linear, self._flow.targets(use))

    def expects_scaled(self, use: Use) -> bool:
        """Return whether the reader passes the scale on to a tensor of the region."""
        targets = [target for target in self._flow.targets(use) if target in self.values]
        return bool(targets) and use in (self._operands(targets[0]) or [])

    def exits(self) -> list[Use]:
        """Return the uses at which a scaled tensor must be unscaled."""
        uses = (use for value in self.values for use in value.uses)
        return [use for use in uses if carries_numbers(use) and not self.expects_scaled(use)]

    def entries(self) -> list[Use]:
        """Return the uses at which an unscaled tensor joins scaled ones, and so must be scaled."""
        uses = dict.fromkeys(use for value in self.values for use in self._operands(value) or [])
        foreign = (use for use in uses if use.value not in self.values)
        return [use for use in foreign if not (is_zero(use.value, self._flow) or self._only_orders(use))]

    def _only_orders(self, use: Use) -> bool:
        """Return whether the use is a gradient array's flow input, which carries no gradient.

        Such an array starts as zeros; the forward array's flow only says when it may be written.
        """
        if use.port.argument != "flow_in":
            return False
        return source_of(use.node.inputs[0], self._flow).node.op.startswith("TensorArrayGrad")

    def coefficients(self, values: Iterable[Value]) -> list[Value]:
        """Return the unscaled operands of these scaled values, such as the activation that multiplies a gradient."""
        return [
            use.value
            for value in values
            if value not in self.initial_gradients
            for use in self._flow.sources(value)
            if carries_numbers(use) and use not in (self._operands(value) or [])
        ]

    def prerequisites(self) -> dict[Value, None]:
        """Return all that the region's coefficients, and the zeros that it adds, are computed from."""
        operands = (use.value for value in self.values for use in self._operands(value) or [])
        zeros = [value for value in operands if value not in self.values and is_zero(value, self._flow)]
        return self._flow.upstream([*self.coefficients(self.values), *zeros])
