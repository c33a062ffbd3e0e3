"""Calibrate, compare, and pin as few ops as it takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mprewrite.analysis import ops
from mprewrite.analysis.endpoints import NAME_AN_ENDPOINT, find_endpoints
from mprewrite.attempts import Attempts
from mprewrite.errors import ModelError
from mprewrite.ir.dtypes import FLOATS, Array
from mprewrite.ir.graph import NodeKey, Value
from mprewrite.ir.model import Model
from mprewrite.passes.context import Context
from mprewrite.report import Finding, Range
from mprewrite.runtime import metrics, taps
from mprewrite.runtime.jobs import Batch
from mprewrite.runtime.probes import other_ids
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.trials import NOTHING_TO_COMPARE, Trial, Trials
from mprewrite.runtime.worker import CannotRun, RunFailed, Worker
from mprewrite.verification import blame, calibration
from mprewrite.verification.twins import Twins

# Adam's first update is the sign of the gradient, so rounding flips whole elements of it.
UPDATE_ALLOWANCE = 20
_SUSPICIOUS = 0.1  # Rounding alone rarely explains such an error, even on made-up inputs.
_GROWTH = 4
_MOST_REFINEMENTS = 4
_STAGE = "verify"


@dataclass
class _Result:
    context: Context
    errors: dict[str, float]
    fault: str  # Empty if it holds.
    is_runnable: bool = True
    stalled: tuple[str, ...] = ()  # Training steps that float32 takes and this result skips.


class Verifier:
    def __init__(
        self,
        attempts: Attempts,
        worker: Worker,
        folder: Path | None,
        samples: list[Batch],
        announce: Callable[[str], None],
    ) -> None:
        self._attempts, self._options, self._announce = attempts, attempts.options, announce
        self._reference = reference = attempts.planned()
        training = reference.training
        is_input = not reference.report.changed
        endpoints = find_endpoints(training, self._options.signature) if is_input else attempts.endpoints()
        self.trials = Trials(worker, folder, training, endpoints, samples)
        self._findings: list[Finding] = []
        self._ranges: list[Range] = []
        self._expected: dict[Trial, Outcome] = {}

    def run(self) -> Context:
        try:
            context = self._verified()
        except CannotRun as reason:
            context = self._attempts.lowered()
            context.report.verdict, context.report.verdict_detail = "not checked", str(reason)
        skipped = self.trials.skipped if context.report.verdict != "not checked" else {}
        self._findings += [Finding(_STAGE, "warning", name, f"was not checked: {why}") for name, why in skipped.items()]
        context.report.findings += self._findings
        context.report.ranges = self._ranges
        return context

    def _verified(self) -> Context:
        self._calibrate()
        result = self._try({})
        if result.fault and not result.is_runnable and self._options.force_half:
            raise CannotRun(f"this machine cannot run what --force-half asks for: {result.fault}")
        if result.fault:
            result = self._search(result)
        detail = "skips every step, as its gradients overflow; lower --min-scale or a fixed scale, or pass --samples"
        self._findings += [Finding(_STAGE, "warning", name, detail) for name in result.stalled]
        for label, error in result.errors.items():
            if max(_SUSPICIOUS, self._options.tolerance) < error < math.inf and not label.endswith("/updates"):
                detail = f"differs from float32 by {error:.2g} on made-up inputs; pass --samples to have that repaired"
                self._findings.append(Finding(_STAGE, "warning", label, detail))
        if self._reference.model.checkpoint is None and any(self.trials.drawn.values()):
            detail = "have no stored values, so the check ran on freshly initialized ones and says little of yours"
            self._findings.append(Finding(_STAGE, "warning", "the variables", detail))
        report = result.context.report
        report.errors = result.errors
        names = ", ".join(dict.fromkeys(trial.endpoint.name for trial in self._expected if trial.is_sample))
        report.verdict = "verified" if names else "probed"
        report.verdict_detail = (
            f"{names} within {self._options.tolerance:g} of float32 on the samples"
            if names
            else "outputs are finite on made-up inputs, which prove no accuracy; pass --samples for that"
        )
        if names and not any(outcome.has_numbers() for trial, outcome in self._expected.items() if trial.is_sample):
            report.verdict, report.verdict_detail = "not checked", NOTHING_TO_COMPARE
        return result.context

    def _observed(self, context: Context) -> list[Value]:
        programs = context.model.programs
        nodes = {node: None for t in self.trials.trials for node in t.endpoint.nodes(programs[t.endpoint.program])}
        fed = [
            programs[t.endpoint.program].main.find(i.tensor)
            for t in self.trials.trials
            for i in t.endpoint.inputs.values()
        ]
        ordered = (node for graph in context.model.graphs() for node in graph if node in nodes)
        values = calibration.computed_values(ordered, context.training)
        return list(
            dict.fromkeys([*(value for value in fed if value and value.dtype in FLOATS and value.uses), *values])
        )

    @cached_property
    def _twins(self) -> Twins:
        return Twins(self._reference.training, (value.node for value in self._observed(self._reference)))

    def _calibrate(self) -> None:
        self._announce("calibrate")
        reference, attempts = self._reference, self._attempts
        training = reference.training
        observed = self._observed(reference)
        values = calibration.values_meeting_half(observed, training.flow)
        # Taps rewire the graph, so they go into a model of their own.
        tapped = self._tapped(attempts.repaired(), values, taps.extremes)
        self._expected = self.trials.run_reference(*tapped)
        if not self._expected:
            reasons = list(self.trials.skipped.values())
            raise CannotRun(reasons[0] if reasons else f"it has no signature and no clear outputs; {NAME_AN_ENDPOINT}")
        records = {trial: outcome.taps for trial, outcome in self._expected.items() if outcome.taps is not None}
        magnitudes = calibration.largest_magnitudes(values, [*records.values(), *self._taps_on_other_ids(*tapped)])
        on_samples = [record for trial, record in records.items() if trial.is_sample]
        sampled = calibration.largest_magnitudes(values, on_samples) if on_samples else {}
        pins, faults = calibration.range_pins(magnitudes, training.flow, reference.half, sampled)
        attempts.pins.update(pins)
        sizes = {value.node.key: magnitudes[value] for value in faults}
        for twin, original in self._twins.of(pins).items() if pins else ():
            doubt = "" if twin in self._twins.certain else f"it may be another trace of {original[1]}: "
            attempts.pins.setdefault(twin, doubt + pins[original])
            if sizes.get(original, 0) > 1 and not doubt:
                attempts.overflows[twin] = sizes[original]
        self._ranges = [Range(*value.node.key, value.node.op, size) for value, size in magnitudes.items()]
        for value, fault in sorted(faults.items(), key=lambda item: item[0].node.op not in ops.MATMULS):
            if value.node.op in ops.MATMULS or not any(operand in faults for operand in value.node.inputs):
                self._findings.append(
                    Finding(_STAGE, "out-of-range", value.node.origin, f"{fault}, so it stays float32")
                )

    def _taps_on_other_ids(self, model: Model, shape: tuple[int, int]) -> list[Array]:
        """These only widen the ranges that the samples show, so a batch that the model refuses is no loss."""
        training = self._reference.training
        firsts = {trial.endpoint: trial.batch for trial in reversed(self.trials.trials) if trial.is_sample}
        varied = [
            Trial(endpoint, batch, is_sample=False)
            for endpoint, first in firsts.items()
            for batch in other_ids(endpoint, first, training.flow, training.use)
        ]
        try:
            outcomes = self.trials.run(model, shape, varied).values() if varied else ()
        except CannotRun:
            return []
        return [outcome.taps for outcome in outcomes if isinstance(outcome, Outcome) and outcome.taps is not None]

    def _tapped(
        self, context: Context, values: list[Value], statistic: taps.Statistic
    ) -> tuple[Model, tuple[int, int]]:
        """The same tensors in another reading of the model, tapped. Copies of a function share its rows."""
        rows = {_place(value, self._reference.model): row for row, value in enumerate(values)}
        found = [
            (rows[place], value)
            for node in context.model.nodes()
            if not node.is_added
            for value in node.outputs
            if (place := _place(value, context.model)) in rows
        ]
        return context.model, taps.add_taps(found, len(values), statistic)

    def _try(self, pins: dict[NodeKey, str]) -> _Result:
        context = self._attempts.lowered(pins)
        self._announce("compare")
        errors: dict[str, float] = {}
        faults, stalled = [], []
        for trial, outcome in self.trials.run(context.model).items():
            if isinstance(outcome, RunFailed):
                return _Result(context, {}, f"{trial.endpoint.name} fails with: {outcome}", is_runnable=False)
            expected, limit = self._expected[trial], self._options.tolerance if trial.is_sample else math.inf
            measured = {
                name: (metrics.error(array, outcome.outputs[name]), limit) for name, array in expected.outputs.items()
            }
            if trial.endpoint.updated and not any(step.own_scaler for step in context.training.steps):
                measured["updates"] = (
                    metrics.update_error(expected.changes, outcome.changes),
                    limit * UPDATE_ALLOWANCE,
                )
            if outcome.is_stalled and not any(map(metrics.non_finite, expected.changes.values())):
                stalled.append(trial.endpoint.name)
            for name, (error, allowed) in measured.items():
                label = f"{trial.endpoint.name}/{name}"
                errors[label] = max(error, errors.get(label, 0.0))
                # On made-up inputs a detector may well find one box more.
                is_broken = (
                    math.isinf(error) if name not in outcome.outputs else metrics.non_finite(outcome.outputs[name]) > 0
                )
                if error > allowed or (is_broken and not trial.is_sample):
                    faults.append(f"{label} is not finite" if math.isinf(error) else f"{label} has error {error:.2g}")
        return _Result(context, errors, faults[0] if faults else "", stalled=tuple(dict.fromkeys(stalled)))

    def _suspects(self, failed: _Result) -> list[list[NodeKey]]:
        self._announce("find the ops at fault")
        half = [(d.graph, d.node) for d in failed.context.report.decisions if d.dtype != "float32"]
        if not failed.is_runnable:
            named = [key for key in half if f"{key[1]})" in failed.fault or f"{key[1]}/" in failed.fault]
            return [group for group in (named, [key for key in half if key not in named]) if group]
        values = self._observed(self._reference)
        runs = [
            self.trials.run(*self._tapped(context, values, taps.some_elements))
            for context in (self._attempts.repaired(), failed.context)
        ]
        pairs = [(getattr(runs[0][trial], "taps", None), getattr(runs[1][trial], "taps", None)) for trial in runs[0]]
        rows = [blame.row_errors(a, b) for a, b in pairs if a is not None and b is not None]
        errors = dict(zip(values, map(float, np.max(rows, axis=0)), strict=False)) if rows else {}
        return blame.suspects(errors, self._reference.training.flow, half)

    def _search(self, failed: _Result) -> _Result:
        """Pin ever more of the suspects until it holds, then give back what a few bisections allow."""
        groups = self._suspects(failed)
        reason = f"with it in half, {failed.fault}"

        def pinning(count: int) -> _Result:
            pins = {key: reason for group in groups[:count] for key in group}
            return self._try(pins | dict.fromkeys(self._twins.of(pins), reason))

        too_few, enough = 0, min(1, len(groups))
        while (best := pinning(enough)).fault:
            if enough == len(groups):
                # Taps keep TensorFlow from fusing ops, which moves the reference's last bits.
                self._expected = self.trials.run_reference(self._attempts.repaired().model)
                if not (best := pinning(enough)).fault:
                    break
                cure = "Drop --force-half" if self._options.force_half else "Raise --tolerance, or pass --no-verify"
                raise ModelError(f"With all that may be float32 kept so, still {best.fault}. {cure}.")
            too_few, enough = enough, min(enough * _GROWTH, len(groups))
        for _ in range(_MOST_REFINEMENTS):
            if enough - too_few > 1:
                middle = (too_few + enough) // 2
                result = pinning(middle)
                too_few, enough, best = (middle, enough, best) if result.fault else (too_few, middle, result)
        before, after = (
            sum(d.is_matmul and d.dtype != "float32" for d in r.context.report.decisions) for r in (failed, best)
        )
        count = sum(map(len, groups[:enough]))
        detail = f"stay float32, {before - after} of them matmuls, because in half {failed.fault}"
        self._findings.append(Finding(_STAGE, "given-up", f"{count} more ops", detail))
        return best


def _place(value: Value, model: Model) -> tuple[int, NodeKey, int]:
    return model.programs.index(value.node.graph.program), value.node.key, value.index
