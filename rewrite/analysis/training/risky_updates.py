"""Find the updates that finite gradients can turn into NaN or infinity, as `g / norm(g)` does once `g` has vanished.

Ordinary optimizers have none: they divide only by sums with an epsilon, and take roots only of squares.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable
from typing import NamedTuple

from mprewrite import ops
from mprewrite.analysis.constants import uniform_value
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.training.linearity import linearity
from mprewrite.analysis.training.steps import Step, Training
from mprewrite.ir.dtypes import FLOAT16, FLOATS
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import Node, Use, Value
from mprewrite.ir.model import Variable
from mprewrite.ops.schema import Math

_SMALLEST_NORMAL = 2.0**-126
# These are zero only if all their operands are, barring a coincidence.
_SUMS = ops.computing(Math.ADD, Math.SUBTRACT, Math.MAXIMUM, Math.SQUARED_DIFFERENCE)
_UNSIGNED = ops.computing(Math.ABSOLUTE, Math.NORM, Math.SQUARED_DIFFERENCE)
_FINITE = (_SUMS | _UNSIGNED | ops.MOVEMENT) | ops.computing(
    Math.MINIMUM, Math.CLIP, Math.RAMP, Math.STEP, Math.SATURATE, Math.ROUND, Math.LARGEST, Math.SMALLEST
) - {"FloorDiv"}


class RiskyUpdates(NamedTuple):
    """Where a step's writes, or its calls that write, may receive what is not finite although its gradients are."""

    checked: list[Use]  # These are known before the first write, so the flag can test them.
    unchecked: list[Use]
    zero_epsilons: list[Use]  # Of optimizers' ops, which would divide 0 by 0 within themselves.


def risky_updates(step: Step, training: Training) -> RiskyUpdates:
    """Return the operands through which the step's own arithmetic may spoil its weights and slots."""
    flow, influence = training.flow, training.updates.influence
    below, changed = flow.with_callees([step.graph]), training.updates.changed_by(step.fed_writes)
    weights = _weights(changed, training)
    arithmetic = {
        value: None
        for value in training.updates.leading_to(weights)
        if value.node.graph in below and value not in step.region.values
        if value in step.region.tainted or value not in training.gradients
    }
    slots = (variable for variable in influence.read_in(arithmetic) if variable in changed)
    writes = {write: None for each in (*weights, *slots) for write in influence.writes_of[each] if write.graph in below}
    reads = [read for variable in changed for read in influence.reads_of[variable]]
    sources = _Arithmetic(flow, _with_masks(arithmetic, step, flow), step.finished, reads).risky_values()

    def spoiled_uses(tested: Container[Use]) -> list[Use]:
        spoiled = flow.downstream(sources, lambda use: use.value in arithmetic and use not in tested)
        return [use for value in spoiled if value in arithmetic for use in value.uses if use not in tested]

    checked = _testable(spoiled_uses(()), writes, step, training) if sources else []
    unchecked = [use for use in spoiled_uses(set(checked)) if use.node in writes]
    epsilons = (use for write in writes for use in write.reads() if use.port.argument == "epsilon")
    return RiskyUpdates(checked, unchecked, [use for use in epsilons if _is_negligible(use.value, flow)])


def _weights(changed: Collection[Variable], training: Training) -> list[Variable]:
    """Return the weights that a step trains, or else the gradients that it stores. A metric must not skip a step."""
    trained = list(filter(training.updates.feeds_a_pass, changed))
    return trained + [v for v in changed if v.shape != () and (v.trainable is not False or not trained)]


def _with_masks(arithmetic: Iterable[Value], step: Step, flow: Flow) -> dict[Value, None]:
    """Return the tensors, and what leads from the gradients to the masks and counts among them."""

    def may_choose(use: Use) -> bool:
        is_derived = use.value in step.region.tainted and use.value not in step.region.values
        return use.node.op not in ops.SHAPE_READERS and (is_derived or use.value.dtype not in FLOATS)

    return flow.upstream(arithmetic, may_choose)


def _testable(uses: list[Use], writes: Iterable[Node], step: Step, training: Training) -> list[Use]:
    """Return the uses by the writes, or by calls of them, whose operands the step's flag can wait for."""
    graph = step.graph
    frames, excluded = Frames(graph), training.out_of_reach(step, graph)
    writers = {training.site_in(write, graph) for write in writes} & excluded.keys()
    received = (use for use in uses if use.node in writers and use.value.node not in excluded)
    return [use for use in received if frames.of_value(use.value) == step.nesting]


