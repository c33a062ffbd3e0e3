"""loss-scale: multiply each seed by the scale, and divide wherever a gradient is finished."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import ClassVar

from networkx.utils import UnionFind

from mprewrite import ops
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.edit.builder import Builder
from mprewrite.edit.retyping import hand_over_name, reconcile
from mprewrite.edit.variables.changes import add_variables, handle_in
from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT64
from mprewrite.ir.graph import SCOPE, Use, Value
from mprewrite.loss_scale import LossScale
from mprewrite.passes.context import Context
from mprewrite.passes.training.step_state import Guard


class ScaleLoss:
    name: ClassVar[str] = "loss-scale"

    def run(self, context: Context) -> bool:
        scale, training = context.loss_scale, context.training
        if scale is None:
            unscaled = [value for step in training.steps if not step.own_scaler for value in step.region.tainted]
            if context.options.dtype == "float16" and _has_half([*unscaled, *training.stray_gradients]):
                context.note(self, "warning", "gradients", "are float16 and unscaled, as --loss-scale none asks")
            return False
        context.guards = guards = list(self._guards(context))
        # Editing one step changes what the analysis says of the next, so ask about all of them first.
        edges = {guard: (guard.step.region.exits(), guard.step.region.entries()) for guard in guards}
        _add_state(context, scale)
        flow = Flow(context.model) if guards else context.training.flow
        for guard, (exits, entries) in edges.items():
            if "loss_scale" in guard.state:
                handle = guard.enter(handle_in(guard.step.home, guard.state["loss_scale"], flow))
                guard.scale = guard.builder.read(handle, FLOAT32)
                _Scaler(guard, guard.scale).apply(exits, entries)
                kind = f"{'dynamic from' if scale.dynamic else 'fixed at'} {scale.initial_scale:g}"
                detail = f"{len(guard.checked)} gradients scaled by {guard.state['loss_scale'].name}, {kind}"
                context.note(self, "scaled", guard.step.name, detail)
        for graph in context.model.graphs() if guards else []:
            reconcile(graph)
        return bool(guards)

    def _guards(self, context: Context) -> Iterator[Guard]:
        training, options = context.training, context.options
        for start, why in training.strays:
            context.note(
                self, "warning", start, f"starts a backward pass that {_unscaled(training.stray_gradients)}: {why}"
            )
        asked = (options.loss_scale, options.initial_scale, options.growth_steps, options.min_scale)
        for step in training.steps:
            own = step.own_scaler
            if own and any(option is not None for option in asked):
                raise UsageError(f"The model already scales its loss by {own.description}. Drop --loss-scale.")
            if own:
                context.note(self, "already-scaled", step.name, f"keeps its own scaler, {own.description}")
            if own and own.skips_bad_steps:
                continue
            if step.obstacle:
                outcome = "gets no finite check" if own else _unscaled(step.region.tainted)
                context.note(self, "warning", step.name, f"{outcome}: {step.obstacle}")
            else:
                yield Guard(step, training)


def _has_half(gradients: Iterable[Value]) -> bool:
    return any(
        value.dtype in HALVES or (value.node.planned_half and value.node.op in ops.MATMULS) for value in gradients
    )


def _unscaled(gradients: Iterable[Value]) -> str:
    return "is not scaled, although part of it is half" if _has_half(gradients) else "is not scaled and stays float32"


def _add_state(context: Context, scale: LossScale) -> None:
    """Steps that train the same variables share one set."""
    same: UnionFind[object] = UnionFind()
    for guard in context.guards:
        counters = [variable for variable in guard.step.variables if variable.shape == () and not variable.trainable]
        same.union(guard, *(variable for variable in guard.step.variables if variable not in counters))
    taken = {variable.name for variable in context.model.variables}
    suffixes = (f"_{number}" if number else "" for number in itertools.count())
    free = (suffix for suffix in suffixes if f"{SCOPE}/skipped_steps{suffix}" not in taken)
    suffix_of: dict[object, str] = {}
    for guard in context.guards:
        step = guard.step
        if same[guard] not in suffix_of:
            suffix_of[same[guard]] = next(free)
        roles: dict[str, tuple[float, int]] = {"skipped_steps": (0, INT64)}
        if step.own_scaler is None:
            roles = {"loss_scale": (scale.initial_scale, FLOAT32), "good_steps": (0, INT64), **roles}
        values = {f"{SCOPE}/{role}{suffix_of[same[guard]]}": value for role, value in roles.items()}
        device = next((node.device for variable in step.variables for node in variable.handles), "")
        guard.state = dict(zip(roles, add_variables(context.model, step.home.program, values, device), strict=True))


class _Scaler:
    def __init__(self, guard: Guard, scale: Value) -> None:
        self._guard, self._scale, self._region = guard, scale, guard.step.region
        self._unscaled: dict[Value, Value] = {}

    def _combine(self, op: str, value: Value) -> Value:
        """Never in half, whose range holds neither the scale nor the unscaled gradient."""
        builder = Builder.beside(value.node)
        dtype = FLOAT64 if value.dtype == FLOAT64 else FLOAT32
        return builder.value(op, builder.cast(value, dtype), builder.cast(self._guard.bring(self._scale, value), dtype))

    def _unscale(self, value: Value) -> Value:
        if value not in self._unscaled:
            self._unscaled[value] = self._combine("RealDiv", value)
        return self._unscaled[value]

    def apply(self, exits: list[Use], entries: list[Use]) -> None:
        guard, region = self._guard, self._region
        scaled = {value: value for value in region.values}
        for seed in region.seeds:
            uses = list(filter(carries_numbers, seed.uses))
            scaled[seed] = Builder.beside(seed.node).cast(self._combine("Mul", seed), seed.dtype)
            for use in uses:
                use.node.set_input(use.position, scaled[seed])
        rescaled: dict[Value, Value] = {}
        for use in entries:
            if use.value not in rescaled:
                rescaled[use.value] = self._combine("Mul", use.value)
            use.node.set_input(use.position, rescaled[use.value])
        for use in exits:
            use.node.set_input(use.position, self._unscale(use.value))
        guard.checked = [self._unscale(scaled[value]) for value in guard.checked]
        self._keep_fetches({*scaled.values(), *rescaled.values()})

    def _keep_fetches(self, scaled: set[Value]) -> None:
        def restore(builder: Builder, value: Value) -> Value:
            is_scaled = value in scaled and value.dtype in FLOATS
            return builder.cast(self._unscale(value), value.dtype) if is_scaled else value

        for node in dict.fromkeys(value.node for value in self._region.values if value not in self._region.seeds):
            if node.is_public and not self._guard.frames(node.graph).in_loop(node):
                hand_over_name(node, "scaled", restore)
