"""Running the passes on a trace, with no trial run."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from mprewrite.analysis.training.backward_passes import backward_passes
from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.analysis.training.steps import Training
from mprewrite.driver.converting import best_result
from mprewrite.edit.dataset_loops import respell_dataset_loops
from mprewrite.gates import GateError, unmet_gates
from mprewrite.ir.dtypes import FLOATS, HALVES
from mprewrite.ir.graph import RESULT, Value
from mprewrite.ir.model import Model, Variable
from mprewrite.live.folded_weights import refuse_folded_training
from mprewrite.live.messages import name_options
from mprewrite.live.step_count import count_steps
from mprewrite.ops import CALLERS, LOOPS, SHAPE_READERS
from mprewrite.options import Options, chosen_loss_scale
from mprewrite.passes.compiler import Compiler
from mprewrite.passes.context import Context, Pass
from mprewrite.passes.default_dtype import with_own_dtype
from mprewrite.passes.pipeline import run_passes
from mprewrite.passes.precision.plan import Evidence
from mprewrite.passes.recipe import Recipe
from mprewrite.passes.repair.master_weights import master_weights
from mprewrite.passes.training.conditional_apply import conditional_apply
from mprewrite.passes.training.gating.empty_sums import accumulation_counts, keep_counts_above_zero
from mprewrite.passes.training.gating.finite_writes import is_protected, take_finite_values_only
from mprewrite.passes.training.loss_scale import scale_loss
from mprewrite.passes.variant import Variant
from mprewrite.reasons import Rule
from mprewrite.report import Finding

_SMALLEST_DELIBERATE_SCALE = 128


def convert_trace(model: Model, name: str, options: Options) -> tuple[Context, list[Variable]]:
    """Return the rewritten model of a trace with its report, and the loss scales that the trace itself adjusts."""
    options = with_own_dtype(options, model)
    widening, own_scales = _widen_trained_variables(model, options), list[Variable]()
    for variable in model.variables:
        variable.fixed_because = "it is the caller's own"
    compiler = Compiler(model, options)
    # Simplifying drops multiplications by one, which are all that shows where some backward passes start.
    has_gradients = any(map(looks_backward, model.nodes()))
    recipe = _for_this_machine(compiler.default_recipe.unsimplified()) if has_gradients else compiler.default_recipe

    def rewrite(variant: Variant) -> Context:
        refuse_folded_training(variant.training)
        scalers = (step.own_scaler for step in variant.training.steps if step.own_scaler)
        own_scales[:] = (each.factor for each in scalers if each.skips_bad_steps and isinstance(each.factor, Variable))
        return _rewrite(compiler, variant)

    context = best_result(compiler, recipe, rewrite, fuses_anyway=True)
    report = context.report
    report.findings[:0] = widening
    report.source, report.source_format = name, "function"
    report.verdict_detail = "mprewrite.function makes no trial run, which would change the caller's variables"
    name_options(report, options)
    if unmet := unmet_gates(report, options):
        raise GateError(" ".join(unmet), report)
    return context, own_scales


def _for_this_machine(recipe: Recipe) -> Recipe:
    """Return the recipe with a CPU's costs, if it is for any device and the process has no other."""
    has_only_cpus = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    if recipe.target.device != "any" or not has_only_cpus:
        return recipe
    return replace(recipe, target=replace(recipe.target, device="cpu"))


def loops_over_steps(context: Context) -> bool:
    """Return whether one call may take any number of training steps."""
    flow = context.analyses.flow
    callers = flow.with_callers(state.step.graph for state in context.steps)
    return any(site.op in LOOPS for graph in callers for site in flow.sites.get(graph, []))


def _rewrite(compiler: Compiler, variant: Variant) -> Context:
    training = variant.training
    returned = _returned_gradients(training) if chosen_loss_scale(compiler.options) else []
    is_half = any(value.dtype in HALVES for value in returned)
    evidence = Evidence({value.node.key: Rule.UNSCALED_GRADIENT() for value in returned})
    counts = accumulation_counts(training)
    context = compiler.apply(variant, compiler.plan(variant, evidence), in_place=True)
    if counts:
        run_passes([Pass(conditional_apply.name, lambda context: keep_counts_above_zero(counts, context))], context)
    if context.steps:
        run_passes([Pass(conditional_apply.name, count_steps)], context)
    if context.loss_scale and not training.trains:
        run_passes([Pass(conditional_apply.name, _protect_weights)], context)
    if context.loss_scale and context.plan.half_ops():
        _warn_of_small_scales(training, context)
    if returned:
        outcome = "although part of them is half" if is_half else "and stay float32"
        detail = f"reach no update, so they are not scaled {outcome}; to train, apply them within the same function"
        context.note("warning", "gradients", detail, stage=scale_loss)
    return context


def _warn_of_small_scales(training: Training, context: Context) -> None:
    """Warn if the step's own loss scale is a small constant. It may not be meant as one, and gradients may vanish."""
    for step in training.steps:
        factor = step.own_scaler and step.own_scaler.factor
        if isinstance(factor, float) and factor < _SMALLEST_DELIBERATE_SCALE:
            detail = (
                f"are divided by the {factor:g} that the loss is multiplied by, so that is their only loss scale, "
                "and small ones may vanish; drop both to get a dynamic scale"
            )
            context.note("warning", "gradients", detail, stage=scale_loss)


def _widen_trained_variables(model: Model, options: Options) -> list[Finding]:
    """Make the model take in float32 the half variables that it trains, so that it can run on copies of them."""
    if any(variable.dtype in HALVES for variable in model.variables):
        respell_dataset_loops(model)  # Or the steps in them would not be seen.
    context = Context(model, options)
    run_passes([master_weights], context)
    detail = "is half, so it is trained through a float32 copy"
    findings = context.report.findings
    return [replace(each, detail=detail) if each.kind == "master-weight" else each for each in findings]


def _protect_weights(context: Context) -> bool:
    """Keep NaN out of the weights and slots of a function that applies the gradients of another.

    If the other function skipped all its steps, this one may divide a sum of 0 by its norm.
    """
    writes, is_edited = context.analyses.training.writes, False
    if any("Apply" in write.op or variable.trainable for write, written in writes.items() for variable in written):
        for write, written in writes.items():
            is_model = any(each.dtype in FLOATS and (each.trainable or each.shape != ()) for each in written)
            if is_model and not is_protected(write) and take_finite_values_only(write, written):
                context.note("finite-only", write, "takes finite values only")
                is_edited = True
    return is_edited


def _returned_gradients(training: Training) -> list[Value]:
    """Return the gradients that the function computes for its caller, who may well train on them."""
    flow = training.flow
    ahead_of_updates = flow.upstream(value for step in training.steps for value in step.region.values)
    regions = backward_passes(flow, training.writes)[1]
    unused = (region for region in regions if ahead_of_updates.keys().isdisjoint(region.tainted))
    # Forward-mode differentiation leaves backward passes behind that nothing reads.
    effects = [node for node in flow.live_nodes if node.is_stateful and node.op not in CALLERS]
    seen = flow.upstream(
        (use.value for node in effects for use in node.reads() if node.op != RESULT or flow.is_public(node.graph)),
        lambda use: use.node.op not in SHAPE_READERS,
    )
    returned = (region for region in unused if not seen.keys().isdisjoint(region.tainted))
    return [value for region in returned for value in region.tainted if value not in training.unscalable_gradients]
