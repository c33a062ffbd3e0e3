"""The order of the passes, and the checks between them."""

from __future__ import annotations

from collections.abc import Callable

from mprewrite.errors import ModelError
from mprewrite.ir.text import to_text
from mprewrite.ir.verifier import faults
from mprewrite.passes.context import Context, Pass
from mprewrite.passes.precision.insert_casts import InsertCasts
from mprewrite.passes.precision.plan_precision import PlanPrecision
from mprewrite.passes.precision.store_weights import StoreWeights
from mprewrite.passes.repair.master_weights import MasterWeights
from mprewrite.passes.repair.prune_variables import PruneVariables
from mprewrite.passes.repair.repair_dtypes import RepairDtypes
from mprewrite.passes.training.conditional_apply import ConditionalApply
from mprewrite.passes.training.finite_check import FiniteCheck
from mprewrite.passes.training.loss_scale import ScaleLoss

# After these the model computes what it should, in float32: the reference that verification compares with.
REPAIRS: tuple[Pass, ...] = (RepairDtypes(), PruneVariables(), MasterWeights())
LOWERING: tuple[Pass, ...] = (
    PlanPrecision(),
    ScaleLoss(),
    FiniteCheck(),
    ConditionalApply(),
    InsertCasts(),
    StoreWeights(),
)


def run_passes(passes: tuple[Pass, ...], context: Context, announce: Callable[[str], None]) -> None:
    options, report = context.options, context.report
    for stage in passes:
        announce(stage.name)
        edited = stage.name not in options.skip and stage.run(context)
        report.changed = report.changed or edited
        # Only the first pass accepts an ill-typed model, so a fault after it is the input's.
        is_first = stage is REPAIRS[0]
        if (edited or is_first) and (fault := next(faults(context.model), None)):
            if is_first:
                cure = "Do not skip repair-dtypes, or export" if stage.name in options.skip else "Export"
                raise ModelError(f"{fault}. {cure} the model again with matching dtypes.")
            raise AssertionError(f"{stage.name} left the model unsound: {fault}")
        if stage.name in options.dump_after:
            report.dumps[stage.name] = to_text(context.model)
