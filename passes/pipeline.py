"""The order of the passes, which is stated nowhere else, and the checks between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from mprewrite.edit.dataset_loops import respell_dataset_loops
from mprewrite.edit.pipelines import separate_pipelines
from mprewrite.edit.specializing import specialize
from mprewrite.edit.upgrades import undo_upgrades, upgrade_ops
from mprewrite.errors import ModelError
from mprewrite.ir.text import to_text
from mprewrite.ir.verifier import faults, wiring_faults
from mprewrite.options import PASS_NAMES
from mprewrite.passes.context import Context, Pass
from mprewrite.passes.freezing.freeze import freeze
from mprewrite.passes.freezing.fusions import keep_fusions, reveal_operands
from mprewrite.passes.fusing.fuse_training import fuse_training
from mprewrite.passes.gradients.guarding import guard_gradients
from mprewrite.passes.layout.channels_last import channels_last
from mprewrite.passes.precision.insert_casts import insert_casts
from mprewrite.passes.precision.plan import PLANNING
from mprewrite.passes.precision.rescale import rescale
from mprewrite.passes.precision.store_weights import store_weights
from mprewrite.passes.repair.master_weights import master_weights
from mprewrite.passes.repair.prune_variables import prune_variables
from mprewrite.passes.repair.repair_dtypes import repair_dtypes
from mprewrite.passes.repair.widen import widen_model
from mprewrite.passes.simplify.activations import restore_gelus
from mprewrite.passes.simplify.retiring import retire_folded_variables
from mprewrite.passes.simplify.simplify import simplify
from mprewrite.passes.simplify.unfolding import unfold_float32_weights
from mprewrite.passes.swapping import settle_swaps
from mprewrite.passes.training.conditional_apply import conditional_apply
from mprewrite.passes.training.finite_check import finite_check
from mprewrite.passes.training.loss_scale import scale_loss
from mprewrite.passes.xla.compiling import compile_with_xla, inline_compiled

Announce = Callable[[str], None]  # Gets the name of each stage as it starts.


def _specialize(context: Context) -> bool:
    return not {PLANNING, scale_loss.name} <= set(context.options.skip) and specialize(context.analyses)


def _downgrade_ops(context: Context) -> bool:
    return undo_upgrades(node for node in context.model.nodes() if not context.plan.is_half(node))


# From the source to a form that the analyses can follow.
NORMALIZATIONS: tuple[Pass, ...] = (
    inline_compiled,
    reveal_operands,
    Pass("dataset-loops", lambda context: respell_dataset_loops(context.model)),
    Pass("separate-pipelines", lambda context: separate_pipelines(context.model)),
)
# From there to the reference: the float32 model that results are compared with.
REPAIRS: tuple[Pass, ...] = (repair_dtypes, prune_variables, master_weights, widen_model, restore_gelus)
# From the reference to a variant, as a recipe says. It is still float32, and plans are made for it.
RESPELLINGS: tuple[Pass, ...] = (
    channels_last,
    fuse_training,
    Pass("specialize", _specialize),
    simplify,
    Pass("upgrade-ops", lambda context: upgrade_ops(context.analyses.flow.live_nodes)),
    rescale,
)
# From a variant to a result, as a plan says.
CONVERSIONS: tuple[Pass, ...] = (
    Pass(PLANNING, lambda context: False),  # Edits nothing. A dump after it shows the plan.
    Pass("downgrade-ops", _downgrade_ops),
    Pass("unfold-weights", unfold_float32_weights),
    scale_loss,
    finite_check,
    conditional_apply,
    insert_casts,
    store_weights,
    Pass("settle-swaps", settle_swaps),
    freeze,
    keep_fusions,
)
# For the one result that is saved.
FINISHES: tuple[Pass, ...] = (
    Pass("retire-variables", retire_folded_variables),
    Pass("guard-gradients", guard_gradients),
    compile_with_xla,
)


def run_passes(passes: Iterable[Pass], context: Context, announce: Announce = lambda stage: None) -> None:
    """Run the passes that the user does not skip. After each edit, drop the analyses and check the model."""
    for stage in passes:
        announce(stage.name)
        context.running = stage.name
        try:
            edited = stage.name not in context.options.skip and stage.run(context)
        except DecodeError as error:  # Collections and savers hold serialized messages, which passes open.
            raise ModelError(f"The model holds a damaged message ({error}). Copy or export it again.") from error
        if edited:
            context.edited_by |= {stage.name}
            context.report.changed |= stage.name in PASS_NAMES  # The others only serve these.
            context.drop_analyses()
        check = wiring_faults if stage in NORMALIZATIONS else faults  # Dtypes need not agree before their repair.
        if stage is repair_dtypes:
            _check_input(context)
        elif edited and (fault := next(check(context.model), None)):
            raise AssertionError(f"{stage.name} left the model unsound: {fault}")
        if stage.name in context.options.dump_after:
            context.report.dumps[stage.name] = to_text(context.model, context.plan.is_half)


def _check_input(context: Context) -> None:
    """Refuse a model that is still ill-typed after the one pass that accepts such models."""
    if fault := next(faults(context.model), None):
        cure = "Do not skip repair-dtypes, or export" if repair_dtypes.name in context.options.skip else "Export"
        raise ModelError(f"{fault}. {cure} the model again with matching dtypes.")