class _Arithmetic:
    """Follows gradients and variables through an update, to find what may be zero or negative where it must not be."""

    def __init__(self, flow: Flow, values: Container[Value], gradients: list[Value], reads: list[Value]) -> None:
        self._flow, self._values = flow, values
        self._varying = self._spread([*gradients, *reads], lambda value, found: True)
        self._vanishing = self._spread([*gradients, *reads], self._may_vanish)
        differences = [value for value in self._varying if value.node.op in ("Sub", "Neg")]
        # A slot is taken to have the sign that its optimizer needs.
        self._signed = self._spread([*gradients, *differences], self._may_be_negative)

    def risky_values(self) -> list[Value]:
        """Return the results that may not be finite although their operands are."""
        computed = (v for v in self._varying if v in self._values and v not in self._flow.crossed_from)
        return [v for v in computed if v.dtype in FLOATS and v.node.op not in ops.STORED and self._is_risky(v.node)]

    def _spread(self, starts: Iterable[Value], holds: Callable[[Value, Container[Value]], bool]) -> dict[Value, None]:
        """Return the starts, and the update's tensors for which `holds` follows from those found so far."""
        found = dict.fromkeys(starts)
        pending = list(found)
        for value in pending:
            for target in (
                v for use in value.uses if use.node.op not in ops.SHAPE_READERS for v in self._flow.targets(use)
            ):
                if target in self._values and target not in found and holds(target, found):
                    found[target] = None
                    pending.append(target)
        return found

    def _may_vanish(self, value: Value, vanishing: Container[Value]) -> bool:
        node = value.node
        if node.op in _SUMS:
            return all(each in vanishing or _is_negligible(each, self._flow) for each in node.inputs)
        if node.op.startswith("Select"):
            return any(each in vanishing or _is_negligible(each, self._flow) for each in node.inputs[1:])
        return node.op not in ops.DIVISIONS or node.inputs[0] in vanishing

    def _may_be_negative(self, value: Value, signed: Container[Value]) -> bool:
        node = value.node
        if node.op.startswith("Select"):
            return any(each in signed for each in node.inputs[1:])
        if node.op == "Maximum":
            return all(each in signed or (uniform_value(each, self._flow) or 0) < 0 for each in node.inputs)
        # A product of two varying factors is taken for a square, as in (1 - beta) * g * g.
        is_square = node.op == "Mul" and all(each in self._varying for each in node.inputs)
        return value.dtype in FLOATS and not (
            is_square or node.op in _UNSIGNED or self._exponent(node) in (2, 0.5, -0.5)
        )

    def _exponent(self, node: Node) -> float | None:
        return uniform_value(node.inputs[1], self._flow) if node.op == "Pow" else ops.record(node.op).exponent

    def _is_risky(self, node: Node) -> bool:
        if node.op in ops.DIVISIONS:
            may_be_nan = node.inputs[0] in self._vanishing
            return (
                node.op != "DivNoNan"
                and node.inputs[1] in self._vanishing
                and (may_be_nan or not self._is_capped(node))
            )
        if ops.record(node.op).math is Math.POWER:
            base, exponent = node.inputs[0], self._exponent(node)
            if exponent is None or exponent > 2 or (exponent % 1 and base in self._signed):
                return True
            return exponent < 0 and base in self._vanishing and not self._is_capped(node)
        if node.op == "Cast":
            return node.output.dtype == FLOAT16
        return node.op not in _FINITE and linearity(node) is None

    def _is_capped(self, node: Node) -> bool:
        """Return whether an infinite result would only lose to a fixed bound in a minimum, as in clipping by a norm."""
        uses = node.output.uses
        return all(use.node.op == "Minimum" and use.node.inputs[1 - use.position] not in self._varying for use in uses)


def _is_negligible(value: Value, flow: Flow) -> bool:
    """Return whether the tensor is a constant of about 0, or is computed from such ones, as an unused penalty is."""
    node = value.node
    if value.shape == () and node.op in ("Mul", "RealDiv", "AddV2"):
        first, second = (_is_negligible(each, flow) for each in node.inputs)
        return {"Mul": first or second, "RealDiv": first, "AddV2": first and second}[node.op]
    number = uniform_value(value, flow)
    return number is not None and abs(number) < _SMALLEST_NORMAL
