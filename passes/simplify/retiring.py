"""retire-variables: move or remove the variables that folding changed, so that old code cannot misuse them.

Before:
    kernel, gamma, beta, mean, variance    the kernel's stored values include the norm, and nothing reads the others

After:
    mprewrite/folded/kernel                assigning to `kernel` or to `gamma` raises

It leaves alone each variable whose stored value was at most rounded, and went into nothing else.
"""

from __future__ import annotations

from mprewrite.analysis.variables.optimizer_state import variables_with_slots
from mprewrite.edit.variables.moving import mark_rest_of_lists, move_variables
from mprewrite.edit.variables.removal import is_unread, remove_variables
from mprewrite.passes.context import Context
from mprewrite.passes.precision.store_weights import store_weights
from mprewrite.wording import counted


def retire_folded_variables(context: Context) -> bool:
    """Remove each folded variable that nothing reads any longer, move the others, and name them all in the report."""
    model, checkpoint = context.model, context.model.checkpoint
    if checkpoint is None:
        return False
    changed = checkpoint.factors.keys() | (checkpoint.added.keys() & checkpoint.stored.keys())
    folded = [variable for variable in model.variables if variable.key in changed or variable.key in checkpoint.baked]
    if not folded:
        return False
    mark_rest_of_lists(model, context.analyses.use, folded)
    with_slots, use = variables_with_slots(model), context.analyses.use
    gone = dict.fromkeys(v for v in folded if v.key not in changed and v not in with_slots and is_unread(v, use))
    if gone:
        remove_variables(model, list(gone))
        context.drop_analyses()
    old_names = {variable: variable.name for variable in folded if variable not in gone}
    move_variables(model, context.analyses.use, list(old_names))
    detail = "went into other weights or took them in, so code that uses them raises; --weights float32 keeps them"
    context.note("retired", counted(len(folded), "variable"), detail, stage=store_weights)
    for variable, name in old_names.items():
        context.note("renamed", name, f"is now {variable.name}", stage=store_weights)
    for variable in gone:
        context.note("removed", variable.name, "no longer counts, and is gone", stage=store_weights)
    return True
