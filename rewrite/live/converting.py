"""Running the passes on a trace, with no trial run."""

from __future__ import annotations

from collections.abc import Callable

from mprewrite.analysis.training.seeds import backward_passes
from mprewrite.analysis.training.steps import Training
from mprewrite.driver.conversion import convert_with
from mprewrite.errors import ModelError
from mprewrite.gates import enforce_gates
from mprewrite.ir.dtypes import FLOAT16, HALVES
from mprewrite.ir.graph import Value
from mprewrite.ir.model import Model
from mprewrite.options import Options, chosen_loss_scale
from mprewrite.passes.compiler import Compiler
from mprewrite.passes.context import Context
from mprewrite.passes.precision.plan import Evidence
from mprewrite.passes.training.loss_scale import ScaleLoss
from mprewrite.reasons import Rule


def convert_trace(read: Callable[[], Model], name: str, options: Options) -> Context:
    """Return the rewritten model of a trace, with its report."""
    context = convert_with(Compiler(read, options, lambda stage: None), _rewrite)
    report = context.report
    report.source, report.source_format = name, "function"
    report.verdict_detail = "mprewrite.function makes no trial run, which would change the caller's variables"
    enforce_gates(report, options)
    return context


def _rewrite(compiler: Compiler) -> Context:
    training = compiler.reference.training
    _refuse_float16_weights(training)
    returned = _returned_gradients(training) if chosen_loss_scale(compiler.options) else []
    is_half = any(value.dtype in HALVES for value in returned)
    evidence = Evidence({value.node.key: Rule.UNSCALED_GRADIENT() for value in returned})
    context = compiler.apply_in_place(compiler.plan(evidence))
    if returned:
        outcome = "although part of them is half" if is_half else "and stay float32"
        detail = f"reach no update, so they are not scaled {outcome}; to train, apply them within the same function"
        context.note(ScaleLoss(), "warning", "gradients", detail)
    return context


def _refuse_float16_weights(training: Training) -> None:
    """Raise ModelError if a step trains a float16 variable. Updates vanish there, or divide by an epsilon of 0."""
    trained = (variable for written in training.writes.values() for variable in written if variable.trainable)
    if training.trains and (narrow := next((variable for variable in trained if variable.dtype == FLOAT16), None)):
        raise ModelError(
            f"The function trains {narrow.name}, which is float16 and would lose its updates or become NaN. "
            "Create it in float32; to fine-tune a rewritten model, rewrite the original with --weights float32."
        )


def _returned_gradients(training: Training) -> list[Value]:
    """Return the gradients that the function computes for its caller, who may well train on them."""
    flow = training.flow
    ahead_of_updates = flow.upstream(value for step in training.steps for value in step.region.values)
    regions = backward_passes(flow, training.writes)[1]
    unused = (region for region in regions if ahead_of_updates.keys().isdisjoint(region.tainted))
    return [value for region in unused for value in region.tainted if value not in training.stray_gradients]
