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
from mprewrite.analysis.marks import NORM_PART_ATTR, SATURATING_ATTR
from mprewrite.analysis.ties import Ties
from mprewrite.analysis.training.hazards import training_hazards
from mprewrite.analysis.variables.optimizer_state import variables_with_slots
from mprewrite.analysis.variables.use import is_write
from mprewrite.analysis.work import computes
from mprewrite.edit.retyping import is_fetch_adapter, viewed_ref
from mprewrite.idioms.reductions import accumulates_safely
from mprewrite.ir.captures import GRADIENT_ATTR, captures
from mprewrite.ir.dtypes import FLOAT32, HALVES
from mprewrite.ir.graph import Graph, Node, Slot, Use, Value
from mprewrite.ops.families import SLOW_IN_BFLOAT16
from mprewrite.passes.precision.marks import is_marked
from mprewrite.passes.precision.plan import Evidence, Policy
from mprewrite.passes.precision.shrinking import Fit, Weight, faint_rows, find_weights, fits, large_tables
from mprewrite.passes.precision.weights import storage_obstacle, storage_slots
from mprewrite.passes.variant import Variant
from mprewrite.reasons import Reason, Rule


class Rank(enum.IntEnum):
    """The highest rank among tied slots decides."""

    CAUTION = 0  # Float32, unless it is a matmul.
    MATMUL = 1
    HAZARD = 2
    BORN_HALF = 3
    MEASURED = 4
    USER = 5
    IMPOSSIBLE = 6


class Pin(NamedTuple):
    rank: Rank
    is_half: bool
    reason: Reason


# For the rules that --weights half overrides, how well a weight must fit. The others ask for its exact values.
_FIT_NEEDED = {
    **dict.fromkeys((Rule.MAGNITUDE, Rule.LOSS_HEAD), Fit.AS_A_WHOLE),
    **dict.fromkeys((Rule.NEAR_ZERO, Rule.GUARD_TERM), Fit.IN_EACH_ELEMENT),
}


