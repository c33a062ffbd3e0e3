"""Which dtypes are settled before the cut, and why."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from mprewrite import ops
from mprewrite.analysis.constants import is_weight
from mprewrite.analysis.containers import element_slots
from mprewrite.analysis.flow import carries_numbers
from mprewrite.analysis.implementations import alternatives
from mprewrite.analysis.numerics.hazards import Hazards
from mprewrite.analysis.ties import Ties
from mprewrite.analysis.training.hazards import training_hazards
from mprewrite.analysis.variables.optimizer_state import variables_with_slots
from mprewrite.analysis.variables.use import is_write
from mprewrite.edit.retyping import is_stand_in, viewed_ref
from mprewrite.ir.dtypes import FLOAT32, HALVES
from mprewrite.ir.graph import Graph, Node, Slot, Value
from mprewrite.ops import HALF_CAPABLE
from mprewrite.passes.context import Context
from mprewrite.passes.precision.weights import KEPT_BY_OPTION, measure_spreads, storage_obstacle, storage_slots
from mprewrite.passes.selection import user_choices
from mprewrite.reasons import Rule
from mprewrite.targets.kernels import cpu_objection, has_half_kernels

KEPT_ATTR = "_mprewrite_float32"  # Marks a matmul that a rewrite kept, so that the next one keeps it too.
UNRELATED = "its value flows neither to nor from a half matmul"


class Rank(enum.IntEnum):
    """The highest rank among tied slots decides."""

    CAUTION = 0
    MATMUL = 1
    HAZARD = 2
    BORN_HALF = 3
    MEASURED = 4
    USER = 5
    IMPOSSIBLE = 6


class Pin(NamedTuple):
    rank: Rank
    is_half: bool
    reason: str


class Pinning:
    def __init__(self, context: Context) -> None:
        self._context, self._flow, self._use = context, context.training.flow, context.training.use
        self.ties = Ties(self._flow)
        self.slots = [
            slot
            for node in self._flow.live_nodes
            for slot in dict.fromkeys((*node.slots(), *element_slots(node)))
            if slot.dtype == FLOAT32 and not is_narrowing_cast(node)
        ]
        self._pins: dict[Slot, Pin] = {}
        self._choices = user_choices(context.model, context.options)
        self._pin_variables()
        self._pin_by_op()
        self._pin_hazards()
        self._pin_user_choices()
        self._pin_alternatives()
        self._pin_unrelated()

    def pin_of(self, slot: Slot) -> Pin | None:
        return self._pins.get(self.ties.leader(slot))

    def _pin(self, slots: Iterable[Slot | None], rank: Rank, reason: str, is_half: bool = False) -> None:
        for slot in filter(None, slots):
            known = self.pin_of(slot)
            if known is None or (rank, not is_half) > (known.rank, not known.is_half):
                self._pins[self.ties.leader(slot)] = Pin(rank, is_half, reason)

    def _pin_variables(self) -> None:
        variables = [variable for variable in self._context.model.variables if variable.dtype == FLOAT32]
        for variable in variables:
            self.ties.join(storage_slots(variable, self._use))
            self.slots += [Slot(node, "dtype") for node in variable.handles if node.op == "VarHandleOp"]
        self._storage = {slot for variable in variables for slot in storage_slots(variable, self._use)}
        with_slots = variables_with_slots(self._context.model)
        for variable in variables:
            obstacle = storage_obstacle(self._context, variable, self._use)
            if obstacle := obstacle or "it has optimizer slots" * (variable in with_slots):
                self._pin(storage_slots(variable, self._use), Rank.IMPOSSIBLE, obstacle)

    def _pin_by_op(self) -> None:
        context = self._context
        for slot, reason in self.ties.fixed.items():
            self._pin([slot], Rank.IMPOSSIBLE, reason)
        for program in context.model.programs:
            self._pin((value.slot for value in program.fed_values()), Rank.IMPOSSIBLE, "the user feeds it")
        for slot in self.slots:
            node = slot.node
            if node.key in context.pins:
                self._pin([slot], Rank.MEASURED, context.pins[node.key])
            if slot in self._storage and node.op != "ResourceGatherNd":
                continue
            if impossible := self._impossibility(slot):
                self._pin([slot], Rank.IMPOSSIBLE, impossible)
            elif objection := cpu_objection(node, context.half):
                self._pin([slot], Rank.MEASURED, objection)
            elif KEPT_ATTR in node.proto.attr:
                self._pin([slot], Rank.MEASURED, "an earlier rewrite kept it")
            elif node.key in context.born_half:
                self._pin([slot], Rank.BORN_HALF, "it was half in the input", is_half=True)
            elif node.op in ops.MATMULS:
                self._pin([slot], Rank.MATMUL, "it is a matmul or convolution", is_half=True)
            elif node.op == "Cast" and slot.attr == "SrcT":
                self._pin([slot], Rank.HAZARD, "it converts to another type")
            elif node.op not in HALF_CAPABLE:
                self._pin([slot], Rank.HAZARD, (ops.record(node.op).kept_by or Rule.UNKNOWN_OP)().text)

    def _impossibility(self, slot: Slot) -> str:
        node, options = slot.node, self._context.options
        if node.op in ops.PLACEHOLDERS or is_stand_in(node):
            return "users feed or fetch it as float32"
        if is_write(node) or node.op in ops.VARIABLES or (node.op in ops.RESOURCE_READS and slot not in self._storage):
            return "it reads or updates a float32 variable"
        if any(port.is_ref and port.attr == slot.attr for port in node.input_ports):
            return "it passes a variable by reference"
        if node.op == "Enter" and self._shows_writes(node.inputs[0]):
            return "a cast ahead of the loop would hide the loop's updates to its variable"
        if node.op == "IdentityN" and "_gradient_op_type" in node.proto.attr:
            return "it carries a custom gradient, which expects float32"
        if is_weight(node):
            return KEPT_BY_OPTION if options.weights == "float32" or "store-weights" in options.skip else ""
        if node.op == "Const" and node.is_public:
            return "it is a top-level constant, which users may feed"
        if node.op not in HALF_CAPABLE and node.is_stateful:
            return "its op keeps state or is unknown"
        if not has_half_kernels(slot, self._context.half) and ops.record(node.op).kept_by in (None, Rule.UNKNOWN_OP):
            return f"it has no {self._context.half.name} kernel on both GPU and CPU"
        return (
            ""
            if has_half_kernels(slot, self._context.half)
            else (ops.record(node.op).kept_by or Rule.UNKNOWN_OP)().text
        )

    def _shows_writes(self, value: Value) -> bool:
        variables = self._use.variables_at.get(viewed_ref(value) or value, [])
        return any(self._use.of[variable].writes for variable in variables)

    def _pin_hazards(self) -> None:
        context, training = self._context, self._context.training
        scaled = {value for step in training.steps for value in step.region.values}
        spreads = measure_spreads(context, self._flow.live_nodes, self._use)
        is_unscaled_allowed = context.loss_scale is None
        is_scaled = context.loss_scale is not None and "loss-scale" not in context.options.skip
        for hazard in (
            *training_hazards(training, is_scaled, is_unscaled_allowed),
            *Hazards(self._flow, context.half, spreads, scaled),
        ):
            readers = [use.slot for use in hazard.value.uses if carries_numbers(use)] if hazard.spreads else []
            self._pin(
                [hazard.value.slot, *readers], Rank.HAZARD if hazard.beats_matmuls else Rank.CAUTION, hazard.reason
            )

    def _pin_user_choices(self) -> None:
        for slot in self.slots:
            if slot.node in self._choices:
                is_half, pattern = self._choices[slot.node]
                self._pin([slot], Rank.USER, f"--{'force-half' if is_half else 'keep-float32'} {pattern}", is_half)

    def _pin_alternatives(self) -> None:
        """No analysis or check sees a function that only a swap puts to use, so it follows the one that is called."""
        flow = self._flow
        for called, others in alternatives(flow.model).items():
            if called in flow.sites and (kept := self._float32_need(flow.with_callees([called]))):
                nodes = (node for graph in flow.with_callees(others) for node in graph if node.op in ops.MATMULS)
                reason = f"TensorFlow may run it in place of {kept.origin}, which needs float32"
                self._pin((node.output.slot for node in nodes), Rank.MEASURED, reason)

    def _float32_need(self, graphs: Iterable[Graph]) -> Node | None:
        for node in (node for graph in graphs for node in graph):
            pin = self.pin_of(slot) if node.op in ops.MATMULS and (slot := node.output.slot) else None
            if node.key in self._context.pins or (pin and not pin.is_half):
                return node
        return None

    def _pin_unrelated(self) -> None:
        flow = self._flow
        roots = [slot.node for slot in self.slots if (pin := self.pin_of(slot)) and pin.is_half]
        outputs = [value for node in roots for value in node.outputs]
        after = flow.downstream(outputs)
        # Weights that a model casts to half by itself can be stored that way too.
        narrowed = [node.inputs[0] for node in flow.live_nodes if is_narrowing_cast(node, self._context.half.dtype)]
        related = flow.upstream(outputs) | after
        related |= flow.upstream(
            [use.value for value in after for use in flow.sources(value) if carries_numbers(use)],
            lambda use: carries_numbers(use) and use.node.op in ops.MOVEMENT,
        )
        sources = flow.upstream(narrowed, lambda use: use.node.op in ("Identity", "GatherV2") and carries_numbers(use))
        related.update((value, None) for value in sources if value.slot in self._storage or is_weight(value.node))
        leaders = {self.ties.leader(value.slot) for value in related if value.slot}
        for slot in self.slots:
            node = slot.node
            if self.ties.leader(slot) not in leaders and not (
                node.op in ops.SHAPE_READERS and node.inputs[0] in related
            ):
                self._pin([slot], Rank.CAUTION, UNRELATED)


def is_narrowing_cast(node: Node, to: int | None = None) -> bool:
    """Such a cast takes whatever its producer becomes."""
    if node.op != "Cast" or node.type_of("SrcT") != FLOAT32 or is_stand_in(node):
        return False
    return node.output.dtype in HALVES if to is None else node.output.dtype == to
