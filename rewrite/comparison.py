"""Running two saved models side by side."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from mprewrite.analysis.endpoints import Endpoint, find_endpoints
from mprewrite.analysis.training import Training
from mprewrite.errors import ModelError, UsageError
from mprewrite.formats.locating import Source
from mprewrite.formats.reading import read_model
from mprewrite.ir.dtypes import Array
from mprewrite.options import Options
from mprewrite.passes.selection import apply_selection
from mprewrite.results import Comparison, OutputComparison, Timing
from mprewrite.runtime import metrics
from mprewrite.runtime.jobs import JobMaker
from mprewrite.runtime.samples import read_samples
from mprewrite.runtime.sessions import time_alternately
from mprewrite.runtime.trials import NOTHING_TO_COMPARE, SAMPLE_SECONDS, Trial, Trials
from mprewrite.runtime.worker import CannotRun, RunFailed, Worker

_WARM_UP = 5


@contextmanager
def _running(source: Source) -> Iterator[None]:
    try:
        yield
    except CannotRun as reason:
        raise ModelError(f"Cannot run {source.file}: {reason}. Try --samples, or --input and --output.") from None


class Pair:
    def __init__(self, first: Source, second: Source, options: Options, worker: Worker) -> None:
        self._sources, self._options, self._worker = (first, second), options, worker
        self._models = read_model(first), read_model(second)
        for model in self._models:
            apply_selection(model, options)
        training = Training(self._models[0])
        samples = [] if options.samples is None else read_samples(options.samples)
        endpoints = [endpoint for endpoint in find_endpoints(training, options.signature) if endpoint.outputs]
        self._trials = Trials(worker, first.folder, training, endpoints, samples)
        if samples:
            self._trials.trials = [trial for trial in self._trials.trials if trial.is_sample]
        with _running(first):
            self._expected = self._trials.run_reference(self._models[0])
            if not self._expected:
                raise CannotRun(next(iter(self._trials.skipped.values()), "it has no signature"))
        known = find_endpoints(Training(self._models[1]), options.signature)
        self._twins = {trial: replace(trial, endpoint=self._twin(trial.endpoint, known)) for trial in self._expected}

    def _twin(self, endpoint: Endpoint, known: list[Endpoint]) -> Endpoint:
        """A signature may name other tensors in the second model; without signatures the names must match."""
        first, programs = self._models[0].programs[endpoint.program], self._models[1].programs
        if endpoint.name in first.signatures():
            fitting = [e for e in known if e.name == endpoint.name and e.inputs.keys() == endpoint.inputs.keys()]
            for other in sorted(fitting, key=lambda other: other.program != endpoint.program):
                if other.outputs.keys() >= endpoint.outputs.keys():
                    return other
        elif endpoint.program < len(programs):
            names = (
                *endpoint.outputs.values(),
                *endpoint.targets,
                *(given.tensor for given in endpoint.inputs.values()),
            )
            if all(name.partition(":")[0] in programs[endpoint.program].main.nodes for name in names):
                return endpoint
        raise UsageError(
            f"{self._sources[1].file} lacks {endpoint.name} as the first model has it. Give matching models."
        )

    def compare(self) -> Comparison:
        if not any(outcome.has_numbers() for outcome in self._expected.values()):
            raise UsageError(f"{NOTHING_TO_COMPARE.capitalize()}. Give other --samples.")
        self._trials.folder = self._sources[1].folder
        pairs: dict[str, list[tuple[Array, Array]]] = {}
        with _running(self._sources[1]):
            outcomes = self._trials.run(self._models[1], trials=list(self._twins.values()))
            for trial, expected in self._expected.items():
                outcome = outcomes[self._twins[trial]]
                if isinstance(outcome, RunFailed):
                    raise outcome
                for name, array in expected.outputs.items():
                    pairs.setdefault(f"{trial.endpoint.name}/{name}", []).append((array, outcome.outputs[name]))
        outputs = tuple(_compare(name, arrays) for name, arrays in pairs.items())
        return Comparison(outputs, self._options.tolerance, self._options.samples is not None, self._trials.skipped)

    def bench(self, runs: int) -> Timing:
        if not isinstance(runs, int) or runs < 2:
            raise UsageError(f"--runs is {runs!r}. Give a whole number, 2 or above.")
        endpoint = next(iter(self._expected)).endpoint
        trials = [trial for trial in self._expected if trial.endpoint is endpoint]
        sides: tuple[list[Trial], ...] = (trials, [self._twins[trial] for trial in trials])
        with _running(self._sources[1]):
            jobs = [
                JobMaker(model, source.folder).job(((trial.endpoint, trial.batch) for trial in side), {}, exact=True)
                for model, source, side in zip(self._models, self._sources, sides, strict=True)
            ]
            device, (first, second) = self._worker.call(SAMPLE_SECONDS, time_alternately, jobs, _WARM_UP, runs)
        return Timing(device, endpoint.name, (tuple(first), tuple(second)))


def _compare(name: str, pairs: list[tuple[Array, Array]]) -> OutputComparison:
    agreements = [share for pair in pairs if (share := metrics.top1_agreement(*pair)) is not None]
    first, second = (sum(metrics.non_finite(pair[side]) for pair in pairs) for side in (0, 1))
    top1 = float(np.mean(agreements)) if agreements else None
    return OutputComparison(name, max(metrics.error(*pair) for pair in pairs), top1, (first, second))