class Pinning:
    """Settles the dtypes that are not left to the cut.

    `slots` lists every float32 dtype that could be half, and `tables` the lookup tables that should be.
    """

    def __init__(self, variant: Variant, policy: Policy, evidence: Evidence) -> None:
        self._variant, self._target, self._policy, self._evidence = variant, variant.target, policy, evidence
        self._model, self._flow, self._use = variant.model, variant.analyses.flow, variant.analyses.use
        self.ties = Ties(self._flow)
        self.slots = [
            slot
            for node in self._flow.live_nodes
            for slot in dict.fromkeys((*node.slots(), *element_slots(node)))
            if slot.dtype == FLOAT32 and not is_narrowing_cast(node)
        ]
        self._pins: dict[Slot, Pin] = {}
        self._tie_norm_parts()
        self._pin_variables()
        self._pin_by_op()
        self._pin_hazards()
        weights = find_weights(self._flow, self._use)
        self._pin(faint_rows(weights, self._flow, variant.target.half), Rank.HAZARD, Rule.NEAR_ZERO())
        self._pin_user_choices(weights)
        self._pin_layer_norms()
        self._pin_alternatives()
        self.tables = self._fitting(large_tables(weights, self._flow))
        shrunk = self._fitting(weights) if policy.stores_all_weights else []
        self._pin_unrelated([*self.tables, *shrunk])
        for weight in shrunk:
            self._pins[self.ties.leader(weight.slots[0])] = Pin(Rank.USER, True, Rule.WEIGHTS_HALF())

    def pin_of(self, slot: Slot) -> Pin | None:
        """Return what settles the slot's dtype, or None if the cut is free to choose."""
        return self._pins.get(self.ties.leader(slot))

    def _pin(self, slots: Iterable[Slot | None], rank: Rank, reason: Reason, is_half: bool = False) -> None:
        for slot in filter(None, slots):
            known = self.pin_of(slot)
            if known is None or (rank, not is_half) > (known.rank, not known.is_half):
                self._pins[self.ties.leader(slot)] = Pin(rank, is_half, reason)

    def _tie_norm_parts(self) -> None:
        """Give a fused layer norm one dtype throughout, as a cast inside it would undo the fusion."""
        for node in (node for node in self._flow.live_nodes if NORM_PART_ATTR in node.proto.attr):
            self.ties.join([slot for slot in (node.output.slot, node.inputs[0].slot) if slot])

    def _pin_variables(self) -> None:
        variables = [variable for variable in self._model.variables if variable.dtype == FLOAT32]
        for variable in variables:
            self.ties.join(storage_slots(variable, self._use))
            self.slots += [Slot(node, "dtype") for node in variable.handles if node.op == "VarHandleOp"]
        self._storage = {slot for variable in variables for slot in storage_slots(variable, self._use)}
        with_slots = variables_with_slots(self._model)
        for variable in variables:
            if self._use.of[variable].writes:
                reason = Rule.VARIABLE("the model writes it")
            elif not self._policy.stores_weights:
                reason = Rule.WEIGHTS_FLOAT32()
            elif obstacle := storage_obstacle(variable, self._model, self._use):
                reason = Rule.VARIABLE(obstacle)
            elif variable in with_slots:
                reason = Rule.VARIABLE("an optimizer keeps state for it")
            else:
                continue
            self._pin(storage_slots(variable, self._use), Rank.IMPOSSIBLE, reason)

    def _pin_by_op(self) -> None:
        for slot, reason in self.ties.fixed.items():
            self._pin([slot], Rank.IMPOSSIBLE, reason)
        for program in self._model.programs:
            self._pin((value.slot for value in program.fed_values()), Rank.IMPOSSIBLE, Rule.FED_OR_FETCHED())
        # A result of arithmetic is free to be half: `retype` gives its name to a float32 stand-in.
        captured = (value.slot for value in captures(self._model).values() if not computes(value.node))
        self._pin(captured, Rank.IMPOSSIBLE, Rule.FIXED_DTYPE("a saved function captures it"))
        for slot in self.slots:
            node = slot.node
            if node.key in self._evidence.pins:
                self._pin([slot], Rank.MEASURED, self._evidence.pins[node.key])
            if slot in self._storage and node.op != "ResourceGatherNd":
                continue
            if impossible := self._fixed_by_place(slot) or self._fixed_by_op(slot):
                self._pin([slot], Rank.IMPOSSIBLE, impossible)
            elif objection := self._target.objection(node):
                self._pin([slot], Rank.MEASURED, objection)
            elif is_marked(node):
                self._pin([slot], Rank.MEASURED, Rule.KEPT_EARLIER())
            elif node.key in self._variant.context.born_half:
                self._pin([slot], Rank.BORN_HALF, Rule.HALF_IN_INPUT(), is_half=True)
            elif node.op in ops.HALF_BY_DEFAULT:
                self._pin([slot], Rank.MATMUL, Rule.MATMUL(), is_half=True)
            elif node.op in SLOW_IN_BFLOAT16 and self._variant.is_arithmetic_slow_in_half:
                self._pin([slot], Rank.CAUTION, Rule.CPU_KERNEL(f"is slow in {self._target.half.name}"))
            elif node.op == "Cast" and slot.attr == "SrcT":
                self._pin([slot], Rank.HAZARD, Rule.CONVERSION())
            elif (rule := ops.record(node.op).kept_by) and not self._is_harmless(node):
                self._pin([slot], Rank.HAZARD, rule())
            elif node.key in self._variant.context.born_float32:
                self._pin([slot], Rank.CAUTION, Rule.FLOAT32_IN_INPUT())

    def _is_harmless(self, node: Node) -> bool:
        """Return whether an op of a kind that stays float32 sums in float32 anyway, or may overflow."""
        may_overflow = SATURATING_ATTR in node.proto.attr
        return may_overflow or self._target.averages_in_float32(node) or accumulates_safely(node, self._flow)

    def _fixed_by_place(self, slot: Slot) -> Reason | None:
        """Return why the model's users or its variables need this dtype to stay, if they do."""
        node = slot.node
        if node.op in ops.PLACEHOLDERS or is_fetch_adapter(node):
            return Rule.FED_OR_FETCHED()
        if is_write(node) or node.op in ops.VARIABLES or (node.op in ops.RESOURCE_READS and slot not in self._storage):
            return Rule.FIXED_DTYPE("it reads or updates a float32 variable")
        if node.signature and slot.attr in node.signature.ref_attrs:
            return Rule.FIXED_DTYPE("it passes a variable by reference")
        if node.op == "Enter" and self._shows_writes(node.inputs[0]):
            return Rule.FIXED_DTYPE("a cast ahead of the loop would hide the loop's updates to its variable")
        if node.op == "IdentityN" and GRADIENT_ATTR in node.proto.attr:
            return Rule.FIXED_DTYPE("it carries a custom gradient, which expects float32")
        if is_weight(node):
            return None if self._policy.stores_weights else Rule.WEIGHTS_FLOAT32()
        is_feedable = node.op == "Const" and node.is_public
        return Rule.FIXED_DTYPE("it is a top-level constant, which users may feed") if is_feedable else None

    def _fixed_by_op(self, slot: Slot) -> Reason | None:
        """Return why the op cannot run in half at all, if it cannot."""
        rule = ops.record(slot.node.op).kept_by
        if rule and slot.node.is_stateful:
            return Rule.STATEFUL_OP()
        if is_weight(slot.node) or self._target.supports(slot):
            return None
        return rule() if rule and rule is not Rule.UNKNOWN_OP else Rule.NO_KERNEL(self._target.half.name)

    def _shows_writes(self, value: Value) -> bool:
        variables = self._use.variables_at.get(viewed_ref(value) or value, [])
        return any(self._use.of[variable].writes for variable in variables)

    def _pin_hazards(self) -> None:
        policy, flow = self._policy, self._flow
        # Nothing is known of what an uncalled alternative is given, so the called function decides for both.
        unknown = {Slot(node, "T") for node in flow.alternative_parameters if not flow.sites.get(node.graph)}
        for hazard in (
            *training_hazards(self._variant.training, policy.scales_loss, policy.allows_unscaled_gradients),
            *self._variant.hazards(self._evidence.sizes),
        ):
            readers = [use.slot for use in hazard.value.uses if carries_numbers(use)] if hazard.covers_readers else []
            rank = Rank.HAZARD if hazard.covers_matmuls else Rank.CAUTION
            self._pin((slot for slot in (hazard.value.slot, *readers) if slot not in unknown), rank, hazard.reason)

    def _pin_user_choices(self, weights: list[Weight]) -> None:
        # With --weights half, keeping every op asks for smaller files and float32 arithmetic.
        stored = {slot for weight in weights for slot in weight.slots if self._policy.stores_all_weights}
        for slot in self.slots:
            choice = self._policy.patterns.get(slot.node)
            if choice and not (choice == (False, "*") and slot in stored):
                is_half, pattern = choice
                self._pin([slot], Rank.USER, (Rule.FORCE_HALF if is_half else Rule.KEEP_FLOAT32)(pattern), is_half)

    def _pin_layer_norms(self) -> None:
        """Keep a fused layer norm float32 if its input has to be: the mean that it takes off may dwarf the rest."""
        for norm in (node for node in self._flow.live_nodes if _is_layer_norm(node)):
            moved = self._flow.upstream(norm.inputs[:1], self._is_passed_on)
            pins = (self.pin_of(value.slot) for value in moved if value.slot and computes(value.node))
            if pin := next((pin for pin in pins if pin and not pin.is_half), None):
                self._pin([norm.output.slot], Rank.CAUTION, pin.reason)

    def _is_passed_on(self, use: Use) -> bool:
        return carries_numbers(use) and self._flow.is_copy(use)

    def _pin_alternatives(self) -> None:
        """Keep a function float32 if the one that it may be swapped for is: no analysis or check sees it run."""
        flow = self._flow
        for called, others in alternatives(flow.model).items():
            if called in flow.sites and (kept := self._float32_need(flow.with_callees([called]))):
                nodes = (
                    node for graph in flow.with_callees(others) for node in graph if node.op in ops.HALF_BY_DEFAULT
                )
                reason = Rule.SWAP(kept.origin)
                self._pin((node.output.slot for node in nodes), Rank.MEASURED, reason)

    def _float32_need(self, graphs: Iterable[Graph]) -> Node | None:
        for node in (node for graph in graphs for node in graph):
            pin = self.pin_of(slot) if node.outputs and (slot := node.output.slot) else None
            matters = pin and not pin.is_half and (node.op in ops.HALF_BY_DEFAULT or pin.reason.rule is Rule.MAGNITUDE)
            if matters or node.key in self._evidence.pins:
                return node
        return None

    def _fitting(self, weights: list[Weight]) -> list[Weight]:
        """Return the weights that half holds as well as their pins demand."""
        needed = {weight: fit for weight in weights if (fit := self._fit_needed(weight))}
        known = self._variant.fits
        unread = [weight for weight in needed if weight.source not in known]
        found = fits(unread, self._model, self._target.half)
        known |= {weight.source: found.get(weight, Fit.POORLY) for weight in unread}
        return [weight for weight, fit in needed.items() if known[weight.source] >= fit]

    def _fit_needed(self, weight: Weight) -> Fit | None:
        """Return how well the weight must fit to be stored in half, or None if a pin settles its dtype anyway."""
        pin = self.pin_of(weight.slots[0])
        if pin is None:
            return Fit.AS_A_WHOLE
        return _FIT_NEEDED.get(pin.reason.rule) if self._policy.stores_all_weights else None

    def _pin_unrelated(self, shrunk: list[Weight]) -> None:
        """Pin to float32 each op with no path to or from a half op, except the lookups in weights stored in half."""
        flow = self._flow
        roots = [slot.node for slot in self.slots if (pin := self.pin_of(slot)) and pin.is_half]
        outputs = [value for node in roots for value in node.outputs]
        after = flow.downstream(outputs)
        # Weights that a model casts to half by itself can be stored that way too.
        narrowed = [node.inputs[0] for node in flow.live_nodes if is_narrowing_cast(node, self._target.half.dtype)]
        related = flow.upstream(outputs) | after
        related |= flow.upstream(
            [use.value for value in after for use in flow.sources(value) if carries_numbers(use)],
            lambda use: carries_numbers(use) and use.node.op in ops.MOVEMENT,
        )
        sources = flow.upstream(narrowed, lambda use: use.node.op in ("Identity", "GatherV2") and carries_numbers(use))
        related.update((value, None) for value in sources if value.slot in self._storage or is_weight(value.node))
        related.update((value, None) for weight in shrunk for value in (*weight.on_the_way, *weight.rows))
        leaders = {self.ties.leader(value.slot) for value in related if value.slot}
        for slot in self.slots:
            node = slot.node
            if self.ties.leader(slot) not in leaders and not (
                node.op in ops.SHAPE_READERS and node.inputs[0] in related
            ):
                self._pin([slot], Rank.CAUTION, Rule.UNRELATED())


def _is_layer_norm(node: Node) -> bool:
    """Return whether the node is a batch norm that takes its statistics from a reshaped tensor, as in Keras 2."""
    return node.op in ops.FUSED_NORMS and node.attr("is_training").b and node.inputs[0].node.op == "Reshape"


def is_narrowing_cast(node: Node, to: int | None = None) -> bool:
    """Return whether the node casts float32 to half. Such a cast takes whatever dtype its producer gets."""
    if node.op != "Cast" or node.type_of("SrcT") != FLOAT32 or is_fetch_adapter(node):
        return False
    return node.output.dtype in HALVES if to is None else node.output.dtype == to
