"""Check a finished result whose compilation changed. XLA may fail, or compute wrongly at some batch sizes only."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.endpoints import Endpoint
from mprewrite.edit.compilation import drop_compilation
from mprewrite.errors import CannotRun, ModelError, PastLimit, RunFailed
from mprewrite.inputs.resizing import stretched
from mprewrite.ir.cloning import clone_model
from mprewrite.ir.dtypes import bytes_of
from mprewrite.passes.context import Context
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.trials import Result, Trial
from mprewrite.verification.candidates import Candidate
from mprewrite.verification.written import TIMES_OWN_ERROR, rerun_error

_FAR_OFF = 0.1
# The large batch grows until it passes a limit, or is no longer quick without XLA.
_MOST_ROWS, _MOST_BYTES, _QUICK_SECONDS, _GROWTH = 4096, 2**24, 0.25, 4


def refusal(finished: Context, fault: str) -> ModelError:
    """Return the error for a result that held only before its compilation changed."""
    if finished.options.xla is False:
        return ModelError(f"The result was not written, because without XLA {fault}. Drop --no-xla.")
    cure = "Drop --xla" if finished.options.xla else "Pass --no-xla"
    return ModelError(f"The result was not written, because under XLA {fault}. {cure}, or try another --dtype.")


def confirm(rerun: Candidate, machine: Machine) -> None:
    """Raise ModelError if the second run of a result shows a new fault. Otherwise put its errors in the report."""
    finished = rerun.context
    fault = _new_fault(rerun)
    if not fault and finished.options.xla is not False:
        try:
            fault = _fault_at_other_sizes(rerun, machine)
        except PastLimit as reason:
            finished.note("warning", "the result", f"was not checked under XLA at other batch sizes: {reason}")
        except CannotRun as reason:
            fault = f"it fails at another batch size: {reason}"
    if fault:
        raise refusal(finished, fault)
    finished.report.errors = rerun.errors


def _new_fault(rerun: Candidate) -> str:
    report = rerun.context.report
    if rerun.failure or (rerun.fault and report.verdict != "not checked"):
        return rerun.fault
    worse = (j for j in (*rerun.faults, *rerun.doubts) if j.error > TIMES_OWN_ERROR * report.errors.get(j.label, 0))
    return next((f"{judgement.label} {judgement.fault}" for judgement in worse), "")


def _fault_at_other_sizes(rerun: Candidate, machine: Machine) -> str:
    """Compare the result with its uncompiled self, on one row and on many. Return what goes wrong, if anything."""
    finished, plain = rerun.context, clone_model(rerun.context.model)
    drop_compilation(plain)
    runner = machine.runner(Analyses(plain), finished.recipe.target)
    with runner.streaming() as run:
        firsts = {
            trial: known for first, known in rerun.first_outcomes.items() for trial in _resized(first, known, run)
        }
    expected = runner.run(list(firsts))
    actual = machine.runner(finished.analyses, finished.recipe.target).run(list(firsts))
    for trial, known in firsts.items():
        if isinstance(uncompiled := expected[trial], RunFailed):
            continue
        if isinstance(compiled := actual[trial], RunFailed):
            return f"{trial.endpoint.name} fails on a batch of {trial.examples} with: {compiled}"
        if difference := _difference(trial.endpoint, known, uncompiled, compiled, rerun.errors):
            return f"{difference} on a batch of {trial.examples}"
    return ""


def _resized(trial: Trial, outcome: Outcome, run: Callable[[Trial], Result]) -> Iterator[Trial]:
    """Yield the trial with its rows dropped and with them repeated, if it writes nothing and its batch size is free."""
    endpoint, rows = trial.endpoint, trial.examples
    free = [name for name, array in trial.batch.items() if array.ndim and (endpoint.inputs[name].shape or (-1,))[0] < 0]
    if not rows or not free or endpoint.writes or endpoint.updated:
        return

    def with_rows(count: int) -> Trial:
        return Trial(endpoint, stretched(trial.batch, {(name, 0): count for name in free}), trial.is_sample)

    def is_quick(count: int) -> bool:
        start = time.monotonic()
        return not isinstance(run(with_rows(count)), RunFailed) and time.monotonic() - start < _QUICK_SECONDS

    size = sum(map(bytes_of, (*trial.batch.values(), *outcome.outputs.values())))
    many, most = rows, min(_MOST_ROWS, rows * _MOST_BYTES // max(size, 1))
    run(trial)  # This loads the model.
    while many < most and is_quick(many):
        many = min(many * _GROWTH, most)
    yield from map(with_rows, sorted({1, many} - {rows}))


def _difference(
    endpoint: Endpoint, known: Outcome, expected: Outcome, actual: Outcome, errors: Mapping[str, float]
) -> str:
    """Return how two outcomes differ by more than rounding. `known` shows the outputs' sizes, which one row may not."""
    for name in (name for name in expected.outputs if name not in endpoint.ranked):
        if (label := f"{endpoint.name}/{name}") in errors:
            first, second = (np.append(each.outputs[name], known.outputs[name]) for each in (expected, actual))
            if (error := rerun_error(first, second)) > max(_FAR_OFF, TIMES_OWN_ERROR * errors[label]):
                return f"{label} is off by {error:.2g}" if np.isfinite(error) else f"{label} is not finite"
    return ""
