"""The stages of a rewrite. Each makes a new model, and leaves the one before it as it was.

reference = repair(source)
variant   = build(reference, recipe)
plan      = plan(variant, evidence)
result    = apply(variant, plan)
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from importlib import metadata
from weakref import WeakValueDictionary

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.endpoints import Endpoint, find_endpoints
from mprewrite.ir.cloning import clone_model
from mprewrite.ir.model import Model
from mprewrite.options import PASS_NAMES, Options, chosen_dtype, chosen_loss_scale, stores_half_weights
from mprewrite.passes.context import Context, Pass
from mprewrite.passes.pipeline import CONVERSIONS, NORMALIZATIONS, REPAIRS, RESPELLINGS, Announce, run_passes
from mprewrite.passes.precision.choices import confirm_choices
from mprewrite.passes.precision.plan import PLANNING, Evidence, Plan, Policy
from mprewrite.passes.precision.plan_precision import make_plan
from mprewrite.passes.precision.rescale import rescale
from mprewrite.passes.precision.store_weights import warn_of_unscaled_fine_tuning
from mprewrite.passes.precision.weights import KnownStatistics
from mprewrite.passes.recipe import Recipe
from mprewrite.passes.repair.master_weights import master_weights
from mprewrite.passes.repair.repair_dtypes import repair_dtypes
from mprewrite.passes.repair.widen import widen_model
from mprewrite.passes.selection import apply_selection, check_patterns, user_choices
from mprewrite.passes.simplify.simplify import simplify
from mprewrite.passes.training.loss_scale import scale_loss
from mprewrite.passes.variant import Variant

_WIDENINGS = frozenset({master_weights.name, widen_model.name})
_ONLY_FOR_HALF = [name for name in PASS_NAMES if name not in (repair_dtypes.name, *_WIDENINGS)]


class Compiler:
    """Repairs one model, and then makes as many variants, plans and results of it as are asked for."""

    def __init__(self, source: Model, options: Options, announce: Announce = lambda stage: None) -> None:
        if options.dtype == "float32":
            options = replace(options, skip=(*options.skip, *_ONLY_FOR_HALF))
        apply_selection(source, options)
        self.source, self.options, self._announce = source, options, announce
        self._spare: tuple[Model, Analyses] | None = None  # A model, and a clone of it that no pass has edited.
        self._variants: WeakValueDictionary[Recipe, Variant] = WeakValueDictionary()
        self._statistics: KnownStatistics = {}
        self._normalized = self._advance(Context(source, options), NORMALIZATIONS)
        self.reference = self._advance(self._normalized, REPAIRS)
        self.default_recipe = self.reference.recipe

    def _fork(self, start: Context) -> Context:
        spare, self._spare = self._spare, None
        return start.fork(spare[1] if spare and spare[0] is start.model else None)

    def _advance(self, start: Context, passes: tuple[Pass, ...]) -> Context:
        """Return what the passes make of a clone. If they edit nothing, the clone and its analyses serve again."""
        context = self._fork(start)
        run_passes(passes, context, self._announce)
        if context.edited_by != start.edited_by:
            return context
        self._spare = start.model, context.analyses
        return context.fork(start.analyses)

    @cached_property
    def endpoints(self) -> list[Endpoint]:
        """The ways to call the input. A repair can leave loose ends, which would be taken for outputs."""
        return find_endpoints(self._normalized.analyses.training, self.options.signature, with_methods=True)

    @property
    def is_widened(self) -> bool:
        """Whether the input was mixed, and the reference is that model in float32."""
        return not _WIDENINGS.isdisjoint(self.reference.edited_by)

    def before_widening(self) -> Context:
        """Return the input, well typed but still mixed, for checking a result that is the reference itself."""
        return self._advance(self._normalized, (repair_dtypes,))

    def build(self, recipe: Recipe) -> Variant:
        """Return the variant that the recipe describes. It is built once for as long as anyone holds it."""
        if variant := self._variants.get(recipe):
            return variant
        context = self._fork(self.build(recipe.rescaling(())).context if recipe.overflows else self.reference)
        context.recipe = recipe
        run_passes((rescale,) if recipe.overflows else RESPELLINGS, context, self._announce)
        if recipe == self.default_recipe and simplify.name not in self.options.skip:
            check_patterns(context.model, self.options, for_added_nodes=True)
        variant = self._variants[recipe] = Variant(context, self._statistics)
        return variant

    def plan(self, variant: Variant, evidence: Evidence) -> Plan:
        """Return the best plan for the variant that respects the evidence."""
        self._announce(PLANNING)
        if PLANNING in self.options.skip:
            return Plan()
        if variant.latest_plan is None or variant.latest_plan[0] != evidence:
            variant.latest_plan = evidence, make_plan(variant, self._policy(variant.model), evidence)
        return variant.latest_plan[1]

    def _policy(self, model: Model) -> Policy:
        options, has_scale = self.options, chosen_loss_scale(self.options) is not None
        return Policy(
            patterns=user_choices(model, options),
            stores_weights=stores_half_weights(options),
            scales_loss=has_scale and scale_loss.name not in options.skip,
            allows_unscaled_gradients=not has_scale,
            stores_all_weights=options.weights == "half",
        )

    def apply(self, variant: Variant, plan: Plan, in_place: bool = False) -> Context:
        """Return the variant, converted as the plan says. `in_place` saves a clone, and uses the variant up."""
        is_for_fine_tuning = self.options.weights == "float32" and not variant.training.trains
        if in_place:
            del self._variants[variant.recipe]
        result = variant.context.fork(variant.analyses if in_place else None)
        result.plan, report = plan, result.report
        report.version, report.dtype = metadata.version("mprewrite"), chosen_dtype(self.options)
        report.decisions = plan.decisions(variant.target.half.name)
        run_passes(CONVERSIONS, result, self._announce)
        if is_for_fine_tuning:
            warn_of_unscaled_fine_tuning(result)
        confirm_choices(result.analyses.flow, self.options, plan, report)
        return result

    def drop_idle_edits(self, result: Context) -> None:
        """Give a result the input's own graphs back, if all its edits only served passes that then did nothing."""
        if result.edited_by and not result.report.changed:
            result.model = clone_model(self.source)
            result.drop_analyses()
