"""conditional-apply: skip a training step whose gradients are not finite, and keep the loss scale up to date.

Before:
    flag   = gradients_are_finite
    update = ApplyGradientDescent(w, rate, grad)

After:
    skipped_steps += 0 if flag else 1
    loss_scale     = doubled after enough good_steps if flag, else halved
    skip, go       = Switch(flag, flag)   waits for the two lines above
    gated          = ApplyGradientDescent(w, rate, grad, ^go)
    update         = NoOp(^Merge(skip, Identity(go, ^gated)))

That is the form at the top level. In a function the writes move into an If.

It leaves alone the writes that are not updates: metrics, data cursors and random seeds. An update that runs before
the gradients is undone on a skipped step. Forward state, and any update that no flag covers, takes finite values only.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from mprewrite import ops
from mprewrite.analysis.constants import source_of, uniform_value
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.training.roles import VariableRole
from mprewrite.analysis.training.step_writes import SkipPlan, StepCallers
from mprewrite.analysis.training.steps import Step, Training
from mprewrite.analysis.variables.use import is_write
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import always_run
from mprewrite.edit.variables.changes import handle_in
from mprewrite.ir.dtypes import FLOATS, INT64
from mprewrite.ir.graph import Node, Value
from mprewrite.ir.model import Variable
from mprewrite.loss_scale import LossScale
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.precision.plan import Plan
from mprewrite.passes.training.gating.callers import CallerGates
from mprewrite.passes.training.gating.finite_writes import (
    is_protected,
    take_finite_values_only,
    written_position,
    zero_what_is_not_finite,
)
from mprewrite.passes.training.gating.numeric_checks import hold_back_numeric_checks
from mprewrite.passes.training.gating.restores import add_restores
from mprewrite.passes.training.gating.writes import IsHeld, gate_in_place, gate_with_if
from mprewrite.passes.training.next_scale import next_scale
from mprewrite.passes.training.step_state import StepState
from mprewrite.wording import counted

_SMALLEST_EPSILON = 2.0**-126  # It turns 0 / 0 into 0, and changes nothing else.
_MANUAL_UPDATE_DETAIL = (
    "updates weights, but from no backward pass that TensorFlow built, so nothing is scaled and a small "
    "hand-written gradient may underflow; use a tape, or --dtype bfloat16"
)


@named_pass("conditional-apply")
def conditional_apply(context: Context) -> bool:
    """Make each step's updates wait for its flag, and update the loss scale."""
    if context.loss_scale is None or not (context.steps or context.plan.half_ops()):
        return False
    # Use the analysis from before loss-scale edited the model, to which the steps belong.
    training = context.steps[0].training if context.steps else context.analyses.training
    manual_updates = training.updates.without_gradients() if training.writes and not training.trains else []
    has_own_skips = any(map(_has_own_skipping, training.steps))
    overflowing = _forward_state_from_half_ops(training, context.plan) if has_own_skips else []
    if manual_updates:
        context.note("warning", manual_updates[0], _MANUAL_UPDATE_DETAIL)
    elif not training.unscalable_passes and all(map(_has_own_skipping, training.steps)):
        is_edited = [_protect(write, training, context) for write in overflowing]
        return any(is_edited)
    flags = {state: state.flag for state in context.steps if state.flag is not None}
    for state, flag in flags.items():
        hold_back_numeric_checks(state, flag, context.analyses.flow)
    skipping = SkipPlan(training, {state.step: flag for state, flag in flags.items()})
    writes = dict.fromkeys([*_unprotected_writes(training, skipping), *overflowing])
    is_edited = [_protect(write, training, context, skipping.undone.get(write, False)) for write in writes]
    _protect_unchecked_updates(list(flags), training, context)
    if flags:
        _gate_steps(flags, skipping, context.loss_scale, context)
    return bool(flags) or any(is_edited)


def _protect(write: Node, training: Training, context: Context, or_zero: bool = False) -> bool:
    if take_finite_values_only(write, training.writes[write], or_zero):
        context.note("finite-only", write, "is not held back by a flag, so it takes finite values only")
        return True
    context.note("warning", write, "cannot wait for the flag, and may write values that are not finite")
    return False


