"""simplify: compute the same numbers with fewer and cheaper ops.

Before: a float32 model, as its library spelled it.
After: what depends only on weights is computed once, batch norms and constant factors are part of their layers'
kernels, and biases, GELUs, layer norms and attention masks have the forms that run fastest.
It leaves alone a model that trains or takes faint gradients, v1 loops and branches, what the user's patterns select,
settings such as a temperature, and each weight that any op writes, that has another reader, or that would not be
stored in half anyway.
"""

from __future__ import annotations

from collections.abc import Callable

from mprewrite import ops
from mprewrite.analysis.training.inner_passes import faint_inner_passes
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.ir.graph import Use
from mprewrite.ir.model import Variable
from mprewrite.options import stores_half_weights
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.precision.plan import PLANNING
from mprewrite.passes.simplify.activations import fuse_activations, respell_gelus
from mprewrite.passes.simplify.biases import move_biases
from mprewrite.passes.simplify.dense import flatten_matmuls
from mprewrite.passes.simplify.editor import ADDS, COPIES, Editor
from mprewrite.passes.simplify.folding import fold_into_layers
from mprewrite.passes.simplify.fused_norms import fuse_layer_norms
from mprewrite.passes.simplify.idle_ops import absorb_pads, absorb_transposes, drop_idle_ops
from mprewrite.passes.simplify.known import Known
from mprewrite.passes.simplify.layer_norms import respell_layer_norms
from mprewrite.passes.simplify.lookups import gather_from_reads
from mprewrite.passes.simplify.masks import shift_masks
from mprewrite.passes.simplify.norm_gains import fold_norm_gains
from mprewrite.passes.simplify.precomputing import store_in_constants, store_in_variables
from mprewrite.passes.simplify.projections import join_projections
from mprewrite.passes.simplify.residuals import fuse_residual_sums
from mprewrite.passes.simplify.swishes import drop_swish_gradients, fuse_swishes
from mprewrite.passes.simplify.unread import skip_unread_pixels, skip_unread_rows
from mprewrite.passes.simplify.weights import Weights
from mprewrite.targets.target import SIMPLIFICATIONS

_FOR_INFERENCE_ONLY = {"swish", "fold-weights", "joint-projections", "lookups"}  # They change weights or gradients.
_VARIANCE = 4  # Its position among a fused norm's operands.


@named_pass("simplify")
def simplify(context: Context) -> bool:
    """Make the simplifications that the recipe names."""
    options, training = context.options, context.analyses.training
    wanted = context.recipe.rewrites & SIMPLIFICATIONS
    # Dropping a product with 1 would hide from the plan where a backward pass starts.
    if not wanted or training.trains or PLANNING in options.skip or any(faint_inner_passes(training.flow, ())):
        return False
    if not stores_half_weights(options):
        wanted -= _FOR_INFERENCE_ONLY
    editor = Editor(context)
    known = Known(editor, Weights(editor, may_change=False))
    rewrites: dict[str, Callable[[], None]] = {
        "idle-ops": lambda: drop_idle_ops(editor, known),
        "transposes": lambda: absorb_transposes(editor, known),
        "pads": lambda: absorb_pads(editor, known),
        "swish": lambda: drop_swish_gradients(editor),
        "gelu": lambda: respell_gelus(editor, known),
        "layer-norm": lambda: respell_layer_norms(editor, known),
        "masks": lambda: shift_masks(editor, known),
        "fold-weights": lambda: _report(context, _fold(editor)),
        "flat-matmuls": lambda: flatten_matmuls(editor),
        "biases": lambda: move_biases(editor),
        "unread-rows": lambda: skip_unread_rows(editor, known),
        "unread-pixels": lambda: skip_unread_pixels(editor, known),
        "joint-projections": lambda: join_projections(editor),
        "fused-sums": lambda: fuse_residual_sums(editor),
        "fused-activations": lambda: fuse_activations(editor, known),
        "fused-swishes": lambda: fuse_swishes(editor),
        "fused-norms": lambda: fuse_layer_norms(editor, known),
        "lookups": lambda: gather_from_reads(editor),
    }
    for name, rewrite in rewrites.items():
        if name in wanted:
            rewrite()
    editor.finish()
    return editor.edits > 0


def _report(context: Context, weights: Weights) -> None:
    for weight, took_in in weights.changed.items():
        if isinstance(weight, Variable):
            context.note_if_half("folded", weight.name, f"now includes {took_in}")
    baked = context.model.checkpoint.baked if context.model.checkpoint else set()
    for variable in context.model.variables:
        if variable.key in baked and variable not in weights.changed:
            context.note("precomputed", variable.name, "went into a constant or another weight")
    if moving := _moving_variances(context.analyses.use):
        detail = (
            "can be updated by a saved function, and such batch norms do not fold; "
            "for a faster result, save the model for serving alone, as Keras' model.export does"
        )
        context.note("not-folded", _listed(moving), detail)


def _listed(variables: list[Variable]) -> str:
    first, *others = sorted(variable.name for variable in variables)
    return f"{first} and {len(others)} more" if others else first


def _fold(editor: Editor) -> Weights:
    """Make the changes that use the weights' values."""
    editor.settle()
    weights = Weights(editor, may_change=True)
    known = Known(editor, weights)
    store_in_variables(editor, known, weights)
    if weights.changed:
        editor.settle()
        known = Known(editor, weights)
    fold_norm_gains(editor, known, weights)
    editor.settle()
    fold_into_layers(editor, known, weights)
    editor.settle()
    store_in_constants(editor, known, weights)
    return weights


def _moving_variances(use: VariableUse) -> list[Variable]:
    """Return the written variables that a batch norm divides by when it does not train."""
    return [
        variable
        for variable, accesses in use.of.items()
        if accesses.writes and not variable.trainable and any(map(_normalizes, accesses.reads))
    ]


def _normalizes(use: Use) -> bool:
    node = use.node
    if node.op in COPIES or node.op == "ReadVariableOp":
        return any(map(_normalizes, node.output.uses))
    if node.op in ops.FUSED_NORMS:
        return use.position == _VARIANCE and not node.attr("is_training").b
    return node.op in ADDS and any(reader.node.op == "Rsqrt" for reader in node.output.uses)
