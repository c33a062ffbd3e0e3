"""plan-precision: decide every dtype, and edit none."""

from __future__ import annotations

import math
from typing import ClassVar

from mprewrite import ops
from mprewrite.analysis.constants import is_weight
from mprewrite.analysis.flow import carries_numbers, executed
from mprewrite.analysis.sizes import Sizes
from mprewrite.analysis.variables.savers import SAVE
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Node, Slot, Use, Value
from mprewrite.ops import CALLERS
from mprewrite.passes.context import Context
from mprewrite.passes.precision.cut import HALF, SINGLE, Cut
from mprewrite.passes.precision.pinning import Pinning, is_narrowing_cast
from mprewrite.report import Decision

_LAUNCH = 512  # What starting one more kernel costs, in bytes written.
_FORBIDDEN = 2**70
_WRITES_NOTHING = ops.VIEWS | CALLERS | ops.STORED
_UPGRADES = {"FusedBatchNorm": "FusedBatchNormV2", "FusedBatchNormGrad": "FusedBatchNormGradV2"}


class PlanPrecision:
    """Pin matmuls to half and hazards to float32; a minimum cut labels the rest so that fewest bytes are written."""

    name: ClassVar[str] = "plan-precision"

    def run(self, context: Context) -> bool:
        # The first fused batch norm has a single dtype, so it can be half only as its successor.
        upgraded = {node: node.op for node in context.training.flow.live_nodes if node.op in _UPGRADES}
        for node in upgraded:
            node.proto.attr["U"].type = FLOAT32
            node.become(_UPGRADES[node.op], keep=list(node.proto.attr))
        pinning = Pinning(context)
        half = _Problem(context, pinning).solve()
        for slot in half:
            slot.node.planned_half.add((slot.attr, slot.position))
        for node, op in upgraded.items():
            if not node.planned_half:
                node.become(op, keep=[name for name in node.proto.attr if name != "U"])
        context.half_variables = [v for v in context.model.variables if any(n.planned_half for n in v.handles)]
        context.report.decisions = _decisions(context, pinning)
        return False


class _Problem:
    def __init__(self, context: Context, pinning: Pinning) -> None:
        self._context, self._pinning, self._cut = context, pinning, Cut()
        self._flow, self._use = flow, use = context.training.flow, context.training.use
        self._sizes = Sizes(flow, use)
        self._vertices: dict[Slot, int] = {}
        for slot in pinning.slots:
            leader, pin = pinning.ties.leader(slot), pinning.pin_of(slot)
            if leader not in self._vertices:
                self._vertices[leader] = self._cut.new_vertex() if pin is None else HALF if pin.is_half else SINGLE
            self._vertices[slot] = self._vertices[leader]
        self._fetched = {value for program in context.model.programs for value in program.fetched_values()}
        self._served = executed(value.node for value in self._fetched)
        self._constants = self._views_of([node.output for node in flow.live_nodes if node.op == "Const"])
        read = [value for variable in context.model.variables for value in use.values_read(variable)]
        self._weights = self._views_of([value for value in read if value.node.op not in ops.LOOKUPS])

    def _views_of(self, values: list[Value]) -> dict[Value, None]:
        def is_view(use: Use) -> bool:
            return carries_numbers(use) and use.node.op in ("Identity", "Reshape", "Transpose", "ExpandDims", "Enter")

        return self._flow.downstream(values, is_view)

    def _vertex(self, slot: Slot | None) -> int:
        return self._vertices.get(slot, SINGLE) if slot else SINGLE

    def solve(self) -> list[Slot]:
        for variable in self._context.model.variables:
            for handle in variable.handles[:1]:
                self._cut.add_saving(self._vertex(Slot(handle, "dtype")), 2 * abs(math.prod(variable.shape or ())))
        for node in self._flow.live_nodes:
            for value in node.outputs:
                if value.dtype == FLOAT32:
                    self._add(value)
        half = self._cut.half_vertices()
        return [slot for slot in self._pinning.slots if self._vertices[slot] in half]

    def _add(self, value: Value) -> None:
        node, producer = value.node, self._vertex(value.slot)
        elements = self._sizes.elements(value) * self._sizes.repeats(node)
        if node.op not in _WRITES_NOTHING or is_weight(node):
            self._cut.add_saving(producer, 2 * elements)
        uses = [use for use in value.uses if not is_narrowing_cast(use.node)]
        if len(uses) < len(value.uses):
            self._cut.add_saving(producer, 2 * elements + _LAUNCH)
        is_stored = value in self._constants or value in self._weights
        if is_stored:
            # Stored values are never widened: that would round them for nothing, and cast them on every run.
            uses = [use for use in uses if self._matters(use)]
        is_loose_end = not (self._fetched or value.uses or is_stored) and node.is_public and value.index == 0
        consumers = [self._vertex(use.slot) for use in uses] + [SINGLE] * (value in self._fetched or is_loose_end)
        narrowing = 0 if value in self._constants else 2 * elements + _LAUNCH
        self._cut.add_tensor(producer, consumers, narrowing, _FORBIDDEN if is_stored else 4 * elements + _LAUNCH)

    def _matters(self, use: Use) -> bool:
        """Savers, summaries and unserved regularizers do not hold a weight back in float32."""
        if use.value.port.is_ref:
            variables = self._use.variables_at.get(use.value, [])
            if not any(use in self._use.of[variable].reads for variable in variables):
                return False
        if use.node.op.endswith(("Summary", SAVE)):
            return False
        is_kept = use.node.op in ops.MATMULS or (not is_weight(use.value.node) and use.value in self._constants)
        return is_kept or not self._served or use.node in self._served or self._context.training.trains


def _decisions(context: Context, pinning: Pinning) -> list[Decision]:
    decisive: dict[Node, Slot] = {}
    for slot in pinning.slots:
        if slot.node not in decisive or (slot.attr, slot.position) in slot.node.planned_half:
            decisive[slot.node] = slot
    decisions = []
    for node, slot in decisive.items():
        pin, is_half = pinning.pin_of(slot), bool(node.planned_half)
        by_cost = "half writes fewer bytes here" if is_half else "casting would cost more than half saves here"
        if node.op in ops.STORED:
            by_cost = f"{'half' if is_half else 'float32'} ops read it"
        dtype = context.half.name if is_half else "float32"
        decisions.append(Decision(*node.key, node.op, dtype, pin.reason if pin else by_cost, node.op in ops.MATMULS))
    return decisions
