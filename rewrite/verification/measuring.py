"""Looking inside a running model: the ranges that float32 reaches, and where half's error arises."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np

from mprewrite import ops
from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.flow import carries_numbers
from mprewrite.analysis.work import Work
from mprewrite.edit import taps
from mprewrite.edit.rounding import add_rounding
from mprewrite.errors import CannotRun
from mprewrite.inputs.probes import other_ids
from mprewrite.ir.cloning import clone_model
from mprewrite.ir.dtypes import FLOATS, Array
from mprewrite.ir.graph import Node, NodeKey, Value
from mprewrite.ir.model import Model
from mprewrite.judging.judge import Judgement
from mprewrite.passes.context import Context
from mprewrite.passes.precision.plan import Evidence, Plan
from mprewrite.passes.precision.rescale import operands_of
from mprewrite.passes.recipe import Extremes, Overflow
from mprewrite.passes.variant import Variant
from mprewrite.reasons import Reason, Rule
from mprewrite.report import Range
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.observations import Judged
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.side_by_side import Runner, side_by_side
from mprewrite.runtime.trials import Result, Trial, TrialKey, Trials
from mprewrite.verification import blame, calibration
from mprewrite.verification.harms import Harms, find_harms
from mprewrite.verification.other_traces import OtherTraces
from mprewrite.verification.parts import Part, find_parts, rounding_places
from mprewrite.verification.rehearsal import Rehearsal, faulty_outputs

_RANGE_RULES = (Rule.MAGNITUDE, Rule.MEASURED_RANGE)


@dataclass
class Calibration:
    """What measuring a variant showed: its ranges, and the evidence that they give for planning."""

    evidence: Evidence = field(default_factory=Evidence)
    ranges: list[Range] = field(default_factory=list)
    faults: dict[Value, str] = field(default_factory=dict)  # The tensors at which half's range is first left, and how.
    met_nan: set[TrialKey] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)  # Why an endpoint's ranges could not be measured.


class Measurer:
    """Runs tapped copies of a model, to measure ranges and to find the ops that cause an error."""

    def __init__(
        self, variant: Variant, trials: Trials, machine: Machine, readings: calibration.Readings | None = None
    ) -> None:
        self.variant, self._trials, self._machine = variant, trials, machine
        self._readings = readings or calibration.Readings()
        endpoints = dict.fromkeys(trial.endpoint for trial in (*trials.kept, *trials.without_kernel))
        programs = variant.model.programs
        self.nodes = {node: None for endpoint in endpoints for node in endpoint.nodes(programs[endpoint.program])}
        fed = [programs[e.program].main.find(given.tensor) for e in endpoints for given in e.inputs.values()]
        ordered = (node for node in variant.model.nodes() if node in self.nodes)
        computed = calibration.computed_values(ordered, variant.training)
        self._observed = list(dict.fromkeys([*(v for v in fed if v and v.dtype in FLOATS and v.uses), *computed]))

    def of_rescaled(self, rescaled: Variant) -> Measurer:
        """Return the measurer of a variant that rescales this one. It knows what this one does, without a run."""
        readings = self._readings.carried_to(rescaled.model, rescaled.context.multiples)
        return Measurer(rescaled, self._trials, self._machine, readings)

    @cached_property
    def other_traces(self) -> OtherTraces:
        return OtherTraces(self.variant.training, (value.node for value in self._observed))

    def calibrate(self, plan: Plan) -> Calibration:
        """Measure the ranges that the plan's half ops would meet, and find the ops for which they leave no room."""
        flow, half = self.variant.training.flow, self.variant.target.half
        values = calibration.values_meeting_half(self._observed, plan, flow)
        magnitudes, readings = self._magnitudes(values), self._readings
        sampled = [value for value in magnitudes if value in readings.on_samples]
        pins, faults = calibration.range_pins(magnitudes, flow, half, sampled)
        first = [
            v for v in faults if v.node.op in ops.MATMULS or not any(operand in faults for operand in v.node.inputs)
        ]
        return Calibration(
            self._with_other_traces(pins, {value.node.key: magnitudes[value] for value in faults}),
            [Range(*value.node.key, value.node.op, size) for value, size in magnitudes.items()],
            {value: faults[value] for value in sorted(first, key=lambda value: value.node.op not in ops.MATMULS)},
            readings.met_nan,
            readings.failures,
        )

    def _magnitudes(self, wanted: list[Value]) -> dict[Value, float]:
        """Return the largest magnitude of each tensor whose op runs, measuring those that were not measured before."""
        readings = self._readings
        if values := [value for value in wanted if value not in readings.tapped]:
            self._measure(values)
        return {value: readings.largest[value] for value in wanted if value in readings.largest}

    def _measure(self, values: list[Value]) -> None:
        readings, trials = self._readings, self._trials
        # What cannot run as served may still run op by op. Other ids widen the ranges that the samples show.
        other_ids, maxima = self._with_other_ids(), dict[bool, Array]()
        runner = self._tapped(self.variant.model, values, taps.extremes)
        try:
            for trial, (result,) in side_by_side(trials.with_more([*trials.without_kernel, *other_ids]), runner):
                if isinstance(result, Outcome) and (record := result.taps) is not None:
                    if (record[:, 1] > 0).any():  # The second column flags a NaN.
                        readings.met_nan.add(trial.key)
                    maxima[trial.is_sample] = np.maximum(maxima.get(trial.is_sample, record), record)
                elif trial not in other_ids:  # The model may well refuse those.
                    readings.failures[trial.endpoint.name] = str(result)
        except CannotRun as reason:
            # Once there are records, only streamed samples were left to run.
            missed = (trial for trial in (*trials.kept, *trials.without_kernel) if trial.is_sample or not maxima)
            readings.failures |= {trial.endpoint.name: str(reason) for trial in missed}
        readings.tapped.update(values)
        readings.largest |= calibration.largest_magnitudes(values, maxima.values())
        readings.on_samples.update(calibration.largest_magnitudes(values, [maxima[True]] if True in maxima else []))

    def overflows(self, plan: Plan) -> tuple[Overflow, ...]:
        """Measure each matmul that the plan keeps in float32 only for its range."""
        choices = {node: plan.choices.get(node.serial) for node in self.nodes if node.op in ops.MATMULS}
        kept = [node for node, choice in choices.items() if choice and choice.reason.rule in _RANGE_RULES]
        operands_and_result = {
            node: tensors
            for node in kept
            if len(tensors := [*operands_of(node), node.output]) == 3 and not any(v.port.is_ref for v in tensors)
        }
        sizes = self._magnitudes(list(dict.fromkeys(chain(*operands_and_result.values()))))
        barred = self._not_to_rescale() if kept else set()
        serials: dict[NodeKey, list[int]] = defaultdict(list)
        for node in self.variant.training.flow.live_nodes:
            if node.op in ops.MATMULS:
                serials[node.key].append(node.serial)
        return tuple(
            Overflow(
                tuple(serial for key in (node.key, *self.other_traces.of([node.key])) for serial in serials[key]),
                Extremes(*map(sizes.__getitem__, tensors)),
            )
            for node, tensors in operands_and_result.items()
            if node.output not in barred and all(value in sizes for value in tensors)
        )

    def _not_to_rescale(self) -> set[Value]:
        """Return the tensors that need float32 for more than their range, or whose true range no run has shown."""
        hazards = [each for each in self.variant.hazards({}) if each.covers_matmuls]
        large = [each.value for each in hazards if each.reason.rule is Rule.LARGE_INPUT]
        # Made-up inputs are far smaller than those that such a layer expects, and so is all that follows from them.
        misjudged = self.variant.training.flow.downstream(large).keys() - self._readings.on_samples
        return misjudged | {each.value for each in hazards if each.reason.rule not in (*_RANGE_RULES, Rule.LARGE_INPUT)}

    def _with_other_traces(self, pins: dict[NodeKey, Reason], sizes: Mapping[NodeKey, float]) -> Evidence:
        """Return the pins, carried over to the other traces of the same layers."""
        other_pins, other_sizes = {}, {}
        for other, original in self.other_traces.of(pins).items() if pins else ():
            doubt = "" if other in self.other_traces.certain else f"it may be another trace of {original[1]}: "
            other_pins[other] = Rule.MEASURED_RANGE(doubt + pins[original].text)
            if sizes.get(original, 0) > 1 and not doubt:
                other_sizes[other] = sizes[original]
        return Evidence(other_pins | pins, other_sizes)

    def _with_other_ids(self) -> list[Trial]:
        training = self.variant.training
        firsts = {trial.endpoint: trial.batch for trial in reversed(self._trials.kept) if trial.is_sample}
        return [
            Trial(endpoint, batch, is_sample=False)
            for endpoint, first in firsts.items()
            for batch in other_ids(endpoint, first, training.flow, training.use)
        ]

    def _tapped(self, original: Model, values: list[Value], statistic: taps.Statistic) -> Runner[Result]:
        """Return a runner of the model with taps on these tensors of the variant. A function's copies share rows."""
        model = clone_model(original)
        rows = {_place(value, self.variant.model): row for row, value in enumerate(values)}
        found = [
            (rows[place], value)
            for node in model.nodes()
            if node.serial
            for value in node.outputs
            if (place := _place(value, model)) in rows
        ]
        shape = taps.add_taps(found, len(values), statistic)
        return self._machine.runner(Analyses(model), self.variant.target, shape)

    def harms(self, plan: Plan, failures: list[Judged], tolerance: float) -> list[Harms]:
        """Return, for each endpoint, the half layers behind its faulty outputs and the harm that each does.

        Raise CannotRun if rounding in the float32 model cannot show that.
        """
        found, rehearsed = [], dict[object, tuple[list[Part], Harms]]()
        for failed in failures:
            parts = self._parts(plan, failed)
            # Errors that agree to the last bit come from another trace of the same layers, such as `__call__`.
            likeness = tuple(each.error for each in failed.outputs), tuple(part.is_matmul for part in parts)
            if likeness not in rehearsed:
                rehearsed[likeness] = parts, self._rehearse(plan, parts, failed, tolerance)
            alike, harms = rehearsed[likeness]
            found.append(harms.moved(dict(zip(alike, parts, strict=True))))
        return found

    def _parts(self, plan: Plan, failed: Judged) -> list[Part]:
        endpoint = failed.endpoint
        find = self.variant.model.programs[endpoint.program].main.find
        fed = [value for given in endpoint.inputs.values() if (value := find(given.tensor))]
        outputs = [value for name in faulty_outputs(failed) if (value := find(endpoint.outputs[name]))]
        if endpoint.updated or not (parts := find_parts(self.variant.training, plan, fed, outputs)):
            raise CannotRun("no half op of a forward pass leads to the fault")
        return parts

    def _rehearse(self, plan: Plan, parts: list[Part], failed: Judged, tolerance: float) -> Harms:
        endpoint, target, model = failed.endpoint, self.variant.target, clone_model(self.variant.model)
        nodes = list(endpoint.nodes(model.programs[endpoint.program]))
        shape = add_rounding(rounding_places(nodes, plan, parts), len(parts), target.half)
        trials = (trial for trial in chain(self._trials.kept, self._trials.later()) if trial.endpoint is endpoint)
        with self._machine.runner(Analyses(model), target, shape).streaming() as run, suppress(CannotRun):
            rehearsal = Rehearsal(run, parts, target.half, failed, tolerance)
            return find_harms(rehearsal, rehearsal.choose_cases(trials))
        raise CannotRun("the fault cannot be rehearsed")  # Only now, so that the worker has unloaded the model.

    def suspects(self, rewrite: Context, faults: list[Judgement]) -> list[list[NodeKey]]:
        """Return the half ops in groups, those that most likely cause the faults first."""
        half = list(rewrite.plan.half_ops())
        if all(judgement.variable for judgement in faults):
            return self._suspects_of_updates(half, {judgement.variable for judgement in faults})
        both = [self._tapped(m, self._observed, taps.some_elements) for m in (self.variant.model, rewrite.model)]
        worst: list[Array] = []
        with suppress(CannotRun):  # A poorer ranking only makes the search pin more.
            for _, results in side_by_side(self._trials, *both):
                records = [each.taps for each in results if isinstance(each, Outcome) and each.taps is not None]
                if len(records) == 2:
                    worst = [np.max([*worst, blame.row_errors(*records)], axis=0)]
        errors = dict(zip(self._observed, map(float, worst[0]), strict=False)) if worst else {}
        if not errors:
            return [[key] for key in reversed(half)]
        return blame.suspects(errors, self.variant.training.flow, half)

    def costs(self) -> dict[NodeKey, float]:
        """Return each matmul's share of the work that the trials do. Other traces of the same layers follow in step."""
        costs: dict[NodeKey, float] = defaultdict(float)
        for node, share in Work(self.variant.training.flow).shares().items():
            costs[node.key] += share if node in self.nodes else 0
        total = sum(costs.values())
        return {key: cost / total for key, cost in costs.items() if cost}

    def _suspects_of_updates(self, half: list[NodeKey], handles: set[str]) -> list[list[NodeKey]]:
        """Rank the half ops by nearness to these variables' updates, since taps do not see gradients."""
        training, is_half = self.variant.training, set(half)
        writes = [
            node
            for node, variables in training.writes.items()
            if any(handle.name in handles for variable in variables for handle in variable.handles)
        ]
        behind = training.flow.upstream(use.value for node in writes for use in node.reads() if carries_numbers(use))
        gradients = {value for step in training.steps for value in step.region.tainted}
        nearest = (value.node.key for value in sorted(behind, key=lambda value: value not in gradients))
        return [[key] for key in dict.fromkeys([*nearest, *half]) if key in is_half]

    def suspects_of_failure(self, half: list[NodeKey], message: str) -> list[list[NodeKey]]:
        """The half ops in groups: those that TensorFlow's error names, others of their kind, and then the rest."""
        nodes: dict[NodeKey, Node] = {node.key: node for node in self.variant.model.nodes()}
        words = set(re.findall(r"[A-Z][A-Za-z0-9]+", message.replace("_Fused", " ").replace("_Mkl", " ")))
        named = dict.fromkeys(key for key in half if f"{key[1]})" in message or f"{key[1]}/" in message)
        kinds = words | {nodes[key].op for key in named if key in nodes}
        alike = dict.fromkeys(key for key in half if key not in named and key in nodes and nodes[key].op in kinds)
        rest = [[key] for key in reversed(half) if key not in named and key not in alike]
        return [list(group) for group in (named, alike, *rest) if group]


def _place(value: Value, model: Model) -> tuple[int, NodeKey, int]:
    return model.programs.index(value.node.graph.program), value.node.key, value.index
