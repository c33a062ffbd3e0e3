"""A fixed set of inputs, and running any version of a model on them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from mprewrite.analysis.endpoints import Endpoint
from mprewrite.analysis.training import Training
from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import Array
from mprewrite.ir.model import Model
from mprewrite.runtime.jobs import Batch, JobMaker
from mprewrite.runtime.metrics import non_finite
from mprewrite.runtime.probes import probe_batches
from mprewrite.runtime.samples import match_samples
from mprewrite.runtime.sessions import Outcome, execute
from mprewrite.runtime.worker import CannotRun, RunFailed, Worker

PROBE_SECONDS = 60.0
SAMPLE_SECONDS = 1800.0
NOTHING_TO_COMPARE = "float32 gives no finite output on these inputs, which leaves nothing to compare"
_SECONDS_PER_GIGABYTE = 60.0


@dataclass(eq=False)
class Trial:
    endpoint: Endpoint
    batch: Batch
    is_sample: bool
    fallbacks: list[Batch] = field(default_factory=list)  # Other made-up inputs, should the model refuse these.


class Trials:
    def __init__(
        self, worker: Worker, folder: Path | None, training: Training, endpoints: list[Endpoint], samples: list[Batch]
    ) -> None:
        self._worker, self.folder = worker, folder
        self.drawn: dict[int, dict[str, Array]] = defaultdict(dict)
        self.trials: list[Trial] = []
        self.skipped: dict[str, str] = {}  # Endpoints that are not run, with the reason.
        maker, matched = JobMaker(training.flow.model, folder), match_samples(samples, endpoints)
        for endpoint in endpoints:
            try:
                maker.check(endpoint)
                if endpoint in matched:
                    self.trials += [Trial(endpoint, batch, True) for batch in matched[endpoint]]
                else:
                    first, *others = probe_batches(endpoint, training.flow, training.use)
                    self.trials.append(Trial(endpoint, first, False, others))
            except CannotRun as reason:
                self.skipped[endpoint.name] = str(reason)

    def run(
        self, model: Model, taps: tuple[int, int] | None = None, trials: list[Trial] | None = None
    ) -> dict[Trial, Outcome | RunFailed]:
        maker = JobMaker(model, self.folder)
        by_program: dict[int, list[Trial]] = defaultdict(list)
        for trial in self.trials if trials is None else trials:
            by_program[trial.endpoint.program].append(trial)
        results: dict[Trial, Outcome | RunFailed] = {}
        for index, group in by_program.items():
            job = maker.job(((trial.endpoint, trial.batch) for trial in group), self.drawn[index])
            job.taps = taps
            seconds = SAMPLE_SECONDS if any(trial.is_sample for trial in group) else PROBE_SECONDS
            files = model.checkpoint.prefix.parent.glob("*.data-*") if model.checkpoint else []
            size = 20 * len(job.graph) + sum(file.stat().st_size for file in files)
            try:
                outcomes, drawn = self._worker.call(seconds + round(_SECONDS_PER_GIGABYTE * size / 1e9), execute, job)
            except RunFailed as failure:
                outcomes, drawn = [failure] * len(group), {}
            self.drawn[index].update(drawn)
            results.update(zip(group, outcomes, strict=True))
        return results

    def run_reference(self, model: Model, taps: tuple[int, int] | None = None) -> dict[Trial, Outcome]:
        """Settle on inputs that the model takes, and give up the endpoints for which there are none."""
        accepted: dict[Trial, Outcome] = {}
        pending = self.trials
        while pending:
            retried = []
            for trial, outcome in self.run(model, taps, pending).items():
                name = trial.endpoint.name
                if isinstance(outcome, Outcome) and (
                    trial.is_sample or not any(map(non_finite, outcome.outputs.values()))
                ):
                    accepted[trial] = outcome
                    self.skipped.pop(name, None)
                    continue
                if trial.is_sample:
                    raise UsageError(f"The float32 model fails on the samples: {outcome}. Give inputs that it accepts.")
                if isinstance(outcome, Outcome):
                    self.skipped[name] = "float32 itself is not finite on made-up inputs"
                else:
                    self.skipped.setdefault(name, f"it refuses made-up inputs: {outcome}")
                if trial.fallbacks:
                    trial.batch = trial.fallbacks.pop(0)
                    retried.append(trial)
            pending = retried
        self.trials = [trial for trial in self.trials if trial in accepted]
        return accepted
