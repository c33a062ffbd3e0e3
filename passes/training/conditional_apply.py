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

It leaves alone the writes that belong to no step. A write that runs with a step but cannot wait for its flag still
runs, and takes finite values only if its op allows that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import ClassVar

from mprewrite.analysis.flow import Flow
from mprewrite.analysis.training.step_callers import StepCallers
from mprewrite.analysis.training.step_writes import step_writes
from mprewrite.analysis.training.steps import Step
from mprewrite.analysis.variables.use import is_write
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import always_run
from mprewrite.edit.variables.changes import handle_in
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import FLOAT32, FLOATS, INT64
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ir.reachability import closure
from mprewrite.loss_scale import LossScale
from mprewrite.passes.context import Context
from mprewrite.passes.training.gating.callers import CallerGates
from mprewrite.passes.training.gating.finite_writes import take_finite_values_only
from mprewrite.passes.training.gating.numeric_checks import hold_back_numeric_checks
from mprewrite.passes.training.gating.writes import gate_in_place, gate_with_if, writes_under
from mprewrite.passes.training.step_state import StepState


class ConditionalApply:
    """The pass that makes each step's writes wait for its flag, and updates the loss scale."""

    name: ClassVar[str] = "conditional-apply"

    def run(self, context: Context) -> bool:
        flags = {state: state.flag for state in context.steps if state.flag is not None}
        if not flags or context.loss_scale is None:
            return False
        # The steps were found before loss-scale edited the model, and must be seen as they were then.
        flow, training = context.analyses.flow, context.steps[0].training
        by_home: dict[Graph, dict[Step, StepState]] = defaultdict(dict)
        for state, flag in flags.items():
            by_home[state.step.home][state.step] = state
            hold_back_numeric_checks(state, flag, flow)
        sorted_writes = {
            home: step_writes(home, {step: flags[state] for step, state in states.items()}, training)
            for home, states in by_home.items()
        }
        callers = StepCallers(training, by_home)
        self._protect_callers(callers, context)
        gates = {state.step: _update_state(state, flag, context.loss_scale, flow) for state, flag in flags.items()}
        for home, states in by_home.items():
            _order_updates(list(states.values()), gates)
            writes = sorted_writes[home]
            for write in _writes_of(writes.early):
                if not _belongs_to_inner_step(write, home, by_home):
                    self._protect(write, context)
            _gate(writes.waiting, states, gates, flow)
            for step in states:
                count = sum(step in steps for steps in writes.waiting.values())
                context.note(self, "gated", step.name, f"{count} updates are skipped when a gradient is not finite")
        own_flags = {home: [flags[state] for state in states.values()] for home, states in by_home.items()}
        for graph, count in CallerGates(callers, own_flags, flow).apply():
            context.note(self, "gated", graph.origin, f"{count} updates are skipped when every step that it calls is")
        return True

    def _protect_callers(self, callers: StepCallers, context: Context) -> None:
        """Make the writes that a caller computes from its steps' results take finite values only.

        With one step of several skipped, a caller's writes still run, and may be given that step's loss.
        """
        for graph, writers in callers.writers.items():
            fed = closure(callers.calls_in(graph), lambda node: [u.node for value in node.outputs for u in value.uses])
            for write in _writes_of(node for node in writers if node in fed):
                self._protect(write, context)

    def _protect(self, write: Node, context: Context) -> None:
        if not any(value.dtype in FLOATS for value in write.inputs[1:]):
            return
        if take_finite_values_only(write, context.steps[0].training.writes.get(write, [])):
            context.note(self, "finite-only", write, "cannot wait for the flag, so it takes finite values only")
        else:
            context.note(self, "warning", write, "cannot wait for the flag, and may write values that are not finite")


def _writes_of(nodes: Iterable[Node]) -> dict[Node, None]:
    return dict.fromkeys(
        write for node in nodes for write in ([node] if is_write(node) else writes_under(callees(node)))
    )


def _belongs_to_inner_step(write: Node, home: Graph, by_home: dict[Graph, dict[Step, StepState]]) -> bool:
    return write.graph is not home and write.graph in by_home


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
            doubled = builder.value("Mul", scale, builder.constant(2, FLOAT32))
            grows = builder.value("LogicalAnd", is_due, builder.value("IsFinite", doubled))
            halved = builder.value("Mul", scale, builder.constant(0.5, FLOAT32))
            shrunk = builder.value("Maximum", halved, builder.constant(rule.min_scale, FLOAT32))
            new_scale = builder.value("Select", flag, builder.value("Select", grows, doubled, scale), shrunk)
            updates.append(builder.node("AssignVariableOp", handles["loss_scale"], new_scale))
        new_count = builder.value("Select", goes_on, count, builder.constant(0, INT64))
        updates.append(builder.node("AssignVariableOp", handles["good_steps"], new_count))
    for update in updates:
        always_run(update)
    return builder.after(flag, *updates)


def _order_updates(states: list[StepState], gates: dict[Step, Value]) -> None:
    """Make a function's later step read the scale that its earlier steps on the same variables left."""
    for i, state in enumerate(states):
        for earlier in states[:i] if state.scale and not state.step.home.is_top_level else []:
            if state.scale and earlier.variables == state.variables:
                state.scale.node.add_control(gates[earlier.step].node)


def _gate(waiting: dict[Node, list[Step]], states: dict[Step, StepState], gates: dict[Step, Value], flow: Flow) -> None:
    groups: dict[tuple[Step, ...], list[Node]] = defaultdict(list)
    for node, awaited in waiting.items():
        groups[tuple(awaited)].append(node)
    for steps, nodes in groups.items():
        state, home = states[steps[0]], steps[0].home
        flag = state.builder.all_of([gates[step] for step in steps])
        if not home.is_top_level and not state.frames(home).has_control_flow:
            gate_with_if(nodes, flag, flow)
            continue
        switches: dict[Value, Node] = {}
        for node, local in [(node, state.bring(flag, node)) for node in nodes]:
            if not is_write(node):
                gate_with_if([node], local, flow)
            elif all(value.port.is_ref for value in node.outputs):
                if local not in switches:
                    switches[local] = Builder(home).node("Switch", local, local)
                gate_in_place(node, switches[local])
