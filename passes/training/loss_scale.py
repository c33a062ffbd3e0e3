"""loss-scale: multiply each backward pass by a scale, so that small gradients survive in half, and divide it out again.

Before:
    ones   = Fill(1.0)
    grad   = MatMul(x, Mul(y, ones))
    update = ApplyGradientDescent(w, rate, grad)

After:
    variables loss_scale, good_steps, skipped_steps
    ones   = Fill(1.0)
    scaled = MatMul(x, Mul(y, Mul(ones, loss_scale)))
    update = ApplyGradientDescent(w, rate, RealDiv(scaled, loss_scale))
    grad   = Identity(RealDiv(scaled, loss_scale))   for whoever fetches grad by name

It leaves alone the loss and the rest of the forward pass. A step with a scaler of its own is not scaled again, and a
backward pass that cannot be scaled gets a warning.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from networkx.utils import UnionFind

from mprewrite import ops
from mprewrite.analysis.flow import carries_numbers
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.edit.retyping import hand_over_name, reconcile
from mprewrite.edit.variables.changes import add_variables, handle_in
from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, INT64
from mprewrite.ir.graph import SCOPE, Use, Value
from mprewrite.loss_scale import LossScale
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.precision.plan import Plan
from mprewrite.passes.training.step_state import StepState
from mprewrite.wording import counted


@named_pass("loss-scale")
def scale_loss(context: Context) -> bool:
    """Scale each training step, and create the `StepState` that the next two passes complete."""
    scale, training = context.loss_scale, context.analyses.training
    if scale is None:
        unscaled = [value for step in training.steps if not step.own_scaler for value in step.region.tainted]
        unscaled += training.unscalable_gradients
        if context.half.dtype == FLOAT16 and _has_half(unscaled, context.plan):
            context.note("warning", "gradients", "are float16 and unscaled, as --loss-scale none asks")
        return False
    context.steps = states = list(_states(context))
    # Editing one step changes what the analysis says of the next, so ask about all of them first.
    edges = {state: (state.step.region.exits(), state.step.region.entries()) for state in states}
    _add_state(context, scale)
    if states:
        context.drop_analyses()
    flow = context.analyses.flow
    for state, (exits, entries) in edges.items():
        if "loss_scale" in state.variables:
            handle = state.enter(handle_in(state.step.graph, state.variables["loss_scale"], flow))
            state.scale = state.builder.read(handle, FLOAT32)
            _Scaler(state, state.scale).apply(exits, entries)
            kind = f"{'dynamic from' if scale.dynamic else 'fixed at'} {scale.initial_scale:g}"
            gradients = counted(len(state.checked), "gradient")
            detail = f"{gradients} scaled by {state.variables['loss_scale'].name}, {kind}"
            context.note("scaled", state.step.name, detail)
    for graph in context.model.graphs() if states else []:
        reconcile(graph)
    return bool(states)


def _states(context: Context) -> Iterator[StepState]:
    training, options, plan = context.analyses.training, context.options, context.plan
    for start, why in training.unscalable_passes:
        outcome = _unscaled(training.unscalable_gradients, plan)
        context.note("warning", start, f"starts a backward pass that {outcome}: {why}")
    asked = (options.loss_scale, options.initial_scale, options.growth_steps, options.min_scale)
    for step in training.steps:
        own = step.own_scaler
        if own and any(option is not None for option in asked):
            raise UsageError(f"The model already scales its loss by {own.description}. Drop --loss-scale.")
        if own:
            context.note("already-scaled", step.name, f"keeps its own scaler, {own.description}")
        if own and own.skips_bad_steps:
            continue
        if step.obstacle:
            outcome = "gets no finite check" if own else _unscaled(step.region.tainted, plan)
            context.note("warning", step.name, f"{outcome}: {step.obstacle}")
        else:
            yield StepState(step, training)


def _has_half(gradients: Iterable[Value], plan: Plan) -> bool:
    return any(
        value.dtype in HALVES or (plan.is_half(value.node) and value.node.op in ops.HALF_BY_DEFAULT)
        for value in gradients
    )


def _unscaled(gradients: Iterable[Value], plan: Plan) -> str:
    if _has_half(gradients, plan):
        return "is not scaled, although part of it is half"
    return "is not scaled and stays float32"


def _add_state(context: Context, scale: LossScale) -> None:
    """Add the variables for the scale and its counters. Steps that train the same variables share one set."""
    same: UnionFind[object] = UnionFind()
    for state in context.steps:
        counters = [variable for variable in state.step.variables if variable.shape == () and not variable.trainable]
        same.union(state, *(variable for variable in state.step.variables if variable not in counters))
    taken = {variable.name for variable in context.model.variables}
    suffixes = (f"_{number}" if number else "" for number in itertools.count())
    free = (suffix for suffix in suffixes if f"{SCOPE}/skipped_steps{suffix}" not in taken)
    suffix_of: dict[object, str] = defaultdict(lambda: next(free))
    for state in context.steps:
        step = state.step
        initial_values: dict[str, tuple[float, int]] = {"skipped_steps": (0, INT64)}
        if step.own_scaler is None:
            initial_values = {"loss_scale": (scale.initial_scale, FLOAT32), "good_steps": (0, INT64), **initial_values}
        values = {f"{SCOPE}/{name}{suffix_of[same[state]]}": value for name, value in initial_values.items()}
        device = next((node.device for variable in step.variables for node in variable.handles), "")
        added = add_variables(context.model, step.graph.program, values, device)
        state.variables = dict(zip(initial_values, added, strict=True))


class _Scaler:
    """Adds one step's multiplications and divisions by the scale."""

    def __init__(self, state: StepState, scale: Value) -> None:
        self._state, self._scale, self._region = state, scale, state.step.region
        self._unscaled: dict[Value, Value] = {}

    def _combine(self, op: str, value: Value) -> Value:
        """Multiply or divide a tensor by the scale, in at least float32.

        Half's range holds neither the scale nor the unscaled gradient.
        """
        builder = Builder.beside(value.node)
        dtype = FLOAT64 if value.dtype == FLOAT64 else FLOAT32
        return builder.value(op, builder.cast(value, dtype), builder.cast(self._state.bring(self._scale, value), dtype))

    def _unscale(self, value: Value) -> Value:
        if value not in self._unscaled:
            # With a known rank, the finite check needs no reshape.
            self._unscaled[value] = state_shape(self._combine("RealDiv", value), value.shape)
        return self._unscaled[value]

    def apply(self, exits: list[Use], entries: list[Use]) -> None:
        state, region = self._state, self._region
        scaled = {value: value for value in region.values}
        for initial in region.initial_gradients:
            uses = list(filter(carries_numbers, initial.uses))
            scaled[initial] = Builder.beside(initial.node).cast(self._combine("Mul", initial), initial.dtype)
            for use in uses:
                use.node.set_input(use.position, scaled[initial])
        rescaled = {value: self._combine("Mul", value) for value in dict.fromkeys(use.value for use in entries)}
        for use in entries:
            use.node.set_input(use.position, rescaled[use.value])
        for use in exits:
            use.node.set_input(use.position, self._unscale(use.value))
        state.checked = [self._unscale(scaled[value]) for value in state.checked]
        self._keep_fetches({*scaled.values(), *rescaled.values()})

    def _keep_fetches(self, scaled: set[Value]) -> None:
        """Give the name of each scaled tensor to an unscaled fetch adapter, so that a fetch is unchanged."""

        def restore(builder: Builder, value: Value) -> Value:
            is_scaled = value in scaled and value.dtype in FLOATS
            return builder.cast(self._unscale(value), value.dtype) if is_scaled else value

        computed = (value for value in self._region.values if value not in self._region.initial_gradients)
        for node in dict.fromkeys(value.node for value in computed):
            if node.is_public and not self._state.frames(node.graph).in_loop(node):
                hand_over_name(node, "scaled", restore)
