"""Running a float32 model with only some parts rounded as in half, to see how much error those parts cause."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from mprewrite.edit.rounding import SETTING_WIDTH, setting
from mprewrite.errors import CannotRun, RunFailed
from mprewrite.ir.dtypes import Array, HalfFormat
from mprewrite.judging import distances
from mprewrite.judging.distances import ArrayPair, is_float, widened
from mprewrite.judging.judge import Judge, Judgement, Observation, Results
from mprewrite.runtime.observations import Judged
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.trials import Result, Trial
from mprewrite.verification.parts import Part

_TOTAL_ERROR = 1.0  # Stands for any error from there up, such as another shape.
_SAMPLES_PER_CASE = 4  # A rehearsal has many runs, so it makes them on the worst quarter of the samples.
_MOST_CASES = 8
_LEAST_EXCESS = 1.1
_FEWEST_ROWS = 4
_ROWS_FOR_COLUMNS = 16  # With fewer, the judge treats columns differently, and a narrow output shows little.


class Effect(NamedTuple):
    """What some rounding does to the outputs at fault."""

    error: float  # As the check would find it.
    harm: float  # Like a variance, it adds up over the parts. It also grows with the number of rows that jump.


class _Case(NamedTuple):
    trial: Trial
    expected: Outcome


class Rehearsal:
    """Measures one endpoint's faulty outputs, in a loaded model that has a row of rounding for each part."""

    def __init__(
        self, run: Callable[[Trial], Result], parts: list[Part], half: HalfFormat, failed: Judged, tolerance: float
    ) -> None:
        self._run, self.parts, self._half, self._tolerance = run, parts, half, tolerance
        self._endpoint, self._faults = failed.endpoint, faulty_outputs(failed)
        self.real_error = min(max(each.error for each in self._faults.values()), _TOTAL_ERROR)
        self.allowed_error = self.real_error / max(_excess(each, tolerance) for each in self._faults.values())
        self._cases: list[_Case] = []
        self._needs_judge = True  # Its rules take long on large outputs, so they are left out once they add nothing.

    def choose_cases(self, trials: Iterable[Trial]) -> Effect:
        """Keep the samples that rounding harms most, and return what rounding every part does to them.

        Raise CannotRun if the model fails, or gives other results each time, as it does with dropout or state.
        """
        numbers = count()
        worst = heapq.nlargest(_MOST_CASES, self._tried(trials, numbers), key=lambda each: each[0])
        batches = next(numbers)
        effect, case, actual = worst[0]
        self._cases = [each[1] for each in worst[: max(batches // _SAMPLES_PER_CASE, 1)]]
        plain = self._effect_on([case], [actual], is_judged=False)
        self._needs_judge = self._has_ties(case.expected) or plain != effect
        if self._effect_on([case], [self._rounded(case.trial, ())], self._needs_judge).error > self.real_error / 100:
            raise CannotRun("its results differ from run to run")
        if batches < _SAMPLES_PER_CASE and (rows := self._worst_rows(case, actual, _SAMPLES_PER_CASE // batches)):
            self._cases = [rows]
            if (on_rows := self.effect(self.parts)).error > effect.error / 2:
                return on_rows
            self._cases = [case]
        return effect if len(self._cases) == 1 else self.effect(self.parts)

    def effect(self, parts: Container[Part], coarseness: float = 1) -> Effect:
        """Return what rounding these parts alone does, with steps that are `coarseness` times as large as half's."""
        results = [self._rounded(case.trial, parts, coarseness) for case in self._cases]
        return self._effect_on(self._cases, results, self._needs_judge)

    def _tried(self, trials: Iterable[Trial], numbers: Iterator[int]) -> Iterator[tuple[Effect, _Case, Result]]:
        everything = set(self.parts)
        for trial, _ in zip(trials, numbers, strict=False):
            if isinstance(expected := self._rounded(trial, ()), RunFailed):
                raise CannotRun(str(expected))
            case, actual = _Case(trial, expected), self._rounded(trial, everything)
            yield self._effect_on([case], [actual], is_judged=True), case, actual

    def _rounded(self, trial: Trial, parts: Container[Part], coarseness: float = 1) -> Result:
        rows = np.zeros((len(self.parts), SETTING_WIDTH), np.float32)
        rows[[part in parts for part in self.parts]] = setting(self._half, coarseness)
        return self._run(replace(trial, taps=rows))

    def _worst_rows(self, case: _Case, actual: Result, divisor: int) -> _Case | None:
        """Return the case cut down to the examples with most error, if it has many and the model takes fewer."""
        size = case.trial.examples or 0
        is_narrow = max(case.expected.outputs[name].size for name in self._faults) < size * _ROWS_FOR_COLUMNS
        kept = max(size // divisor, _ROWS_FOR_COLUMNS if self._needs_judge or is_narrow else _FEWEST_ROWS)
        if kept >= size or isinstance(actual, RunFailed):
            return None
        errors = np.zeros(size)
        for name in self._faults:
            if (differences := _differences(case.expected.outputs[name], actual.outputs[name])).shape[:1] == (size,):
                errors = np.maximum(errors, differences.reshape(size, -1).max(axis=1, initial=0))
        rows = np.sort(np.argsort(-errors, kind="stable")[:kept])
        trial = replace(case.trial, batch={name: a[rows] if a.ndim else a for name, a in case.trial.batch.items()})
        expected = self._rounded(trial, ())
        return None if isinstance(expected, RunFailed) else _Case(trial, expected)

    def _effect_on(self, cases: list[_Case], results: list[Result], is_judged: bool) -> Effect:
        seen = [
            Observation({}, case.expected, actual, group=case.trial.group, examples=case.trial.examples)
            for case, actual in zip(cases, results, strict=True)
            if isinstance(actual, Outcome)
        ]
        if len(seen) < len(cases):
            return Effect(_TOTAL_ERROR, _TOTAL_ERROR)
        errors = self._judged_errors(seen) if is_judged else self._plain_errors(seen)
        worst, harm = 0.0, 0.0
        for name, unbounded in errors.items():
            error = min(unbounded, _TOTAL_ERROR)
            spreads = [_spread(*pair, error) for pair in _pairs(seen, name)]
            worst, harm = max(worst, error), harm + error**2 * float(np.mean(spreads))
        return Effect(worst, harm)

    def _plain_errors(self, seen: list[Observation]) -> dict[str, float]:
        groups = [each.group for each in seen]
        return {name: distances.error(distances.pooled(_pairs(seen, name), groups)) for name in self._faults}

    def _judged_errors(self, seen: list[Observation]) -> dict[str, float]:
        endpoint = self._endpoint
        metrics = {(endpoint.name, name): each.metric for name, each in self._faults.items() if each.metric}
        # With no tolerance the judge reports even a small error of a column, but forgives no near-tie.
        tolerance = self._tolerance if self._has_ties(seen[0].expected) else 0
        judge = Judge(endpoint.name, tolerance, metrics, endpoint.ranked, endpoint.has_tails)
        judgements = dict(zip(seen[0].expected.outputs, judge.outputs(seen), strict=True))
        return {name: judge.with_rare_labels(judgements[name]).error for name in self._faults}

    def _has_ties(self, expected: Results) -> bool:
        return bool(self._endpoint.ranked) or not all(is_float(expected.outputs[name]) for name in self._faults)


def _excess(fault: Judgement, tolerance: float) -> float:
    """Return how many times too large an output's error is. Most metrics do not show that, and get a guess."""
    limit = tolerance if fault.metric is None else fault.metric.limit if fault.metric.kind == "error" else math.inf
    return max(min(fault.error, _TOTAL_ERROR) / max(limit, 1e-9), _LEAST_EXCESS)


def _pairs(seen: list[Observation], name: str) -> list[ArrayPair]:
    return [(widened(each.expected.outputs[name]), widened(each.actual.outputs[name])) for each in seen]


def faulty_outputs(judged: Judged) -> dict[str, Judgement]:
    """Return the judgements of the outputs that fail, by the outputs' names."""
    return {each.label.removeprefix(f"{judged.endpoint.name}/"): each for each in judged.outputs if each.fault}


def _differences(expected: Array, actual: Array) -> Array:
    """Return each element's error: a share of the largest magnitude, or 1 for another label."""
    if expected.shape != actual.shape:
        return np.ones(())
    if not is_float(expected):
        return np.asarray(expected != actual, np.float32)
    expected, actual = widened(expected), widened(actual)
    with np.errstate(all="ignore"):
        differences = np.nan_to_num(np.abs(expected - actual), posinf=0)
        return np.asarray(differences / max(np.abs(expected).max(initial=0, where=differences > 0), 1e-30))


def _spread(expected: Array, actual: Array, error: float) -> float:
    """Return how much of the output is about as far off as its worst element that the judge does not forgive."""
    differences = _differences(expected, actual)
    worst = min(float(differences.max(initial=0)), error)
    return float(np.minimum(differences, worst).mean()) / worst if worst else 0.0
