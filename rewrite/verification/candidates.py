"""One rewrite of the model, with what running it showed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from mprewrite.analysis.work import Work
from mprewrite.errors import RunFailed
from mprewrite.ir.graph import NodeKey
from mprewrite.judging.judge import Judgement
from mprewrite.passes.context import Context
from mprewrite.passes.precision.plan import Evidence
from mprewrite.runtime.observations import Judged
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.trials import Trial


@dataclass
class Candidate:
    """A rewrite that verification has tried, with its judgements or its failure."""

    context: Context
    evidence: Evidence  # What its plan was made from.
    judged: list[Judged] = field(default_factory=list)
    failure: tuple[str, RunFailed] | None = None  # The endpoint that TensorFlow could not run, and its error.
    stalled: tuple[str, ...] = ()  # Training steps that float32 takes and this rewrite skips.
    first_outcomes: dict[Trial, Outcome] = field(default_factory=dict)  # Of each endpoint's first trial.
    unsearched: Candidate | None = None  # The one with a fault that a search started from.

    @property
    def faults(self) -> list[Judgement]:
        """What rules it out: any miss on the samples, and on made-up inputs a result that is not finite."""
        return [j for each in self.judged for j in each.judgements if j.fault and (each.on_samples or j.is_broken)]

    @property
    def fault(self) -> str:
        """The first thing that rules it out, in words. Empty if it holds."""
        if self.failure:
            return f"{self.failure[0]} fails with: {self.failure[1]}"
        return next((f"{judgement.label} {judgement.fault}" for judgement in self.faults), "")

    @property
    def on_probes(self) -> list[Judgement]:
        """The judgements on made-up inputs that have a finite error.

        That leaves out a change of shape, as when a detector finds one box more.
        """
        probed = (each for each in self.judged if not each.on_samples)
        found = (
            j for each in probed for j in (each.outputs if each.endpoint.name in self.stalled else each.judgements)
        )
        return [judgement for judgement in found if math.isfinite(judgement.error) and not judgement.is_ignored]

    @property
    def doubts(self) -> list[Judgement]:
        """Large errors on made-up inputs, which real inputs may or may not share."""
        return [judgement for judgement in self.on_probes if judgement.fault]

    @property
    def differs_finitely(self) -> bool:
        """Whether it runs and stays finite, but has faults or doubts."""
        return bool(self.faults or self.doubts) and not any(judgement.is_broken for judgement in self.faults)

    @property
    def errors(self) -> dict[str, float]:
        errors: dict[str, float] = {}
        for judgement in (j for each in self.judged for j in each.judgements if not j.is_ignored):
            errors[judgement.label] = max(judgement.error, errors.get(judgement.label, 0.0))
        return errors

    @cached_property
    def half(self) -> list[NodeKey]:
        return list(self.context.plan.half_ops())

    @cached_property
    def half_share(self) -> float:
        return Work(self.context.analyses.flow).half_share()