def _protect_unchecked_updates(states: list[StepState], training: Training, context: Context) -> None:
    """Keep NaN out of the risky updates that no flag can test, because they are computed after or within a write."""
    for use in dict.fromkeys(use for state in states for use in state.risky.unchecked):
        if use.position != written_position(use.node):  # Such as the rate of an optimizer's op.
            zero_what_is_not_finite(use)
        elif not is_protected(use.node):
            _protect(use.node, training, context)
    for node, position in (use for state in states for use in state.risky.zero_epsilons):
        old = node.inputs[position]
        node.set_input(position, Builder.beside(node).within(old).constant(_SMALLEST_EPSILON, old.dtype))


def _gate_steps(flags: dict[StepState, Value], skipping: SkipPlan, rule: LossScale, context: Context) -> None:
    flow, training = context.analyses.flow, context.steps[0].training
    states = {state.step: state for state in flags}
    callers = StepCallers(training, skipping.by_graph)
    # Gating replaces writes by copies, so query the originals first.
    nodes = [node for writes in skipping.by_graph.values() for node in writes.waiting | writes.early]
    nodes += [node for writers in callers.writers.values() for node in writers]
    updates = {node: skipping.updates_under(node) for node in nodes}
    gates = {}
    for state, flag in flags.items():
        early = [node for node, steps in skipping.by_graph[state.step.graph].early.items() if state.step in steps]
        changed = {node: [v for write in updates[node] for v in training.writes[write]] for node in early}
        gates[state.step] = _update_state(state, _restore_early_writes(changed, state, flag, flow), rule, flow)
    for graph, writes in skipping.by_graph.items():
        _order_updates([state for state in flags if state.step.graph is graph], gates)
        for steps, nodes in _by_steps(writes.waiting).items():
            flag = states[steps[0]].builder.all_of([gates[step] for step in steps])
            _gate(nodes, states[steps[0]], flag, flow, _is_one_of([write for n in nodes for write in updates[n]]))
        for step in (step for step in states if step.graph is graph):
            count = sum(step in steps for steps in (writes.waiting | writes.early).values())
            context.note("gated", step.name, f"{_updates_are(count)} skipped when a gradient is not finite")
    own_flags = {graph: [flags[state] for state in flags if state.step.graph is graph] for graph in skipping.by_graph}
    is_held = _is_one_of([write for writes in updates.values() for write in writes])
    for caller, count in CallerGates(callers, own_flags, flow).apply(updates.get, is_held):
        detail = f"{_updates_are(count)} skipped when every step that it calls is"
        context.note("gated", caller.origin, detail)


def _updates_are(count: int) -> str:
    return counted(count, "update is", "updates are")


def _has_own_skipping(step: Step) -> bool:
    return step.own_scaler is not None and step.own_scaler.skips_bad_steps


def _is_one_of(writes: list[Node]) -> IsHeld:
    serials = {write.serial for write in writes}
    return lambda node: node.serial in serials


def _unprotected_writes(training: Training, skipping: SkipPlan) -> Iterator[Node]:
    """Yield the writes through which an overflow could reach a weight or forward state, despite the flags."""
    flow, roles = training.flow, training.roles
    covered = {
        w for writes in skipping.by_graph.values() for node in writes.waiting for w in skipping.updates_under(node)
    }
    for step in filter(_has_own_skipping, training.steps):
        below = {} if step.graph.is_top_level else flow.with_callees([step.graph])
        covered.update(step.after(step.fed_writes), (write for write in training.writes if write.graph in below))
    for write in training.writes:
        value = write.inputs[written_position(write)]
        affects_training = roles.of_write(write) in (VariableRole.UPDATE, VariableRole.FORWARD)
        if not affects_training or value.dtype not in FLOATS or is_protected(write):
            continue
        is_copy = write.op in ops.ASSIGNMENTS and source_of(value, flow).node.op in ops.STORED
        # The flag tests gradients only, and an update may use more of the forward pass, such as the loss.
        is_covered = write in covered and not (write in skipping.held and roles.bypasses_gradients(write))
        if not (is_covered or is_copy or uniform_value(value, flow) is not None):
            yield write


