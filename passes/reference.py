"""The model that plans are made for: the input, repaired and simplified, and still float32."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from mprewrite.analysis.numerics.hazards import Hazard, find_hazards
from mprewrite.analysis.numerics.statistics import Statistics
from mprewrite.analysis.training.steps import Training
from mprewrite.edit.dataset_loops import respell_dataset_loops
from mprewrite.edit.pipelines import separate_pipelines
from mprewrite.edit.specializing import specialize
from mprewrite.edit.upgrades import upgrade_ops
from mprewrite.ir.dtypes import Array, HalfFormat
from mprewrite.ir.graph import NodeKey
from mprewrite.ir.model import Model, Variable
from mprewrite.options import Options
from mprewrite.passes.context import Context, Pass
from mprewrite.passes.layout.channels_last import ChannelsLast
from mprewrite.passes.pipeline import REPAIRS, run_passes
from mprewrite.passes.precision.weights import variable_statistics
from mprewrite.passes.simplify.simplify import Simplify


class Reference:
    """A prepared model and what is known of it. Nothing edits it while plans are made, so that stays true."""

    def __init__(self, context: Context) -> None:
        self.model, self.analyses = context.model, context.analyses
        self.report, self.born_half = context.report, frozenset(context.born_half)
        self.born_float32 = frozenset(context.born_float32)
        self.is_simplified, self.is_respelled = context.is_simplified, context.is_respelled
        self._hazards: dict[object, list[Hazard]] = {}
        self._earlier_statistics: dict[Variable, Statistics] = {}

    @property
    def training(self) -> Training:
        return self.analyses.training

    @cached_property
    def _statistics(self) -> dict[Variable, Statistics]:
        return variable_statistics(self.model, self.analyses.use, self._earlier_statistics)

    def revised(self, stage: Pass, options: Options, announce: Callable[[str], None]) -> Reference | None:
        """Run one more pass on this very model. If that edits it, return the reference that replaces this one."""
        report, factors = replace(self.report, changed=False), dict(_factors(self.model))
        context = Context(self.model, options, report, born_half=set(self.born_half), is_simplified=self.is_simplified)
        context.analyses, context.born_float32 = self.analyses, set(self.born_float32)
        run_passes((stage,), context, announce)
        if not report.changed:
            return None
        revised = _numbered(context)
        scaled = {key for key, factor in _factors(self.model).items() if factor is not factors.get(key)}
        revised._earlier_statistics = {v: each for v, each in self._statistics.items() if v.key not in scaled}
        return revised

    def hazards(self, half: HalfFormat, sizes: Mapping[NodeKey, float]) -> list[Hazard]:
        """Return the tensors that half would harm. Most plans of one model share the answer, so it is kept."""
        question = half, frozenset(sizes.items())
        if question not in self._hazards:
            self._hazards[question] = find_hazards(self.training, half, self._statistics, sizes)
        return self._hazards[question]


def prepare(model: Model, options: Options, announce: Callable[[str], None]) -> Reference:
    """Repair the model in place, bring it into the form that planning expects, and number its nodes."""
    has_loops = respell_dataset_loops(model)
    context = Context(model, options, is_respelled=separate_pipelines(model) or has_loops)
    run_passes((*REPAIRS, ChannelsLast()), context, announce)
    if not {"plan-precision", "loss-scale"} <= set(options.skip):
        context.analyses = specialize(context.analyses)
    run_passes((Simplify(),), context, announce)
    if upgrade_ops(context.analyses.flow.live_nodes):
        context.drop_analyses()
    return _numbered(context)


def _factors(model: Model) -> dict[str, Array]:
    return model.checkpoint.factors if model.checkpoint else {}


def _numbered(context: Context) -> Reference:
    for serial, node in enumerate(context.model.nodes(), 1):
        node.serial = serial
    return Reference(context)
