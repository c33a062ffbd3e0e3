"""What each written variable is for, which decides what a skipped step does with its writes."""

from __future__ import annotations

import enum
from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from mprewrite import ops
from mprewrite.analysis.flow import carries_numbers
from mprewrite.analysis.training.counters import Counters, is_running_sum
from mprewrite.analysis.training.influence import Influence
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Node, Use, Value
from mprewrite.ir.model import Variable
from mprewrite.ops.schema import Math

_PICKING = ops.computing(Math.LOOKUP, Math.PART)
_SUMMARIZING = ops.REDUCTIONS | ops.FUSED_NORMS


class Role(enum.Enum):
    """What a variable is to training."""

    UPDATE = enum.auto()  # Weights, slots, accumulators, averages, counters of applied steps: held back.
    INPUT = enum.auto()  # Data cursors and random seeds: they advance, so that a bad batch is left behind.
    FORWARD = enum.auto()  # What later steps compute with, such as batch-norm statistics: finite values only.
    OBSERVATION = enum.auto()  # Metrics and their counts: written as in float32.


class Roles:
    """Gives each written variable its role (`of`), by where its values come from and where they go."""

    def __init__(
        self,
        influence: Influence,
        gradients: Collection[Value],
        backward: Collection[Value],
        from_slots: Container[Value],
        order: Mapping[Node, int],
    ) -> None:
        """`backward` holds the tensors of the backward passes, and `gradients` also what is computed from those."""
        self._influence, self._gradients, self._backward = influence, gradients, backward
        flow = influence.flow
        layers = [node.output for node in flow.live_nodes if node.op in ops.HALF_BY_DEFAULT]
        layers = [value for value in layers if value not in gradients and value not in from_slots]
        self.activations = flow.downstream(layers, self._stays_forward)
        self._forward = influence.behind([*layers, *backward])
        self.of: dict[Variable, Role] = {}
        # Found now, because loss scaling rewires what a write takes.
        self._bypassing = self._find_bypassing(layers)
        self._find_updates()
        self._find_the_rest(Counters(influence, self._is_computed, order))

    def of_write(self, write: Node) -> Role | None:
        """Return the role of what a write changes; the most careful one, if a shared function may change several."""
        roles = {self.of[variable] for variable in self._influence.writes.get(write, [])}
        return next((role for role in Role if role in roles), None)

    def bypasses_gradients(self, write: Node) -> bool:
        """Return whether a layer's output reaches the write by a way that no backward pass lies on."""
        return write in self._bypassing

    def tied_to(self, variables: Iterable[Variable]) -> dict[Variable, None]:
        """Return the variables, the weights and averages that follow from them, and the state that steers all these."""
        influence = self._influence
        updated = influence.fed_by(variables, lambda v: v in self.activations or v.node.op in _SUMMARIZING)
        return updated | influence.feeding(influence.operands(updated), self._is_outside_the_optimizer)

    def _is_outside_the_optimizer(self, value: Value) -> bool:
        return value in self.activations or value in self._backward or ops.is_random(value.node.op)

    def _stays_forward(self, use: Use) -> bool:
        is_data = use.node.op not in ops.SHAPE_READERS and use.node not in self._influence.writes
        return is_data and not any(value in self._gradients for value in self._influence.flow.targets(use))

    def _find_bypassing(self, layers: list[Value]) -> set[Node]:
        flow, writes = self._influence.flow, self._influence.writes
        reached = flow.downstream(
            layers, lambda use: carries_numbers(use) and not any(v in self._backward for v in flow.targets(use))
        )
        return {use.node for value in reached for use in value.uses if use.node in writes}

    def _is_computed(self, value: Value) -> bool:
        return value in self.activations or value in self._gradients

    def _assign(self, variables: Iterable[Variable], role: Role) -> None:
        for variable in list(variables):
            self.of.setdefault(variable, role)

    def _find_updates(self) -> None:
        influence = self._influence
        fed = [
            variable
            for write, variables in influence.writes.items()
            if "Apply" in write.op or any(use.value in self._gradients for use in write.reads() if carries_numbers(use))
            for variable in variables
        ]
        self._assign(fed, Role.UPDATE)
        # A counter that picks the batch advances even if it sets the rate too, or one bad batch would stop training.
        cursors = influence.feeding(self._indices(), self._is_computed)
        self._assign((variable for variable in cursors if not self._is_weight(variable)), Role.INPUT)
        self._assign(self.tied_to([*fed, *filter(self._is_weight, influence.read_in(self._forward))]), Role.UPDATE)
        seeds = (value for node in influence.flow.live_nodes if ops.is_random(node.op) for value in node.inputs)
        self._assign(influence.feeding(seeds, self._is_computed), Role.INPUT)

    def _is_weight(self, variable: Variable) -> bool:
        """Return whether the file calls it trainable. So it calls any variable that nobody said otherwise of."""
        return bool(variable.trainable) and variable.dtype in FLOATS and variable.shape != ()

    def _indices(self) -> Iterator[Value]:
        """Yield the integers that choose which data a forward pass gets."""
        for node in self._influence.flow.live_nodes:
            is_data = any(value in self._forward and value.shape != () for value in node.outputs)
            if node.op.endswith("Dataset") or (is_data and "PyFunc" in node.op):
                yield from (value for value in node.inputs if value.dtype not in FLOATS)
            elif is_data and node.op in _PICKING and node.output not in self._gradients:
                yield from (value for value in node.inputs[1:] if value.dtype not in FLOATS)

    def _find_the_rest(self, counters: Counters) -> None:
        influence, read_forward = self._influence, self._influence.read_in(self._forward)
        rest = [variable for variable in influence.writes_of if variable not in self.of]
        counting = [variable for variable in rest if counters.counts(variable)]
        # A step may hold no reader of its batch norms' statistics. They are no scalars, and no plain sums.
        state = [
            variable
            for variable in rest
            if variable not in counting
            if variable in read_forward or not (variable.shape == () or is_running_sum(variable, influence))
        ]
        self._assign((*state, *influence.feeding(influence.operands(state), self._is_computed)), Role.FORWARD)
        self._assign((variable for variable in rest if variable not in counting), Role.OBSERVATION)
        observed = [variable for variable, role in self.of.items() if role is Role.OBSERVATION]
        self._assign(counters.of_metrics([v for v in counting if v not in self.of], observed), Role.OBSERVATION)
        self._assign(counting, Role.UPDATE)
