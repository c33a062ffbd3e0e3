"""The order of the passes, and the checks between them."""

from __future__ import annotations

from collections.abc import Callable

from google.protobuf.message import DecodeError

from mprewrite.errors import ModelError
from mprewrite.ir.text import to_text
from mprewrite.ir.verifier import faults
from mprewrite.passes.context import Context, Pass
from mprewrite.passes.precision.insert_casts import InsertCasts
from mprewrite.passes.precision.store_weights import StoreWeights
from mprewrite.passes.repair.master_weights import MasterWeights
from mprewrite.passes.repair.prune_variables import PruneVariables
from mprewrite.passes.repair.repair_dtypes import RepairDtypes
from mprewrite.passes.repair.widen import Widen
from mprewrite.passes.training.conditional_apply import ConditionalApply
from mprewrite.passes.training.finite_check import FiniteCheck
from mprewrite.passes.training.loss_scale import ScaleLoss

# After these the model computes what it should, in float32: the reference that verification compares with.
REPAIRS: tuple[Pass, ...] = (RepairDtypes(), PruneVariables(), MasterWeights(), Widen())
PLANNING = "plan-precision"  # Comes between the two lists. It makes a plan, and edits nothing.
CONVERSIONS: tuple[Pass, ...] = (ScaleLoss(), FiniteCheck(), ConditionalApply(), InsertCasts(), StoreWeights())


def run_passes(passes: tuple[Pass, ...], context: Context, announce: Callable[[str], None]) -> None:
    """Run the passes that the user does not skip. After each edit, drop the analyses and check the model."""
    for stage in passes:
        announce(stage.name)
        try:
            edited = stage.name not in context.options.skip and stage.run(context)
        except DecodeError as error:  # Collections and savers hold serialized messages, which passes open.
            raise ModelError(f"The model holds a damaged message ({error}). Copy or export it again.") from error
        if edited:
            context.report.changed = True
            context.drop_analyses()
        if isinstance(stage, RepairDtypes):
            _check_input(context)
        elif edited and (fault := next(faults(context.model), None)):
            raise AssertionError(f"{stage.name} left the model unsound: {fault}")
        dump(stage.name, context)


def _check_input(context: Context) -> None:
    """Refuse a model that is still ill-typed after the one pass that accepts such models."""
    if fault := next(faults(context.model), None):
        cure = "Do not skip repair-dtypes, or export" if RepairDtypes.name in context.options.skip else "Export"
        raise ModelError(f"{fault}. {cure} the model again with matching dtypes.")


def dump(name: str, context: Context) -> None:
    """Add the model as text to the report, if --dump-after names this pass."""
    if name in context.options.dump_after:
        context.report.dumps[name] = to_text(context.model, context.plan.is_half)
