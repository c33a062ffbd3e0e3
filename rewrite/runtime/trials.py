"""The inputs on which models are run: each endpoint's samples where they fit, and made-up inputs elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.endpoints import Endpoint
from mprewrite.errors import CannotRun, NoKernel, RunFailed, UsageError
from mprewrite.inputs.probes import Prober
from mprewrite.inputs.samples.matching import Feeds, Samples
from mprewrite.ir.dtypes import Array, Batch, bytes_of
from mprewrite.ir.model import Model
from mprewrite.judging.distances import non_finite
from mprewrite.runtime.jobs import JobMaker
from mprewrite.runtime.sessions import Outcome

_MOST_BATCHES_KEPT, _MOST_BYTES_KEPT = 16, 2**24
_MOST_PAIRED_CALLS = 128


@dataclass(eq=False)
class Trial:
    """One endpoint with one batch of inputs, real or made up."""

    endpoint: Endpoint
    batch: Batch
    is_sample: bool
    fallbacks: list[Batch] = field(default_factory=list)  # Other made-up inputs, should the model refuse these.
    number: int | None = None  # Of a sample, its place among the endpoint's.
    group: int = 0  # The same for batches that were cut from one set of examples.
    taps: Array | None = None  # What the taps' variable holds when a streamed run starts.

    @property
    def key(self) -> TrialKey:
        """What tells a trial from others, also when its batch is read anew."""
        return self.endpoint, self.number

    @property
    def examples(self) -> int | None:
        """The batch size, if the inputs that have a first axis agree on it."""
        sizes = {len(array) for array in self.batch.values() if array.ndim}
        return sizes.pop() or None if len(sizes) == 1 else None


TrialKey = tuple[Endpoint, int | None]
Result = Outcome | RunFailed


class Trials:
    """The trials of a model's endpoints.

    `kept` holds the made-up inputs and the first few samples. The other samples are read anew by each call of `later`.
    """

    def __init__(self, model: Analyses, endpoints: list[Endpoint], samples: Samples) -> None:
        self.kept: list[Trial] = []
        self.skipped: dict[str, str] = {}  # Endpoints that are not run, with the reason.
        self.without_kernel: list[Trial] = []  # Given up only because of what this machine lacks.
        maker, self.feeds = JobMaker(model), _feeds(samples, model.model, endpoints)
        self._first_not_kept: dict[Endpoint, int] = {}
        self._prober = Prober(model.flow, model.use)
        for endpoint in endpoints:
            try:
                maker.check(endpoint)
                if endpoint in self.feeds.endpoints:
                    self._keep_first_samples(endpoint)
                else:
                    self.kept.append(self._probe(endpoint))
            except CannotRun as reason:
                self.skipped[endpoint.name] = str(reason)
        self._repeat_after_writes()

    def _repeat_after_writes(self) -> None:
        """Call each endpoint again after those that store something, as a first call sees only the checkpoint."""
        firsts = {trial.endpoint: trial for trial in self.kept if not (trial.number or trial.endpoint.updated)}
        sampled = {endpoint for endpoint, trial in firsts.items() if trial.is_sample}
        if writers := {endpoint for endpoint in sampled if endpoint.writes}:
            place = 1 + max(i for i, trial in enumerate(self.kept) if trial.endpoint in writers)
            self.kept[place:place] = [replace(firsts[each]) for each in _calls_after_writes(list(firsts), sampled)]

    def _probe(self, endpoint: Endpoint) -> Trial:
        first, *others = self._prober.batches(endpoint)
        return Trial(endpoint, first, False, others)

    def _probe_instead(self, method: Endpoint) -> list[Trial]:
        """Replace the samples of a method that they were not meant for. Return its new trials."""
        place = next(i for i, trial in enumerate(self.kept) if trial.endpoint is method)
        self.keep_only(lambda trial: trial.endpoint is not method)
        try:
            self.kept.insert(place, self._probe(method))
        except CannotRun as reason:
            self.skipped[method.name] = str(reason)
        return [trial for trial in self.kept if trial.endpoint is method]

    def _samples(self, endpoint: Endpoint) -> Iterator[Trial]:
        for number, (group, batch) in enumerate(self.feeds.batches(endpoint)):
            yield Trial(endpoint, batch, is_sample=True, number=number, group=group)

    def _keep_first_samples(self, endpoint: Endpoint) -> None:
        size = 0
        for number, trial in enumerate(self._samples(endpoint)):
            if number == _MOST_BATCHES_KEPT or size > _MOST_BYTES_KEPT:
                self._first_not_kept[endpoint] = number
                return
            self.kept.append(trial)
            size += sum(map(bytes_of, trial.batch.values()))

    def keep_only(self, is_wanted: Callable[[Trial], bool]) -> None:
        """Drop the other trials. An endpoint that keeps none loses its later samples too."""
        self.kept = list(filter(is_wanted, self.kept))
        left = {trial.endpoint for trial in self.kept}
        self._first_not_kept = {endpoint: first for endpoint, first in self._first_not_kept.items() if endpoint in left}

    def with_more(self, more: list[Trial]) -> Trials:
        """Return these trials and some others."""
        extended = copy(self)
        extended.kept = [*self.kept, *more]
        return extended

    def later(self) -> Iterator[Trial]:
        """Yield the samples that `kept` does not hold."""
        for endpoint, first in self._first_not_kept.items():
            yield from islice(self._samples(endpoint), first, None)

    def settle(self, run: Callable[[list[Trial]], Mapping[Trial, Result]]) -> dict[Trial, Outcome]:
        """Find inputs that the model takes, and return its outcomes. Give up the endpoints for which there are none."""
        accepted: dict[Trial, Outcome] = {}
        pending = self.kept
        while pending:
            retried = []
            for trial, outcome in run(pending).items():
                name = trial.endpoint.name
                if isinstance(outcome, NoKernel):
                    self.skipped[name] = str(outcome)
                    self.without_kernel.append(trial)
                    continue
                if isinstance(outcome, Outcome) and (trial.is_sample or _has_finite_outputs(outcome)):
                    accepted[trial] = outcome
                    if not trial.is_sample:
                        self.skipped.pop(name, None)
                    continue
                if trial.is_sample and trial.endpoint.is_method:
                    retried += self._probe_instead(trial.endpoint) if trial in self.kept else []
                    continue
                if trial.is_sample:
                    raise refusal_of_sample(trial, outcome)
                if isinstance(outcome, Outcome):
                    self.skipped[name] = "float32 itself is not finite on made-up inputs"
                else:
                    self.skipped.setdefault(name, f"it refuses made-up inputs: {outcome}")
                if trial.fallbacks:
                    trial.batch = trial.fallbacks.pop(0)
                    retried.append(trial)
            pending = retried
        self.keep_only(accepted.__contains__)
        return {trial: accepted[trial] for trial in self.kept}


def _feeds(samples: Samples, model: Model, endpoints: list[Endpoint]) -> Feeds:
    """Match the samples to the endpoints. They have to fit a signature, and go to the methods too if they can."""
    signatures = [endpoint for endpoint in endpoints if not endpoint.is_method]
    if 0 < len(signatures) < len(endpoints):
        with suppress(UsageError):
            if not (feeds := Feeds(samples, model, endpoints)).endpoints.isdisjoint(signatures):
                return feeds
    return Feeds(samples, model, signatures or endpoints)


def refusal_of_sample(trial: Trial, failure: object) -> UsageError:
    cure = f"Give inputs that {trial.endpoint.name} accepts, or name another with --signature"
    return UsageError(f"The float32 model fails on the samples: {failure}. {cure}.")


def _has_finite_outputs(outcome: Outcome) -> bool:
    return not any(map(non_finite, outcome.outputs.values()))


def _calls_after_writes(endpoints: list[Endpoint], sampled: Container[Endpoint]) -> list[Endpoint]:
    """Return the calls to repeat, so that what one endpoint stores reaches its readers. None takes made-up inputs."""
    real = [endpoint for endpoint in endpoints if endpoint in sampled or not endpoint.inputs]
    calls = [endpoint for endpoint in real if endpoint in sampled or not endpoint.writes]
    # A second writer may clear what the first has stored, or be the one that passes it on.
    if sum(bool(endpoint.writes) for endpoint in endpoints) > 1:
        paired = (call for each in real if each.writes and each in sampled for call in _with_readers(each, real))
        calls += islice(paired, _MOST_PAIRED_CALLS)
    return calls


def _with_readers(writer: Endpoint, endpoints: list[Endpoint]) -> Iterator[Endpoint]:
    """Yield the writer and then its readers, and the same for each chain such as stage, commit, search."""
    chains, reached = [[writer]], writer.writes
    for chain in chains:
        stored = chain[-1].writes
        readers = [endpoint for endpoint in endpoints if endpoint.reads & stored]
        if readers:
            yield from chain
            yield from sorted(readers, key=lambda each: (bool(each.writes & stored), each not in chain))
        for reader in readers:
            if reader.writes - reached:
                chains.append([*chain, reader])
                reached |= reader.writes
