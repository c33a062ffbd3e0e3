"""Follow the optimizer's side of training through the variables that hold its state."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from mprewrite import ops
from mprewrite.analysis.constants import source_of
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.training.influence import Influence
from mprewrite.analysis.training.scaled_region import ScaledRegion
from mprewrite.analysis.variables.use import VariableUse, is_write
from mprewrite.ir.graph import ARGUMENT, Node, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure
from mprewrite.ops import CALLERS

_HOLDS_NO_DATA = CALLERS | ops.VARIABLES | ops.RESOURCE_READS | ops.CONTAINER_OPS
_SUMS = ("Add", "AddV2", "Sub")
_ADDING = re.compile("Add|Sub|Apply")


class Updates:
    """Finds the tensors that the optimizer computes, between the finished gradients and the writes."""

    def __init__(
        self, flow: Flow, use: VariableUse, writes: Mapping[Node, list[Variable]], regions: list[ScaledRegion]
    ) -> None:
        self._flow, self._use, self._writes, self._regions = flow, use, writes, regions
        self._passes = flow.upstream(value for region in regions for value in region.anchors)

    @cached_property
    def from_slots(self) -> dict[Value, None]:
        """The tensors computed from optimizer slots: variables that gradients write and no forward pass reads."""

        def onward(value: Value) -> Iterator[Value]:
            for use in filter(carries_numbers, value.uses):
                yield from self._slot_reads(use.node) if use.node in self._writes else self._flow.targets(use)

        fed = (use.node for region in self._regions for value in region.tainted for use in value.uses)
        return closure((read for node in fed if node in self._writes for read in self._slot_reads(node)), onward)

    def _slot_reads(self, write: Node) -> Iterator[Value]:
        for variable in self._writes[write]:
            if not self.feeds_a_pass(variable):
                yield from self._use.values_read(variable)

    def feeds_a_pass(self, variable: Variable) -> bool:
        """Return whether gradients are computed from the variable."""
        return any(read in self._passes for read in self._use.values_read(variable))

    def changed_by(self, writes: Iterable[Node]) -> dict[Variable, None]:
        """Return the variables of these writes, and the slots and weights that are updated from them."""
        written = (variable for write in writes for variable in self._writes[write])
        return self.influence.fed_by(written, lambda value: value not in self.values)

    def state_of(self, writes: Iterable[Node]) -> dict[Variable, None]:
        """Return what these writes change, and the written variables that it depends on, such as a step counter."""
        changed = self.changed_by(writes)
        return changed | self.influence.feeding(self.influence.operands(changed), self._passes.__contains__)

    @cached_property
    def influence(self) -> Influence:
        return Influence(self._flow, self._use, self._writes)

    @cached_property
    def values(self) -> dict[Value, None]:
        """The tensors that trained weights are updated from, excluding the forward and backward passes."""
        return self.leading_to(variable for variable in self._use.of if variable.trainable is not False)

    def leading_to(self, variables: Iterable[Variable]) -> dict[Value, None]:
        """Return the tensors that the variables are updated from, through slots but not through the passes."""
        variable_read = {value: variable for variable in self._use.of for value in self._use.values_read(variable)}

        def operands(variable: Variable) -> list[Value]:
            uses = (use for write in self._use.of[variable].writes for use in write.node.reads())
            return [use.value for use in uses if carries_numbers(use) and use.value not in self._passes]

        def sources(value: Value) -> list[Value]:
            stored = operands(variable_read[value]) if value in variable_read else []
            uses = filter(carries_numbers, self._flow.sources(value))
            return stored + [use.value for use in uses if use.value not in self._passes]

        return closure((value for variable in variables for value in operands(variable)), sources)

    def without_gradients(self) -> list[Node]:
        """Return the writes that add layers' results to a layer's weights, as hand-written backpropagation does."""
        flow = self._flow
        layers = [node for node in flow.live_nodes if node.op in ops.MATMULS]
        # The weight is the right operand, or the left if the right is not stored. So a recurrent state does not count.
        right = [node.inputs[1] for node in layers if len(node.inputs) > 1]
        left = [node.inputs[0] for node in layers if source_of(node.inputs[-1], flow).node.op not in ops.STORED]
        operands = flow.upstream([*right, *left], lambda use: carries_numbers(use) and use.node.op not in ops.MATMULS)
        computed, found = flow.downstream(node.output for node in layers), []
        for write, written in self._writes.items():
            reads = {read for each in written if each.trainable is not False for read in self._use.values_read(each)}
            value = write.inputs[-1]
            is_sum = value.node.op in _SUMS and any(source_of(term, flow) in reads for term in value.node.inputs)
            adds = is_sum if write.op in ops.ASSIGNMENTS else bool(_ADDING.search(write.op))
            if adds and reads & operands.keys() and any(operand in computed for operand in write.inputs):
                found.append(write)
        return found

    def take_outside_gradients(self) -> bool:
        """Return whether more than a scalar reaches the updates from a feed, a queue or an accumulator."""
        return any(value.shape != () and self._comes_from_outside(value) for value in self.values)

    def _comes_from_outside(self, value: Value) -> bool:
        node = value.node
        if node.op == ARGUMENT or node.op in ops.PLACEHOLDERS:
            return value not in self._flow.crossed_from
        return node.is_stateful and not (node.op in _HOLDS_NO_DATA or is_write(node) or ops.is_random(node.op))
