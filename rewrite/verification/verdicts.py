"""Writing into the report what verification showed, and no more than that."""

from __future__ import annotations

from collections.abc import Iterator

from mprewrite import ops
from mprewrite.analysis.work import is_half, is_heavy
from mprewrite.ir.model import Model
from mprewrite.judging.judge import Judgement, allowances
from mprewrite.ops import CALLERS
from mprewrite.options import Options
from mprewrite.passes.context import Context
from mprewrite.passes.precision.plan import Plan
from mprewrite.report import Finding
from mprewrite.runtime.trials import Trials
from mprewrite.verification.candidates import Candidate
from mprewrite.verification.measuring import Calibration
from mprewrite.wording import counted

_STAGE = "verify"
_MOST_NAMED = 5


def _warning(subject: str, detail: str) -> Finding:
    return Finding(_STAGE, "warning", subject, detail)


class Verdict:
    """Writes verification's conclusion, findings and warnings into a report."""

    def __init__(self, options: Options, trials: Trials) -> None:
        self._options, self._trials = options, trials
        self._searches: list[Finding] = []
        self._given_up_share = 0.0
        self._baseline = "float32"
        self.device = ""

    def name_baseline(self, model: Model, is_widened: bool) -> None:
        """Choose the words for the model that results are compared with."""
        if any(is_heavy(node) and is_half(node) for node in model.nodes()):
            self._baseline = "the mixed input"
        elif is_widened:
            self._baseline = "the input, run in float32,"

    def unlike_input(self, result: Candidate) -> None:
        """Report a float32 result that differs from its mixed input. Either could be the one that is off."""
        misses = result.faults or result.doubts
        reason = f"{misses[0].label} {misses[0].fault} against the mixed input, whose own rounding may be the cause"
        if flags := allowances(misses):
            reason += f"; {flags} would accept that"
        report = result.context.report
        report.verdict, report.verdict_detail = "not checked", reason
        report.errors, report.device = result.errors, self.device
        report.findings.append(_warning("the result", f"is not confirmed: {reason}"))

    def gave_up(self, before: Candidate, after: Candidate, cause: str, faults: list[Judgement]) -> None:
        """Note what a search cost, and the flags that would have spared it."""
        lost = set(before.half).difference(after.half)
        matmuls = {key for key, op in before.context.plan.half_ops().items() if op in ops.MATMULS} & lost
        self._given_up_share += max(before.half_share - after.half_share, 0) if matmuls else 0
        verb = "stays" if len(lost) == 1 else "stay"
        detail = f"{verb} float32, with {counted(len(matmuls), 'matmul')}, because in half {cause}"
        if flags := allowances(faults):
            detail += f"; {flags} would keep them half"
        self._searches.append(Finding(_STAGE, "given-up", counted(len(lost), "more op"), detail))

    def still_doubts(self, judgements: list[Judgement]) -> None:
        """Warn of errors on made-up inputs that a search has lessened, but not cured."""
        for each in judgements:
            detail = f"is still off by {each.error:.2g} on made-up inputs; pass --samples to have that repaired"
            self._searches.append(_warning(each.label, detail))

    def not_checked(self, context: Context, calibration: Calibration, reason: str) -> None:
        report = context.report
        report.verdict, report.verdict_detail = "not checked", reason
        report.ranges = calibration.ranges
        report.findings += _range_findings(context.plan, calibration)
        if self._options.samples is not None:
            report.findings.append(_warning("the samples", f"were not run through the result: {reason}"))

    def checked(self, result: Candidate, calibration: Calibration) -> None:
        report = result.context.report
        report.errors, report.ranges, report.device = result.errors, calibration.ranges, self.device
        report.given_up_share = self._given_up_share
        report.verdict, report.verdict_detail = self._conclusion(result)
        report.findings += [
            *dict.fromkeys(_range_findings(result.context.plan, calibration)),
            *self._searches,
            *_metric_findings(result),
        ]
        report.findings += self._trials.feeds.findings
        report.findings += self._warnings(result, calibration)
        if self._trials.emulates_gpu:
            report.findings.append(Finding(_STAGE, "emulated", "a GPU's kernels", "were emulated on the CPU"))

    def _conclusion(self, result: Candidate) -> tuple[str, str]:
        sampled = [each for each in result.judged if each.on_samples]
        if verified := [each for each in sampled if not each.lacks_evidence]:
            names = list(dict.fromkeys(each.endpoint.name for each in verified))
            listed = ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (
                len(names) > _MOST_NAMED
            )
            has_metric = {judgement.metric is not None for each in verified for judgement in each.judgements}
            bounds = {False: f"{self._options.tolerance:g}", True: "the given metrics"}
            within = " or ".join(bounds[kind] for kind in sorted(has_metric))
            return "verified", f"{listed} within {within} of {self._baseline} on the samples"
        if sampled or all(each.lacks_evidence and each.judgements for each in result.judged):
            return "not checked", (sampled or result.judged)[0].lacks_evidence
        cure = "pass --samples for that" if self._options.samples is None else "the samples were not run"
        return "probed", f"outputs are finite on made-up inputs, which prove no accuracy; {cure}"

    def _warnings(self, result: Candidate, calibration: Calibration) -> Iterator[Finding]:
        trials = self._trials
        for name, reason in trials.skipped.items():
            yield _warning(name, f"was not checked: {reason}")
        if self._options.samples is not None and not any(each.on_samples for each in result.judged):
            yield _warning("the samples", "were not run, as no signature that takes them could be")
        for each in (each for each in result.judged if each.on_samples):
            if each.lacks_evidence:
                yield _warning(each.endpoint.name, f"was not checked by the samples: {each.lacks_evidence}")
                continue
            for judgement in each.outputs:
                if not (judgement.has_evidence or judgement.is_ignored):
                    yield _warning(judgement.label, "was not checked: float32 gives it no finite value on the samples")
        for name, reason in calibration.failures.items():
            if name not in trials.skipped:
                yield _warning(name, f"was run, but its ranges were not measured: {reason}")
        for name in result.stalled:
            cure = "lower --min-scale or a fixed scale, or pass --samples"
            yield _warning(name, f"skips every step, as its gradients overflow; {cure}")
        for judgement in result.doubts:
            yield _warning(
                judgement.label, f"{judgement.fault} on made-up inputs; pass --samples to have that repaired"
            )
        if result.context.model.checkpoint is None and any(trials.drawn.values()):
            detail = "have no stored values, so the check ran on freshly initialized ones and says little of yours"
            yield _warning("the variables", detail)


def _range_findings(plan: Plan, calibration: Calibration) -> Iterator[Finding]:
    half = {key for key, op in plan.half_ops().items() if op != "Cast"}
    for value, fault in calibration.faults.items():
        touching = (value.node, *(use.node for use in value.uses if use.node.op not in ops.SHAPE_READERS | CALLERS))
        forced = [node for node in touching if node.key in half]
        if forced:
            yield _warning(value.node.origin, f"{fault}, yet --force-half makes {forced[0].origin} half")
        else:
            yield Finding(_STAGE, "out-of-range", value.node.origin, f"{fault}, so it stays float32")


def _metric_findings(result: Candidate) -> Iterator[Finding]:
    for judgement in (j for each in result.judged if each.on_samples for j in each.judgements):
        if judgement.is_ignored:
            yield Finding(_STAGE, "metric", judgement.label, "is ignored, as --metric asks")
        elif judgement.metric:
            score = "" if judgement.score is None else f" with {judgement.score:.4g}"
            yield Finding(_STAGE, "metric", judgement.label, f"meets its metric, {judgement.metric}{score}")
