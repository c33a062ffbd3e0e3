"""Running two saved models side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.counterparts import Counterparts
from mprewrite.analysis.endpoints import Endpoint, find_endpoints
from mprewrite.analysis.methods import OTHER_METHOD
from mprewrite.driver.tally import Tally
from mprewrite.edit.methods import uncallable_methods
from mprewrite.errors import CannotRun, ModelError, NoKernel, UsageError
from mprewrite.formats.locating import Source
from mprewrite.formats.reading import read_model
from mprewrite.inputs.samples.matching import Samples
from mprewrite.judging.judge import Results
from mprewrite.options import Options
from mprewrite.passes.selection import apply_selection
from mprewrite.results import Comparison, Timing
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.observations import Judged, metrics_of
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.side_by_side import Runner, side_by_side, succeeded
from mprewrite.runtime.trials import Result, Trial, Trials
from mprewrite.runtime.worker import Worker
from mprewrite.targets.target import chosen_target


@contextmanager
def running(source: Source, options: Options) -> Iterator[None]:
    """Turn a failure to run this model into an error that names it, with a cure."""
    try:
        yield
    except CannotRun as reason:
        cure = "Try --samples, or --input and --output" if options.samples is None else "Try --input and --output"
        if isinstance(reason, NoKernel):
            cure = "Run this on a machine that has the kernel, such as one with a GPU"
            if chosen_target(options).runs_on_cpu:
                cure += ", or compare with --target gpu"
        raise ModelError(f"Cannot run {source.file}: {reason}. {cure}.") from None


@dataclass(frozen=True)
class Side:
    """The runner of one of the two models. It turns any failure into an error that names that model."""

    runner: Runner[Result]
    source: Source
    options: Options
    translated: Callable[[Trial], Trial] = lambda trial: trial  # Gives a trial in this model's own names.

    def run(self, trials: list[Trial]) -> dict[Trial, Outcome]:
        own = list(map(self.translated, trials))
        with running(self.source, self.options):
            results = self.runner.run(own)
            return {trial: succeeded(results[each]) for trial, each in zip(trials, own, strict=True)}

    @contextmanager
    def streaming(self) -> Iterator[Callable[[Trial], Outcome]]:
        with running(self.source, self.options), self.runner.streaming() as run:
            yield running(self.source, self.options)(lambda trial: succeeded(run(self.translated(trial))))


def first_side(trials: Trials, machine: Machine, model: Analyses, source: Source, options: Options) -> Side:
    """Settle the trials on what this model takes, and return it as the baseline. Raise ModelError if it takes none."""
    with running(source, options):
        baseline = machine.baseline(trials, model, chosen_target(options))
        if trials.kept:
            return Side(baseline, source, options)
        if trials.without_kernel:
            raise NoKernel(trials.skipped[trials.without_kernel[0].endpoint.name])
        raise CannotRun(next(iter(trials.skipped.values()), "it has no signature"))


class ModelPair:
    """Two models to compare or to time. Making one runs the first model, to settle on inputs."""

    def __init__(self, first: Source, second: Source, options: Options, worker: Worker, with_methods: bool) -> None:
        self._second_source, self._options = second, options
        self._machine = Machine(worker, is_cpu_only=options.target == "cpu")
        model = read_model(first)
        self._models = model, read_model(second, {name for program in model.programs for name in program.signatures()})
        for model in self._models:
            apply_selection(model, options)
        self._analyses = one, other = Analyses(self._models[0]), Analyses(self._models[1])
        self._counterparts = Counterparts(
            *self._models, find_endpoints(other.training, options.signature, with_methods)
        )
        self._endpoints = find_endpoints(one.training, options.signature, with_methods)
        self._trials = Trials(one, list(filter(self._is_compared, self._endpoints)), Samples(options))
        self._trials.keep_only(lambda trial: trial.is_sample or options.samples is None)
        self._first = first_side(self._trials, self._machine, one, first, options)
        self._in_second = {e: self._counterpart(e) for e in dict.fromkeys(t.endpoint for t in self._trials.kept)}

    def _is_compared(self, endpoint: Endpoint) -> bool:
        """Return whether to run it. A bare train op or a method is left out if the second model lacks it."""
        if endpoint.outputs and not endpoint.is_method:
            return True
        return bool((endpoint.outputs or endpoint.updated) and self._counterparts.endpoint(endpoint))

    def _counterpart(self, endpoint: Endpoint) -> Endpoint:
        if counterpart := self._counterparts.endpoint(endpoint):
            return replace(counterpart, updated=list(self._counterparts.variables(endpoint, counterpart).values()))
        raise UsageError(
            f"{self._second_source.file} lacks {endpoint.name} as the first model has it. Give matching models."
        )

    def _trial_of_second(self, trial: Trial) -> Trial:
        return replace(trial, endpoint=self._in_second[trial.endpoint])

    def compare(self) -> Comparison:
        runner = self._machine.runner(self._analyses[1], chosen_target(self._options))
        second = Side(runner, self._second_source, self._options, self._trial_of_second)
        results = (
            (trial, expected, self._renamed(actual, trial.endpoint, expected))
            for trial, (expected, actual) in side_by_side(self._trials, self._first, second)
        )
        tally = Tally(results, self._options, metrics_of(self._endpoints, self._options))
        if any(step.own_scaler for each in self._analyses for step in each.training.steps):
            tally.judged = [self._excusing_skipped_steps(e) if e.endpoint in tally.idle else e for e in tally.judged]
        with running(self._second_source, self._options):
            device = self._machine.device
        return tally.comparison(dict(self._not_run()), device, self._trials.feeds.findings)

    def _renamed(self, outcome: Outcome, endpoint: Endpoint, expected: Outcome) -> Results:
        """Return the second model's results, with its variables under the first one's names."""
        names = self._counterparts.variables(endpoint, self._in_second[endpoint])
        changes = {name: outcome.changes[other] for name, other in names.items() if other in outcome.changes}
        # A variable that the second step does not even touch is one that it does not train.
        untouched = {name: c.none() for name, c in expected.changes.items() if name in names and name not in changes}
        return Results(outcome.outputs, changes | untouched)

    def _excusing_skipped_steps(self, judged: Judged) -> Judged:
        """Drop the judgement of a step in which a model changed no weight, as its own loss scaler may skip one."""
        if not judged.updates or judged.updates[0].is_broken:
            return judged
        self._trials.skipped[judged.updates[0].label] = "a model's own loss scaler skipped the step"
        return replace(judged, updates=[])

    def _not_run(self) -> Iterator[tuple[str, str]]:
        """Yield the name of every signature and step of either model that was left out, and why."""
        yield from self._trials.skipped.items()
        yield from self._never_tried()
        yield from uncallable_methods(self._models[0])
        yield from self._only_in_second()
        yield from self._unmatched_updates()

    def _never_tried(self) -> Iterator[tuple[str, str]]:
        """Yield the first model's signatures and steps that got no trial. Tags tell apart two of one name."""
        programs = self._models[0].programs
        stated = [(index, name) for index, program in enumerate(programs) for name in program.signatures()]
        found = {(endpoint.program, endpoint.name): endpoint for endpoint in self._endpoints}
        ran = {(trial.endpoint.program, trial.endpoint.name) for trial in self._trials.kept}
        names_run = {name for _, name in ran}
        for index, name in dict.fromkeys([*stated, *found]):
            if (index, name) not in ran and name not in self._trials.skipped:
                tags = ", ".join(programs[index].meta.meta_info_def.tags)
                yield f"{name} [{tags}]" if name in names_run else name, self._why_untried(found.get((index, name)))

    def _why_untried(self, endpoint: Endpoint | None) -> str:
        """Return why an endpoint got no trial. None stands for a signature from which no endpoint was made."""
        if endpoint is None:
            is_chosen = self._options.signature is not None or self._options.outputs
            return "--signature or --output leaves it out" if is_chosen else "it has no output that can be fetched"
        if (endpoint.is_method or not endpoint.outputs) and not self._counterparts.endpoint(endpoint):
            return "only the first model has it"
        return "the samples do not feed it" if endpoint.outputs or endpoint.updated else "it has no output"

    def _only_in_second(self) -> Iterator[tuple[str, str]]:
        first = {name for program in self._models[0].programs for name in program.signatures()}
        for program in self._models[1].programs:
            for name in program.signatures():
                if name not in first and program.meta.signature_def[name].method_name != OTHER_METHOD:
                    yield name, "only the second model has it"

    def _unmatched_updates(self) -> Iterator[tuple[str, str]]:
        for endpoint, counterpart in self._in_second.items():
            matched = self._counterparts.variables(endpoint, counterpart)
            if missing := [name for name in endpoint.updated if name not in matched]:
                yield f"{endpoint.name}/updates", f"the second model has no match for {', '.join(missing[:5])}"

    def bench(self, runs: int) -> Timing:
        if not isinstance(runs, int) or runs < 2:
            raise UsageError(f"--runs is {runs!r}. Give a whole number, 2 or above.")
        endpoint, all_trials = self._trials.kept[0].endpoint, chain(self._trials.kept, self._trials.later())
        trials = list(islice((trial for trial in all_trials if trial.endpoint is endpoint), runs))
        contenders = (self._analyses[0], trials), (self._analyses[1], list(map(self._trial_of_second, trials)))
        with running(self._second_source, self._options):
            (first, second), warnings = self._machine.time(contenders, runs)
            return Timing(self._machine.device, endpoint.name, (tuple(first), tuple(second)), tuple(warnings))
