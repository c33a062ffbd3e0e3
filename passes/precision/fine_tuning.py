"""Warning that a float16 result which is left fit for fine-tuning has no loss scale for it."""

from __future__ import annotations

from mprewrite.ir.dtypes import FLOAT16, FLOAT32
from mprewrite.passes.context import Context
from mprewrite.passes.precision.store_weights import StoreWeights

_DETAIL = (
    "that are taken through the result pass through float16, and underflow without loss scaling; "
    "to fine-tune it, put mprewrite.function in place of tf.function round the training step"
)


def warn_of_unscaled_fine_tuning(context: Context, trains: bool) -> None:
    """Warn if float16 ops follow saved float32 weights that no step of the model's own trains.

    A backward pass that is built after loading is not in the model, so no pass could scale it.
    """
    model, use = context.model, context.analyses.use
    weights = [
        variable
        for variable in model.variables
        if variable.dtype == FLOAT32 and (model.checkpoint or not variable.fixed_because)  # Not an in-memory rewrite.
        if not trains or (variable.trainable and not use.of[variable].writes)
    ]
    flow = context.analyses.flow
    reached = flow.downstream(value for variable in weights for value in use.values_read(variable))
    if any(value.dtype == FLOAT16 for value in reached):
        context.note(StoreWeights(), "warning", "gradients", _DETAIL)
