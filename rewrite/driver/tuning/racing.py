"""Timing results beside their input, on the batches that checked them."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from mprewrite.analysis.analyses import Analyses
from mprewrite.driver.converting import Conversion
from mprewrite.errors import CannotRun, ModelError, RunFailed, UsageError
from mprewrite.options import Options
from mprewrite.passes.context import Context
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.trials import Trial, Trials


def refuse_absent_gpu(options: Options, machine: Machine) -> None:
    """Raise UsageError if the result is for a GPU alone, and would have to be timed on a CPU."""
    if options.target == "gpu" and machine.device == "CPU":
        flag = "--tune" if options.tune else "--min-speedup"
        raise UsageError(f"{flag} times the result, and this machine has no GPU. Run it on one, or drop --target gpu.")


def timed_trials(trials: Trials) -> list[Trial]:
    """Return one batch for each signature that has samples, or else for each signature that runs."""
    best = max(((trial.is_sample, not trial.endpoint.is_method) for trial in trials.kept), default=None)
    wanted = (trial for trial in reversed(trials.kept) if (trial.is_sample, not trial.endpoint.is_method) == best)
    firsts = list({trial.endpoint: trial for trial in wanted}.values())[::-1]
    return [trial for trial in firsts if trial.endpoint.program == firsts[0].endpoint.program]


def has_many_shapes(trials: Trials) -> bool:
    """Return whether the samples of one signature differ in more than their number of rows."""
    shapes = {(trial.endpoint, *(array.shape[1:] for array in trial.batch.values())) for trial in trials.kept}
    return len(shapes) > len({trial.endpoint for trial in trials.kept})


def race(conversion: Conversion, results: Sequence[Context], machine: Machine) -> tuple[float, list[float | RunFailed]]:
    """Return the milliseconds of the conversion's input and of each result, or the failure of one."""
    assert conversion.verifier is not None
    trials = timed_trials(conversion.verifier.trials)
    if not trials:
        reason = conversion.result.report.verdict_detail
        raise ModelError(f"The model cannot be timed: {reason}. Give --samples, or drop --tune and --min-speedup.")
    changed = [result for result in results if result.report.changed]
    models: list[Analyses] = [conversion.verifier.runnable_input(), *(result.analyses for result in changed)]
    try:
        given, *others = machine.race(models, trials)
    except CannotRun as reason:
        raise ModelError(f"The model cannot be timed: {reason}. Give fewer samples, or a --batch-size.") from None
    if isinstance(given, RunFailed):
        raise ModelError(f"The model cannot be timed: {given}. Drop --tune and --min-speedup.")
    seconds = {id(result): each for result, each in zip(changed, others, strict=True)}
    own = (seconds.get(id(result), given) for result in results)
    return _milliseconds(given), [each if isinstance(each, RunFailed) else _milliseconds(each) for each in own]


def _milliseconds(seconds: list[float]) -> float:
    return float(f"{1000 * statistics.median(seconds):.4g}")
