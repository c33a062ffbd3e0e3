"""plan-precision: make the plan, which says which float32 dtypes become half and why.

The graph:               The labels it gets:
    x = Placeholder()        float32   pinned: it is fed
    w, v = variables         half      only half ops read them, and nothing writes them
    a = MatMul(x, w)         half      pinned: a matmul
    r = Relu(a)              half      by cost: float32 would need two more casts
    b = MatMul(r, v)         half      pinned: a matmul
    y = Softmax(b)           float32   pinned: a softmax

`pinning` fixes the dtype slots that a rule decides. A minimum cut labels the rest, so that the fewest bytes are
written, casts included.

It leaves the model alone: insert-casts and store-weights carry the plan out. Dtypes other than float32 get no label.
"""

from __future__ import annotations

import math
from collections import defaultdict

from mprewrite import ops
from mprewrite.analysis.constants import is_weight
from mprewrite.analysis.flow import carries_numbers, executed
from mprewrite.analysis.sizes import Sizes
from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.analysis.variables.savers import SAVE
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Node, Slot, Use, Value
from mprewrite.ops import CALLERS
from mprewrite.ops.schema import Math
from mprewrite.passes.precision.cut import HALF, SINGLE, Cut
from mprewrite.passes.precision.pinning import Pinning, is_narrowing_cast
from mprewrite.passes.precision.plan import Choice, Evidence, Plan, Policy
from mprewrite.passes.variant import Variant
from mprewrite.reasons import Reason, Rule

_REARRANGING = ops.computing(Math.COPY) & ops.VIEWS - ops.SWITCHES | {"Transpose"}  # A weight stays one through these.
_FORBIDDEN = 2**70
_WORTH_ANY_CAST = 2**60
_WRITES_NOTHING = ops.VIEWS | CALLERS | ops.STORED


def make_plan(variant: Variant, policy: Policy, evidence: Evidence) -> Plan:
    """Pin matmuls to half and hazards to float32, and label the rest so that the fewest bytes are written."""
    pinning = Pinning(variant, policy, evidence)
    half = set(_Problem(variant, pinning).solve())
    by_node: dict[Node, list[Slot]] = defaultdict(list)
    for slot in pinning.slots:
        by_node[slot.node].append(slot)
    choices = {}
    for node, slots in by_node.items():
        narrow = [slot for slot in slots if slot in half]
        pin = pinning.pin_of(narrow[-1] if narrow else slots[0])
        reason = pin.reason if pin else _reason_by_cost(node, bool(narrow))
        places = tuple(sorted({(slot.attr, slot.position) for slot in narrow}))
        choices[node.serial] = Choice(node.key, node.origin_op, places, reason)
    return Plan(choices)


def _reason_by_cost(node: Node, is_half: bool) -> Reason:
    if node.op in ops.STORED:
        return Rule.READERS("half" if is_half else "float32")
    return Rule.COST("half writes fewer bytes here" if is_half else "casting would cost more than half saves here")


class _Problem:
    """The minimum cut of one model: a vertex for each set of tied dtypes, and an edge for each possible cast."""

    def __init__(self, variant: Variant, pinning: Pinning) -> None:
        self._variant, self._target, self._pinning, self._cut = variant, variant.target, pinning, Cut()
        self._flow, self._use = flow, use = variant.analyses.flow, variant.analyses.use
        self._sizes = Sizes(flow, use)
        self._vertices: dict[Slot, int] = {}
        for slot in pinning.slots:
            leader, pin = pinning.ties.leader(slot), pinning.pin_of(slot)
            if leader not in self._vertices:
                self._vertices[leader] = self._cut.new_vertex() if pin is None else HALF if pin.is_half else SINGLE
            self._vertices[slot] = self._vertices[leader]
        self._fetched = {value for program in variant.model.programs for value in program.fetched_values()}
        self._served = executed(value.node for value in self._fetched)
        self._constants = self._views_of([node.output for node in flow.live_nodes if node.op == "Const"])
        read = [value for variable in variant.model.variables for value in use.values_read(variable)]
        self._weights = self._views_of([value for value in read if value.node.op not in ops.LOOKUPS])

    def _views_of(self, values: list[Value]) -> dict[Value, None]:
        def is_view(use: Use) -> bool:
            return carries_numbers(use) and use.node.op in _REARRANGING

        return self._flow.downstream(values, is_view)

    def _vertex(self, slot: Slot | None) -> int:
        return self._vertices.get(slot, SINGLE) if slot else SINGLE

    def solve(self) -> list[Slot]:
        """Return the dtype slots that become half."""
        for variable in self._variant.model.variables:
            for handle in variable.handles[:1]:
                elements = abs(math.prod(variable.shape or ()))
                self._cut.add_saving(self._vertex(Slot(handle, "dtype")), self._target.saving(elements))
        for table in self._pinning.tables:
            self._cut.add_saving(self._vertex(table.slots[0]), _WORTH_ANY_CAST)
        for node in self._flow.live_nodes:
            for value in node.outputs:
                if value.dtype == FLOAT32:
                    self._add(value)
        half = self._cut.half_vertices()
        return [slot for slot in self._pinning.slots if self._vertices[slot] in half]

    def _add(self, value: Value) -> None:
        node, producer = value.node, self._vertex(value.slot)
        elements = self._sizes.elements(value) * self._sizes.repeats(node)
        if self._gains_from_half(value):
            self._cut.add_saving(producer, self._target.saving(elements))
        uses = [use for use in value.uses if not is_narrowing_cast(use.node)]
        if len(uses) < len(value.uses):
            self._cut.add_saving(producer, self._target.narrowing_cost(elements))
        is_stored = value in self._constants or value in self._weights
        if is_stored:
            # The cut never widens a stored value: that would round it for nothing, and cast it on every run.
            uses = [use for use in uses if self._matters(use)]
        is_loose_end = not (self._fetched or value.uses or is_stored) and node.is_public and value.index == 0
        consumers = [self._vertex(use.slot) for use in uses]
        if value in self._fetched or is_loose_end:
            consumers.append(SINGLE)
        narrowing = 0 if value in self._constants else self._target.narrowing_cost(elements)
        widening = _FORBIDDEN if is_stored and producer != HALF else self._target.widening_cost(elements)
        self._cut.add_tensor(producer, consumers, narrowing, widening)

    def _gains_from_half(self, value: Value) -> bool:
        node = value.node
        if node.op in ops.ELEMENTWISE and self._variant.is_arithmetic_slow_in_half:
            # What is kept for the backward pass saves memory all the same.
            return not looks_backward(node) and any(looks_backward(use.node) for use in value.uses)
        return node.op not in _WRITES_NOTHING or is_weight(node)

    def _matters(self, use: Use) -> bool:
        """Return whether this reader has a say in a weight's dtype. Savers, summaries and unserved losses don't."""
        if use.value.port.is_ref:
            variables = self._use.variables_at.get(use.value, [])
            if not any(use in self._use.of[variable].reads for variable in variables):
                return False
        if use.node.op.endswith(("Summary", SAVE)):
            return False
        is_kept = use.node.op in ops.MATMULS or (not is_weight(use.value.node) and use.value in self._constants)
        return is_kept or not self._served or use.node in self._served or self._variant.training.trains
