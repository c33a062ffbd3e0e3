"""Running and timing models that are in memory, in TensorFlow sessions in the worker."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import TypeVar

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.endpoints import Endpoint
from mprewrite.errors import NoKernel, RunFailed
from mprewrite.ir.dtypes import Array
from mprewrite.runtime.emulation import emulating_gpu
from mprewrite.runtime.jobs import JobMaker, Mode
from mprewrite.runtime.sessions import Job, device_name, execute, hold, release, run_held
from mprewrite.runtime.side_by_side import Baseline, Runner
from mprewrite.runtime.timing import fast_halves, race, time_alternately
from mprewrite.runtime.trials import Result, Trial, Trials
from mprewrite.runtime.worker import Worker
from mprewrite.targets.target import Target

PROBE_SECONDS = 60.0
SAMPLE_SECONDS = 1800.0
_SECONDS_PER_GIGABYTE = 60.0
_MOST_ENDPOINTS_PER_JOB = 64  # A session's every call takes time in proportion to its whole graph.

Returned = TypeVar("Returned")
TapsShape = tuple[int, int]  # Of the variable in which a model's taps record.


class Machine:
    """This machine's TensorFlow. The models that it runs start from the same values of variables that store none."""

    def __init__(self, worker: Worker, is_cpu_only: bool = False) -> None:
        self.worker, self.is_cpu_only = worker, is_cpu_only
        self.drawn: dict[int, dict[str, Array]] = defaultdict(dict)  # Those values, by meta graph and handle.
        self.held_keys: set[int] = set()  # Of the models that the worker keeps loaded.

    @cached_property
    def device(self) -> str:
        return "CPU" if self.is_cpu_only else self.worker.call(PROBE_SECONDS, device_name)

    @cached_property
    def fast_halves(self) -> list[str]:
        """The names of the half formats that the device has instructions for."""
        return self.worker.call(PROBE_SECONDS, fast_halves, self.device == "CPU")

    def emulates(self, target: Target) -> bool:
        """Return whether the target needs a GPU that this machine lacks, so that runs imitate its kernels."""
        return not target.runs_on_cpu and self.device == "CPU"

    def runner(
        self, model: Analyses, target: Target, taps: TapsShape | None = None, is_nudged: bool = False
    ) -> Runner[Result]:
        """Return what runs the model as it would be served or, if it has `taps`, op by op."""
        return _SessionRunner(self, model, target, taps, is_nudged)

    def baseline(self, trials: Trials, model: Analyses, target: Target) -> Baseline:
        return Baseline(trials, self.runner(model, target), self.runner(model, target, is_nudged=True))

    def time(
        self, contenders: Sequence[tuple[Analyses, list[Trial]]], runs: int
    ) -> tuple[list[list[float]], list[str]]:
        """Time each model on its trials, by turns. Return the seconds of each one's runs, and warnings."""
        jobs = [self._timed_job(model, trials) for model, trials in contenders]
        return self.worker.call(SAMPLE_SECONDS, time_alternately, jobs, runs)

    def race(self, models: Sequence[Analyses], trials: list[Trial]) -> list[list[float] | RunFailed]:
        """Return the seconds that each model took for all the trials, in each of its turns, or its failure."""
        return self.worker.call(SAMPLE_SECONDS, race, [self._timed_job(model, trials) for model in models])

    def _timed_job(self, model: Analyses, trials: list[Trial]) -> Job:
        job = JobMaker(model).job(((trial.endpoint, trial.batch) for trial in trials), {}, Mode.TIMED)
        return replace(job, is_cpu_only=self.is_cpu_only)


@dataclass
class _SessionRunner:
    machine: Machine
    model: Analyses
    target: Target
    taps: TapsShape | None
    is_nudged: bool

    @cached_property
    def _maker(self) -> JobMaker:
        return JobMaker(emulating_gpu(self.model) if self.machine.emulates(self.target) else self.model)

    def _job(self, trials: list[Trial]) -> Job:
        drawn, mode = self.machine.drawn[trials[0].endpoint.program], Mode.TAPPED if self.taps else Mode.SERVED
        job = self._maker.job(((trial.endpoint, trial.batch) for trial in trials), drawn, mode)
        return replace(job, taps=self.taps, is_nudged=self.is_nudged, is_cpu_only=self.machine.is_cpu_only)

    def _seconds(self, job: Job, trials: list[Trial]) -> float:
        """Return how long the worker may take to load the job and run these trials."""
        checkpoint = self.model.model.checkpoint
        files = checkpoint.prefix.parent.glob("*.data-*") if checkpoint else []
        size = 20 * len(job.graph) + sum(file.stat().st_size for file in files)
        running = SAMPLE_SECONDS if any(trial.is_sample for trial in trials) else PROBE_SECONDS
        return running + round(_SECONDS_PER_GIGABYTE * size / 1e9)

    def _call(self, seconds: float, function: Callable[..., Returned], *arguments: object) -> Returned | RunFailed:
        try:
            return self.machine.worker.call(seconds, function, *arguments)
        except RunFailed as failure:
            return failure

    def run(self, trials: list[Trial]) -> dict[Trial, Result]:
        groups: dict[tuple[int, int], list[Trial]] = defaultdict(list)
        numbers: dict[Endpoint, int] = {}
        for trial in trials:
            number = numbers.setdefault(trial.endpoint, len(numbers))
            groups[trial.endpoint.program, number // _MOST_ENDPOINTS_PER_JOB].append(trial)
        results: dict[Trial, Result] = {}
        pending = list(groups.values())
        for group in pending:
            job = self._job(group)
            reply = self._call(self._seconds(job, group), execute, job)
            outcomes, more_drawn = ([reply] * len(group), {}) if isinstance(reply, RunFailed) else reply
            self.machine.drawn[group[0].endpoint.program].update(more_drawn)
            results.update(zip(group, outcomes, strict=True))
            if all(isinstance(outcome, NoKernel) for outcome in outcomes):
                pending += _halves(group)  # A session refuses its whole graph over one endpoint's op.
        return results

    @contextmanager
    def streaming(self) -> Iterator[Callable[[Trial], Result]]:
        worker, keys = self.machine.worker, self.machine.held_keys
        key = next(key for key in count() if key not in keys)
        loaded: dict[Endpoint, RunFailed | None] = {}  # The latest endpoint, with the error if it did not load.

        def run(trial: Trial) -> Result:
            endpoint = trial.endpoint
            if endpoint not in loaded:
                loaded.clear()
                job = self._job([trial])
                loaded[endpoint] = self._call(self._seconds(job, [trial]), hold, key, job)
            feeds = {endpoint.inputs[name].tensor: array for name, array in trial.batch.items()}
            return loaded[endpoint] or self._call(SAMPLE_SECONDS, run_held, key, feeds, trial.taps)

        keys.add(key)
        try:
            yield run
        finally:
            keys.remove(key)
        if loaded:  # After an error the worker may be gone, or busy, so the key's next user frees it.
            worker.call(PROBE_SECONDS, release, key)


def _halves(trials: list[Trial]) -> list[list[Trial]]:
    endpoints = list(dict.fromkeys(trial.endpoint for trial in trials))
    first = set(endpoints[: len(endpoints) // 2])
    return [[trial for trial in trials if (trial.endpoint in first) == side] for side in (True, False) if first]