def _forward_state_from_half_ops(training: Training, plan: Plan) -> list[Node]:
    """Return the writes of forward state that newly half ops feed. A model's own scaler never checks those."""
    flow = training.flow
    fed = flow.downstream(value for node in flow.live_nodes if plan.is_half(node) for value in node.outputs)
    return [
        write
        for write in training.writes
        if training.roles.of_write(write) is VariableRole.FORWARD and not is_protected(write)
        if (value := write.inputs[written_position(write)]) in fed and value.dtype in FLOATS
    ]


def _restore_early_writes(changed: Mapping[Node, list[Variable]], state: StepState, flag: Value, flow: Flow) -> Value:
    """Make a skipped step restore the variables written before its flag. Return a flag that waits for that."""
    restores = add_restores(changed, state, flag)
    if not restores:
        return flag
    restored = state.builder.after(flag, *restores)
    _gate(restores, state, state.builder.value("LogicalNot", flag), flow, is_write)
    return restored


def _update_state(state: StepState, flag: Value, rule: LossScale, flow: Flow) -> Value:
    """Add the ops that update the scale and its counters, and return a copy of the flag that waits for them.

    So whatever waits for the returned flag also updates the scale.
    """
    builder = state.builder
    handles = {
        role: state.enter(handle_in(builder.graph, variable, flow)) for role, variable in state.variables.items()
    }
    skipped = builder.cast(builder.value("LogicalNot", flag), INT64)
    updates = [builder.node("AssignAddVariableOp", handles["skipped_steps"], skipped)]
    if (scale := state.scale) is not None:
        so_far = builder.read(handles["good_steps"], INT64)
        so_far.node.add_control(flag.node)
        count, goes_on = builder.value("Add", so_far, builder.constant(1, INT64)), flag
        if rule.dynamic:
            is_due = builder.value("GreaterEqual", count, builder.constant(rule.growth_steps, INT64))
            goes_on = builder.value("LogicalAnd", flag, builder.value("LogicalNot", is_due))
            assert state.signals is not None
            new_scale = next_scale(builder, scale, is_due, state.signals, rule)
            updates.append(builder.node("AssignVariableOp", handles["loss_scale"], new_scale))
        new_count = builder.value("Select", goes_on, count, builder.constant(0, INT64))
        updates.append(builder.node("AssignVariableOp", handles["good_steps"], new_count))
    for update in updates:
        always_run(update)
    return builder.after(flag, *updates)


def _order_updates(states: list[StepState], gates: dict[Step, Value]) -> None:
    """Make each later step of a function read the loss scale only after the earlier steps have updated it."""
    for i, state in enumerate(states):
        if state.scale and not state.step.graph.is_top_level:
            earlier = (other for other in states[:i] if other.variables == state.variables)
            state.scale.node.add_control(*(gates[other.step].node for other in earlier))


def _by_steps(waiting: dict[Node, list[Step]]) -> dict[tuple[Step, ...], list[Node]]:
    groups: dict[tuple[Step, ...], list[Node]] = defaultdict(list)
    for node, awaited in waiting.items():
        groups[tuple(awaited)].append(node)
    return groups


def _gate(nodes: list[Node], state: StepState, flag: Value, flow: Flow, is_held: IsHeld) -> None:
    graph = state.step.graph
    if not graph.is_top_level and not state.frames(graph).has_control_flow:
        gate_with_if(nodes, flag, flow, is_held)
        return
    switches: dict[Value, Node] = {}
    for node, local in [(node, state.bring(flag, node)) for node in nodes]:
        if not is_write(node):
            gate_with_if([node], local, flow, is_held)
        elif all(value.port.is_ref for value in node.outputs):
            if local not in switches:
                switches[local] = Builder(graph).node("Switch", local, local)
            gate_in_place(node, switches[local])
