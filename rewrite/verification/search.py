"""Finding few ops to keep in float32, in a handful of runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from mprewrite.errors import CannotRun, ModelError
from mprewrite.ir.graph import NodeKey
from mprewrite.options import Options
from mprewrite.passes.precision.plan import Evidence
from mprewrite.reasons import Rule
from mprewrite.verification.candidates import Candidate
from mprewrite.verification.measuring import Measurer
from mprewrite.verification.ranking import Groups, Ranking
from mprewrite.verification.verdicts import Verdict

_MOST_REFINEMENTS = 4
_CURED = 0.03  # What rounding alone leaves, even in bfloat16.
_MOST_WORK_FOR_A_DOUBT = 0.1 + 1e-9


class Incurable(ModelError):
    """The rewrite disagrees with the input even with every eligible op in float32."""

    cause = ""


@dataclass(frozen=True)
class Search:
    """Keeps more of one variant's ops in float32, the most suspect first, until its result is good enough."""

    attempt: Callable[[Evidence], Candidate]  # Plans with this evidence, runs the result, and judges it.
    measurer: Measurer
    verdict: Verdict
    options: Options

    def _pinning(self, start: Candidate, cause: str) -> Callable[[Groups], Candidate]:
        """Return a function that tries `start` again with some groups of ops pinned as well."""
        reason = Rule.MEASURED_ERROR(cause)

        def pinned(groups: Groups) -> Candidate:
            pins = {key: reason for group in groups for key in group}
            return self.attempt(
                start.evidence.with_pins(pins | dict.fromkeys(self.measurer.other_traces.of(pins), reason))
            )

        return pinned

    def repair(self, failed: Candidate) -> Candidate:
        """Return a candidate without faults, however many ops that keeps in float32."""
        ranking = self._ranking(failed)
        try:
            best = fewest_pins(ranking, self._pinning(failed, failed.fault), lambda each: not each.fault)
        except CannotRun as reason:
            cure = "Give fewer or smaller samples, or name the ops at fault with --keep-float32"
            raise ModelError(f"In half, {failed.fault}, and the search for a cure ended: {reason}. {cure}.") from None
        if best.fault:
            cure = "Drop --force-half" if self.options.force_half else "Raise --tolerance, or pass --no-verify"
            error = Incurable(f"Even with every eligible op in float32, {best.fault}. {cure}.")
            error.cause = best.fault
            raise error
        self.verdict.gave_up(failed, best, failed.fault, failed.faults)
        return best

    def _ranking(self, failed: Candidate) -> Ranking:
        """Rank the half ops by the harm that they do for their work or, if that cannot be measured, by suspicion."""
        if failed.failure:
            return Ranking.by_suspicion(self.measurer.suspects_of_failure(failed.half, failed.fault))
        if not any(judgement.is_broken for judgement in failed.faults):
            faulty = [each for each in failed.judged if each.on_samples and any(j.fault for j in each.judgements)]
            with suppress(CannotRun):
                harms = self.measurer.harms(failed.context.plan, faulty, self.options.tolerance)
                return Ranking.by_harm(harms, failed.half)
        return Ranking.by_suspicion(self.measurer.suspects(failed.context, failed.faults))

    def reduce_probe_error(self, doubted: Candidate) -> Candidate:
        """Return a candidate without large errors on made-up inputs if one costs little, or else `doubted`."""
        groups = affordable(
            self.measurer.suspects(doubted.context, doubted.doubts), self.measurer.costs(), _MOST_WORK_FOR_A_DOUBT
        )
        causes = {doubt.label: f"{doubt.label} {doubt.fault} on made-up inputs" for doubt in doubted.doubts}

        def cured_by(candidate: Candidate) -> set[str]:
            if candidate.fault or doubted.half_share - candidate.half_share > _MOST_WORK_FOR_A_DOUBT:
                return set()
            return causes.keys() - {each.label for each in candidate.doubts}

        def error(candidate: Candidate) -> float:
            return max((each.error for each in candidate.on_probes if each.label in curable), default=0)

        try:
            most = self._pinning(doubted, "an output is far off on made-up inputs")(groups)
            if not (curable := cured_by(most)):
                return doubted
            cause = next(cause for label, cause in causes.items() if label in curable)
            attempt = self._pinning(doubted, cause)
            # Stopping just below the threshold would leave most of the error for the sake of an op or two.
            target = max(min(2 * error(most), _CURED), error(most), self.options.tolerance)
            ranking = Ranking.by_suspicion(groups)
            best = fewest_pins(ranking, attempt, lambda each: cured_by(each) >= curable and error(each) <= target)
        except CannotRun:
            return doubted
        best = best if cured_by(best) >= curable else most
        self.verdict.gave_up(doubted, best, cause, [])
        # An error that fell just under the limit is as suspicious as it was, so its warning stays.
        left = [each for each in best.on_probes if each.label in curable]
        self.verdict.still_doubts([each for each in left if each.error > max(_CURED, self.options.tolerance)])
        return best


def fewest_pins(
    ranking: Ranking, attempt: Callable[[Groups], Candidate], holds: Callable[[Candidate], bool]
) -> Candidate:
    """Pin ever more of the groups until a candidate holds, then give back what a few bisections allow.

    If none holds, return the one with every group pinned. Raise CannotRun if a run dies before one holds.
    """
    groups, too_few = ranking.groups, ranking.fewest - 1
    for enough in ranking.growing():
        if holds(best := attempt(groups[:enough])):
            break
        too_few = enough
    else:
        return best
    with suppress(CannotRun):
        for _ in range(_MOST_REFINEMENTS):
            if middle := ranking.between(too_few, enough):
                candidate = attempt(groups[:middle])
                too_few, enough, best = (too_few, middle, candidate) if holds(candidate) else (middle, enough, best)
    return best


def affordable(groups: Groups, costs: Mapping[NodeKey, float], budget: float) -> Groups:
    """The groups, without each op that would take the cost so far past the budget."""
    kept: Groups = []
    for group in groups:
        kept.append([])
        for key in group:
            if costs.get(key, 0.0) <= budget:
                budget -= costs.get(key, 0.0)
                kept[-1].append(key)
    return list(filter(None, kept))
