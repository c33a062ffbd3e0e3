"""finite-check: give each training step one flag, which is true if all its gradients and updates are finite.

Before:
    g1 = RealDiv(scaled1, loss_scale)
    g2 = RealDiv(scaled2, loss_scale)

After:
    g1 = RealDiv(scaled1, loss_scale)
    g2 = RealDiv(scaled2, loss_scale)
    gradients_are_finite = IsFinite(AddN(L2Loss(g1), L2Loss(g2)))

Gradients are tested where they are unscaled, before clipping can turn an inf into a number. An update is tested too if
finite gradients can spoil it, as in g / norm(g). The pass also builds the other flags that a dynamic scale follows.

It leaves alone the writes, which conditional-apply gates, and does not test a gradient that is only fetched.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from mprewrite.analysis.constants import uniform_value
from mprewrite.analysis.flow import Flow
from mprewrite.edit.builder import Builder
from mprewrite.edit.variables.changes import handle_in
from mprewrite.ir.dtypes import FLOAT32, FLOAT64, INT64
from mprewrite.ir.frames import ControlFlowNesting
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ops import COLLECTIVES
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.training.next_scale import Signals
from mprewrite.passes.training.step_state import StepState

_FAINT_NORM = 2.0**-4  # Scaled gradients with a smaller norm use little of float16's range, and may vanish.
_PATIENCE = 100  # Good steps in a row. Rising at once on each small batch would lose the large ones between them.

Totals = list[tuple[Value, ControlFlowNesting]]  # A scalar for each graph, and each of its v1 loops and branches.


@named_pass("finite-check")
def finite_check(context: Context) -> bool:
    """Give each step its flag, and the signals for its scale."""
    rule = context.loss_scale
    for state in context.steps:
        _share_local_overflows(state)
        squares = _totals(state, state.checked)
        signals = Signals(_all_finite(state, squares))
        if updates := list(dict.fromkeys(use.value for use in state.risky.checked)):
            signals = signals._replace(updates_are_finite=_all_finite(state, _totals(state, updates)))
        flag = state.builder.all_of([each for each in signals if each is not None])
        if state.scale is not None and rule and rule.dynamic and rule.min_scale is None:
            signals = _with_signals_for_low_scales(signals, state, squares, context.analyses.flow)
        state.signals = signals
        awaited = (each.node for each in signals if each is not None and each is not flag)
        state.flag = state.builder.after(flag, *awaited, name="mprewrite/gradients_are_finite")
    return bool(context.steps)


def _with_signals_for_low_scales(signals: Signals, state: StepState, squares: Totals, flow: Flow) -> Signals:
    """Add the flags that say whether the scale may fall below 1, and whether it must rise from there."""
    collectives = _collectives(state)
    has_other_workers = _reach_other_workers(collectives, flow)
    if has_other_workers:
        # All workers must keep one scale, so only what they share counts, and each has its own loss.
        shared = flow.downstream(value for node in collectives for value in node.outputs)
        squares = _totals(state, [value for value in state.checked if value in shared])
    faint = _are_faint(state, squares, flow)
    if has_other_workers or not state.losses:
        return signals._replace(gradients_are_faint=faint)
    losses = _totals(
        state, state.losses, lambda builder, loss: loss if loss.shape == () else builder.reduce("Sum", loss)
    )
    # The zero gradients of a batch that is masked out say nothing about the scale.
    is_empty = _holds(state, losses, lambda b, loss: b.value("Equal", loss, b.value("ZerosLike", loss)))
    faint = state.builder.value("LogicalAnd", faint, state.builder.value("LogicalNot", is_empty))
    return signals._replace(loss_is_finite=_all_finite(state, losses), gradients_are_faint=faint)


def _are_faint(state: StepState, squares: Totals, flow: Flow) -> Value:
    """Return a flag that is true if the scaled gradients are tiny, and no step has overflowed for a while."""
    builder, scale = state.builder, state.scale
    assert scale is not None
    streak = builder.read(state.enter(handle_in(builder.graph, state.variables["good_steps"], flow)), INT64)
    streak.node.add_control(scale.node)
    limit = builder.value("RealDiv", builder.constant(_FAINT_NORM, FLOAT32), scale)
    tiny = _holds(state, squares, lambda b, total: b.value("Less", b.value("Sqrt", total), state.bring(limit, total)))
    return builder.value("LogicalAnd", tiny, builder.value("GreaterEqual", streak, builder.constant(_PATIENCE, INT64)))


def _squares(builder: Builder, value: Value) -> Value:
    return builder.value("L2Loss", value)


def _totals(state: StepState, values: list[Value], reduce: Callable[[Builder, Value], Value] = _squares) -> Totals:
    """Reduce the tensors, and add up those that lie together.

    A sum of squares is finite only if every element is, and if an optimizer can square it. It needs no mask.
    """
    sums: dict[tuple[Graph, ControlFlowNesting], list[Value]] = defaultdict(list)
    for value in values:
        graph = value.node.graph
        level = state.frames(graph).of_value(value)
        builder = Builder.beside(value.node).within(value) if level else Builder.beside(value.node)
        wide = builder.cast(value, FLOAT64 if value.dtype == FLOAT64 else FLOAT32)
        sums[graph, level].append(builder.cast(reduce(builder, wide), FLOAT32))
    return [
        (Builder(graph).value("AddN", terms) if len(terms) > 1 else terms[0], level)
        for (graph, level), terms in sums.items()
    ]


def _holds(state: StepState, totals: Totals, test: Callable[[Builder, Value], Value]) -> Value:
    """Return a flag, at the step's level, that is true if every total passes the test."""
    flags = [state.collect(test(Builder(total.node.graph), total), level) for total, level in totals]
    return state.builder.all_of(flags)


def _all_finite(state: StepState, totals: Totals) -> Value:
    return _holds(state, totals, lambda builder, total: builder.value("IsFinite", total))


def _collectives(state: StepState) -> list[Node]:
    return [value.node for value in state.step.region.values if value.node.op in COLLECTIVES]


def _reach_other_workers(collectives: list[Node], flow: Flow) -> bool:
    """Return whether an all-reduce may have more members than the step has devices."""
    devices = len({node.device for node in collectives})

    def members(node: Node) -> float | None:
        sizes = (uniform_value(use.value, flow) for use in node.reads() if use.port.argument == "group_size")
        return next(sizes, node.attr("group_size").i or node.attr("num_devices").i)

    return any(members(node) != devices for node in collectives)


def _share_local_overflows(state: StepState) -> None:
    """Make a replica that overflows before an all-reduce send NaN, so that every replica skips the step.

    Local clipping could otherwise hide the overflow from the others.
    """
    collectives = _collectives(state)
    graph = state.step.graph
    ends = [state.training.site_in(node, graph) for node in collectives]
    before, after = state.step.before(ends), state.step.after(ends)
    places = {value: state.training.site_in(value.node, graph) for value in state.checked}
    local = [value for value, node in places.items() if node in before and node not in after]
    if local:
        builder, is_finite = state.builder, _all_finite(state, _totals(state, local))
        factor = builder.value(
            "Select", is_finite, builder.constant(1, FLOAT32), builder.constant(float("nan"), FLOAT32)
        )
        for node in collectives:
            beside, sent = Builder.beside(node), node.inputs[0]
            node.set_input(0, beside.value("Mul", sent, beside.cast(state.bring(factor, node), sent.dtype)))
