"""Handing two models' outcomes to the judge, endpoint by endpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from mprewrite.analysis.endpoints import Endpoint
from mprewrite.errors import UsageError
from mprewrite.judging.judge import Judge, Judgement, Observation, Results, proves_something
from mprewrite.metric import UPDATES, Metric, assign_metrics
from mprewrite.options import Options
from mprewrite.runtime.trials import Trial

Metrics = Mapping[tuple[str, str], Metric]


@dataclass(frozen=True)
class Judged:
    """One endpoint's results under two models, with the judgements of them."""

    endpoint: Endpoint
    on_samples: bool
    observations: list[Observation]
    outputs: list[Judgement]  # In the order of the expected outputs.
    updates: list[Judgement]  # One, if it trains.

    @property
    def judgements(self) -> list[Judgement]:
        return [*self.outputs, *self.updates]

    @property
    def lacks_evidence(self) -> str:
        """Why a pass would prove nothing, or "" if it would prove something."""
        if all(judgement.is_ignored for judgement in self.judgements):
            return "no output is left to judge, which leaves nothing to compare"
        if proves_something(self.judgements):
            return ""
        return "float32 gives no finite output on these inputs, which leaves nothing to compare"


def metrics_of(endpoints: list[Endpoint], options: Options) -> Metrics:
    """The metric of each output that the options give one."""
    outputs = [(e.name, name) for e in endpoints for name in (*e.outputs, *[UPDATES] * bool(e.updated))]
    metrics = dict(assign_metrics(options.metrics, outputs, options.tolerance))
    for endpoint in endpoints:
        key = endpoint.name, UPDATES
        if endpoint.updated and key in metrics and metrics[key].kind not in ("error", "ignore"):
            if {UPDATES, "/".join(key)} & options.metrics.keys():
                raise UsageError(f"--metric {metrics[key].kind} cannot judge {'/'.join(key)}. Give error or ignore.")
            del metrics[key]  # A glob that is meant for the outputs.
    return metrics


def judge_endpoints(
    expected: Mapping[Trial, Results],
    actual: Mapping[Trial, Results],
    tolerance: Callable[[bool], float],
    metrics: Metrics,
    met_nan: Container[Trial] = (),
) -> list[Judged]:
    """Judge each endpoint over all its trials.

    `tolerance` is told whether the inputs are samples. `met_nan` holds the trials in which float32 passed through a
    NaN.
    """
    trials: dict[Endpoint, list[Trial]] = defaultdict(list)
    for trial in expected:
        trials[trial.endpoint].append(trial)
    judged = []
    for endpoint, own in trials.items():
        seen = [Observation(trial.batch, expected[trial], actual[trial], trial in met_nan) for trial in own]
        judge = Judge(endpoint.name, tolerance(own[0].is_sample), metrics, endpoint.ranked)
        updates = [judge.updates(seen)] if any(each.expected.changes for each in seen) else []
        judged.append(Judged(endpoint, own[0].is_sample, seen, judge.outputs(seen), updates))
    return judged
