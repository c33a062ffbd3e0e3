"""Verifying a recipe: calibrate, compare its result with float32 as both would be served, and search for a cure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.endpoints import NAME_AN_ENDPOINT, Endpoint
from mprewrite.analysis.work import is_heavy
from mprewrite.errors import CannotRun, NoKernel, RunFailed
from mprewrite.inputs.samples.matching import Samples
from mprewrite.ir.graph import NodeKey
from mprewrite.judging.distances import non_finite
from mprewrite.passes.compiler import Compiler
from mprewrite.passes.context import Context
from mprewrite.passes.layout.channels_last import channels_last
from mprewrite.passes.layout.functions import graphs_to_move
from mprewrite.passes.pipeline import Announce
from mprewrite.passes.precision.plan import Evidence
from mprewrite.passes.precision.rescale import rescale
from mprewrite.passes.recipe import Recipe
from mprewrite.passes.repair.repair_dtypes import repair_dtypes
from mprewrite.passes.variant import Variant
from mprewrite.passes.xla.compiling import compile_with_xla
from mprewrite.reasons import Reason, Rule
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.observations import judge_endpoints, metrics_of
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.side_by_side import Baseline, side_by_side, succeeded
from mprewrite.runtime.trials import Trial, TrialKey, Trials
from mprewrite.verification import compiled
from mprewrite.verification.candidates import Candidate
from mprewrite.verification.measuring import Calibration, Measurer
from mprewrite.verification.search import Search
from mprewrite.verification.verdicts import Verdict
from mprewrite.verification.written import Replay

_SUSPICIOUS = 0.1  # Rounding alone rarely explains such an error, even on made-up inputs.


class Verifier:
    """Checks the results of any number of one compiler's variants, on the same trials and against one baseline."""

    def __init__(
        self,
        compiler: Compiler,
        machine: Machine,
        samples: Samples,
        announce: Announce,
        earlier: Verifier | None = None,
    ) -> None:
        """`earlier` has checked the same input. Its runs serve again, if no repair made either reference differ."""
        self._compiler, self._options, self._machine, self._announce = compiler, compiler.options, machine, announce
        self._settled: Baseline | CannotRun | None = None
        self.trials: Trials
        if (
            earlier
            and earlier.has_run_the_input
            and compiler.reference.edited_by == earlier._compiler.reference.edited_by
        ):
            compiler.endpoints, self.trials, self._settled = (
                earlier._compiler.endpoints,
                earlier.trials,
                earlier._settled,
            )
        else:
            self.trials = Trials(compiler.reference.analyses, compiler.endpoints, samples)
        self._metrics = metrics_of(compiler.endpoints, self._options)
        self._prepared: list[Variant] = []  # The compiler keeps a variant only while someone holds it.
        self._met_nan: set[TrialKey] = set()  # The trials in which float32 passes through a NaN.
        self._scales_itself = False  # A step with a scaler of its own may rightly skip its first updates.

    def prepare(self, recipe: Recipe) -> None:
        """Run the baseline now, and build and plan the recipe's variant meanwhile. This only saves time."""

        def build_and_plan() -> None:
            self._prepared.append(variant := self._compiler.build(recipe))
            self._compiler.plan(variant, Evidence())

        with self._machine.worker.meanwhile(build_and_plan), suppress(CannotRun):
            self._baseline()

    def verify(self, variant: Variant) -> Candidate:
        """Return the variant's result with the fewest pins that holds, and its verdict in its report.

        Raise ModelError if none holds.
        """
        compiler, calibration = self._compiler, Calibration()
        self._prepared.clear()
        verdict = Verdict(self._options, self.trials, self._machine, compiler.endpoints)
        plan = compiler.plan(variant, Evidence())
        self._announce("calibrate")
        try:
            verdict.note_baseline(self._baseline_model.model, compiler.is_widened)
            expected, measurer = self._baseline().expected, Measurer(variant, self.trials, self._machine)
            calibration = measurer.calibrate(plan)
            if expected and (rescaled := self._rescaled(measurer, calibration)):
                variant, measurer = rescaled, measurer.of_rescaled(rescaled)
                calibration = measurer.calibrate(compiler.plan(variant, Evidence()))
            attempt = partial(self._try, variant, calibration)
            best = attempt(calibration.evidence.with_pins(self._unchecked_pins(variant)))
            if best.failure and isinstance(best.failure[1], NoKernel) and self._options.force_half:
                raise CannotRun(f"this machine cannot run what --force-half asks for: {best.fault}")
        except CannotRun as reason:
            context = compiler.apply(variant, compiler.plan(variant, calibration.evidence))
            verdict.not_checked(context, calibration, str(reason))
            return Candidate(context, calibration.evidence)
        if self._options.dtype == "float32" and best.differs_finitely:
            verdict.unlike_input(best)  # There is no half op left to blame.
            return Candidate(best.context, best.evidence)
        if best.fault or best.doubts:
            self._announce("find the ops at fault")
        search = Search(attempt, measurer, verdict, self._options)
        missed = best if best.fault else None
        best = search.repair(best) if best.fault else best
        best = search.reduce_probe_error(best) if best.doubts else best
        verdict.checked(best, calibration)
        best.unsearched = missed
        return best

    def replays(self, result: Candidate) -> list[Replay]:
        """Return some of the runs that verified a result, for the last check to make again on the written files."""
        is_emulated = bool(result.first_outcomes) and self._machine.emulates(result.context.recipe.target)
        return [
            Replay(trial, self._baseline().expected[trial], actual, result.errors, is_emulated)
            for trial, actual in result.first_outcomes.items()
        ]

    @property
    def has_run_the_input(self) -> bool:
        """Whether the baseline is a float32 input, on which every endpoint that has a trial ran."""
        is_whole = isinstance(self._settled, Baseline) and not self.trials.without_kernel
        return is_whole and not self._compiler.is_widened

    def runnable_input(self) -> Analyses:
        """Return the input as it is, or what is nearest to it if it needs a repair or a kernel to run here."""
        compiler = self._compiler
        if self._baseline_model is not compiler.reference or repair_dtypes.name in compiler.reference.edited_by:
            return self._baseline_model.analyses
        return Analyses(compiler.source)

    @cached_property
    def _baseline_model(self) -> Context:
        """The model to compare with: the one nearest to the input that this machine has the kernels for."""
        compiler, reference, recipe = self._compiler, self._compiler.reference, self._compiler.default_recipe
        if self._options.dtype == "float32":
            return compiler.before_widening() if compiler.is_widened else reference
        if channels_last.name not in recipe.rewrites or not graphs_to_move(reference.analyses.flow):
            return reference
        with suppress(CannotRun):
            results = self._machine.runner(reference.analyses, recipe.target).run(self.trials.kept)
            if not any(isinstance(result, RunFailed) for result in results.values()):
                return reference
        return compiler.build(recipe.unsimplified()).context

    def _baseline(self) -> Baseline:
        """Return the baseline, or raise the reason why it does not run. Either is found out once."""
        if self._settled is None:
            target = self._compiler.default_recipe.target
            try:
                self._settled = self._machine.baseline(self.trials, self._baseline_model.analyses, target)
            except CannotRun as reason:
                self._settled = reason
        if isinstance(self._settled, CannotRun):
            raise self._settled
        return self._settled

    def _rescaled(self, measurer: Measurer, calibration: Calibration) -> Variant | None:
        """Return a variant in which the matmuls that only their range keeps in float32 are scaled, if there are any."""
        compiler, variant = self._compiler, measurer.variant
        if variant.training.trains or rescale.name in self._options.skip or variant.recipe.overflows:
            return None
        overflows = measurer.overflows(compiler.plan(variant, calibration.evidence))
        rescaled = compiler.build(variant.recipe.rescaling(overflows))
        return rescaled if rescale.name in rescaled.context.edited_by else None

    def _unchecked_pins(self, variant: Variant) -> dict[NodeKey, Reason]:
        """Pin the matmuls that only unchecked methods use, so that "verified" holds for the whole model."""
        if self._options.samples is None or self._options.signature or self._options.outputs:
            return {}
        endpoints, training, programs = self._compiler.endpoints, variant.training, variant.model.programs
        ran = {trial.endpoint for trial in self.trials.kept}
        missed = [endpoint for endpoint in endpoints if endpoint.is_method and endpoint not in ran]
        methods = [(endpoint.name, list(endpoint.nodes(programs[endpoint.program]))) for endpoint in missed]
        for program in programs:
            for name, function in program.uncallable_methods.items():
                graphs = training.flow.with_callees([program.functions[function]])
                methods.append((name, [node for graph in graphs for node in graph]))
        # A method that trains has its finite check instead.
        step_writes = {node for step in training.steps for node in step.fed_writes}
        serving = [(name, nodes) for name, nodes in methods if step_writes.isdisjoint(nodes)]
        pins = {node.key: Rule.UNCHECKED(name) for name, nodes in serving for node in filter(is_heavy, nodes)}
        others = (endpoint for endpoint in endpoints if pins and endpoint not in missed)
        shared = {node.key for endpoint in others for node in endpoint.nodes(programs[endpoint.program])}
        return {key: reason for key, reason in pins.items() if key not in shared}

    def _try(self, variant: Variant, calibration: Calibration, evidence: Evidence) -> Candidate:
        """Plan with this evidence, run the result, and judge it."""
        if not self.trials.kept:
            reasons = list(self.trials.skipped.values())
            raise CannotRun(reasons[0] if reasons else f"it has no signature and no clear outputs; {NAME_AN_ENDPOINT}")
        self._met_nan |= calibration.met_nan
        self._scales_itself = any(step.own_scaler for step in variant.training.steps)
        return self._compare(self._compiler.apply(variant, self._compiler.plan(variant, evidence)), evidence)

    def check_compilation(self, finished: Context) -> None:
        """Run a checked result again if finishing changed what XLA compiles. Raise ModelError if it no longer holds."""
        if compile_with_xla.name in finished.edited_by and finished.report.device:
            try:
                rerun = self._compare(finished, Evidence())
            except CannotRun as reason:
                raise compiled.refusal(finished, f"it could not be run: {reason}") from None
            compiled.confirm(rerun, self._machine)

    def _compare(self, context: Context, evidence: Evidence) -> Candidate:
        """Run a result beside the baseline, and judge it."""
        self._announce("compare")
        runner = self._machine.runner(context.analyses, context.recipe.target)
        stalled: dict[str, None] = {}
        failures: list[tuple[str, RunFailed]] = []
        firsts: dict[Endpoint, tuple[Trial, Outcome]] = {}

        def results() -> Iterator[tuple[Trial, Outcome, Outcome]]:
            for trial, (baseline, actual) in side_by_side(self.trials, self._baseline(), runner):
                if isinstance(actual, RunFailed):
                    failures.append((trial.endpoint.name, actual))
                    return
                expected = succeeded(baseline)
                firsts.setdefault(trial.endpoint, (trial, actual))
                if actual.is_stalled and not any(non_finite(change.sketch) for change in expected.changes.values()):
                    stalled[trial.endpoint.name] = None
                yield trial, replace(expected, changes={}) if self._scales_itself else expected, actual

        judged = judge_endpoints(results(), self._tolerance, self._metrics, self._met_nan)
        if failures:
            return Candidate(context, evidence, failure=failures[0])
        return Candidate(context, evidence, judged, stalled=tuple(stalled), first_outcomes=dict(firsts.values()))

    def _tolerance(self, on_samples: bool) -> float:
        return max(self._options.tolerance, 0 if on_samples else _SUSPICIOUS)
