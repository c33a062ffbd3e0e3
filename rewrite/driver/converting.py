"""One model in memory through the passes and the checks, as one set of options says."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mprewrite.inputs.samples.matching import Samples
from mprewrite.ir.model import Model
from mprewrite.options import Options
from mprewrite.passes.compiler import Compiler
from mprewrite.passes.context import Context
from mprewrite.passes.fusing.fuse_training import fuse_training
from mprewrite.passes.pipeline import FINISHES, Announce, run_passes
from mprewrite.passes.precision.plan import Evidence
from mprewrite.passes.recipe import Recipe
from mprewrite.passes.simplify.simplify import simplify
from mprewrite.passes.variant import Variant
from mprewrite.reporting.figures import add_figures
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.observations import metrics_of
from mprewrite.verification.candidates import Candidate
from mprewrite.verification.search import Incurable
from mprewrite.verification.verifying import Verifier
from mprewrite.verification.written import Replay


@dataclass(frozen=True)
class Conversion:
    """A result, with what made it and what checked it."""

    options: Options  # As they were given.
    compiler: Compiler
    verifier: Verifier | None
    result: Context
    replays: list[Replay] = field(default_factory=list)  # Some of the runs that verified it.
    unsearched: Candidate | None = None  # The faster result that missed the tolerance, if a search had to mend one.

    def with_xla(self, xla: bool | None) -> Conversion:
        """Return a copy of a conversion that is not finished yet, with another choice of compilation."""
        result = self.result.fork()
        result.options = replace(result.options, xla=xla)
        return replace(self, options=replace(self.options, xla=xla), result=result)

    def finish(self, announce: Announce) -> None:
        """Make the edits that only a saved result gets."""
        run_passes(FINISHES, self.result, announce)

    def check_compilation(self) -> None:
        """Raise ModelError if the finished result goes wrong under XLA."""
        if self.verifier:
            self.verifier.check_compilation(self.result)


def convert(
    source: Model,
    options: Options,
    machine: Machine,
    samples: Samples,
    announce: Announce,
    earlier: Verifier | None = None,
) -> Conversion:
    """Return the verified result, not yet finished. `earlier` has checked the same model, and may spare a run."""
    compiler = Compiler(source, options, announce)
    if options.metrics:
        metrics_of(compiler.endpoints, options)  # Refuses a name that matches nothing.
    if not options.verify:
        return Conversion(options, compiler, None, best_result(compiler, compiler.default_recipe, _unchecked(compiler)))
    verifier = Verifier(compiler, machine, samples, announce, earlier)
    verifier.prepare(compiler.default_recipe)
    verified: list[Candidate] = []

    def rewrite(variant: Variant) -> Context:
        verified.append(verifier.verify(variant))
        return verified[-1].context

    result = best_result(compiler, compiler.default_recipe, rewrite)
    return Conversion(options, compiler, verifier, result, verifier.replays(verified[-1]), verified[0].unsearched)


def _unchecked(compiler: Compiler) -> Callable[[Variant], Context]:
    def rewrite(variant: Variant) -> Context:
        context = compiler.apply(variant, compiler.plan(variant, Evidence()), in_place=True)
        context.report.verdict_detail = "--no-verify was given"
        return context

    return rewrite


def best_result(
    compiler: Compiler, recipe: Recipe, rewrite: Callable[[Variant], Context], fuses_anyway: bool = False
) -> Context:
    """Return what `rewrite` makes of the recipe, or of the model's own spelling if respelling it did not help.

    With `fuses_anyway`, a step keeps its fused ops even if no op becomes half, as when it was mixed already.
    """
    variant = compiler.build(recipe)
    respelling = next((stage for stage in (simplify, fuse_training) if stage.name in variant.context.edited_by), None)
    plain = recipe.unsimplified().without({fuse_training.name})
    try:
        result = rewrite(variant)
    except Incurable as fault:
        if not respelling:
            raise
        result = rewrite(compiler.build(plain))
        result.note("not-simplified", "the model", f"Simplifying it was given up: {fault.cause}.", stage=respelling)
    else:
        # A model that gains nothing from half stays as it is.
        if respelling and not result.plan.half_ops() and not (respelling is fuse_training and fuses_anyway):
            result = rewrite(compiler.build(plain))
    add_figures(result.analyses.flow, result.report)
    compiler.drop_idle_edits(result)
    return result
