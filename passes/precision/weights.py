"""Which weights could be stored in half, and what their values allow."""

from __future__ import annotations

from mprewrite import ops
from mprewrite.analysis.constants import Spread, is_weight, spread_of
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.formats.checkpoints import read_tensors
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Node, Slot, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.tensors import stored_elements
from mprewrite.passes.context import Context

KEPT_BY_OPTION = "--weights float32 keeps it"


def storage_obstacle(context: Context, variable: Variable, use: VariableUse) -> str:
    accesses = use.of[variable]
    if accesses.writes:
        return "the model writes it"
    if context.options.weights == "float32" or "store-weights" in context.options.skip:
        return KEPT_BY_OPTION
    if variable.fixed_because:
        return variable.fixed_because
    if not (context.model.checkpoint and variable.key):
        return "the model stores no value for it"
    if variable.key in use.keys_saved_obscurely:
        return "its saver is not understood in full"
    if accesses.escapes:
        return f"{accesses.escapes[0].node.origin} uses it in a way that cannot be retyped"
    if any(handle in use.foreign for handle in accesses.handles):
        return "a function reads it where callers may pass a variable of their own"
    return ""


def storage_slots(variable: Variable, use: VariableUse) -> list[Slot]:
    """The dtypes that change together with the variable's."""
    readers = [read.node for read in use.of[variable].reads if read.node.op in (*ops.RESOURCE_READS, "Identity")]
    attrs = [Slot(node, "T" if node.op == "Identity" else "dtype") for node in (*variable.handles, *readers)]
    return list(dict.fromkeys(attrs))


def is_stored(node: Node, use: VariableUse) -> bool:
    """Whether retyping the node is for store-weights to do, and not for insert-casts."""
    if node.op in ops.VARIABLES or node.op in ops.RESOURCE_READS or is_weight(node):
        return True
    return node.op == "Identity" and node.inputs[0].port.is_ref and node.inputs[0] in use.variables_at


def measure_spreads(context: Context, nodes: list[Node], use: VariableUse) -> dict[Value, Spread]:
    spreads = {}
    for node in nodes:
        if node.op == "Const" and node.output.dtype == FLOAT32:
            elements, shape = stored_elements(node), node.output.shape or ()
            is_whole = len(shape) > 1 and shape[-1] > 0 and elements.size % shape[-1] == 0
            spreads[node.output] = spread_of(elements.reshape(-1, shape[-1]) if is_whole else elements, context.half)
        elif node.key in context.overflows:
            spreads[node.output] = Spread(max(context.overflows[node.key], context.half.largest + 1), 1.0, False)
    checkpoint = context.model.checkpoint
    if checkpoint is None:
        return spreads
    # What the model writes changes as it runs, so only a trainable weight's stored value says anything.
    stored = {
        variable: variable.key
        for variable, accesses in use.of.items()
        if variable.dtype == FLOAT32 and variable.key in checkpoint.stored and accesses.reads
        if not accesses.writes or variable.trainable
    }
    missing = [key for key in dict.fromkeys(stored.values()) if key and key not in context.spreads]
    context.spreads.update((key, spread_of(array, context.half)) for key, array in read_tensors(checkpoint, missing))
    for variable, key in stored.items():
        spreads.update(dict.fromkeys(use.values_read(variable), context.spreads[key or ""]))
    return spreads
