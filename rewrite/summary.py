"""The summary of a rewrite, which the command prints with styles and `str(report)` without."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator

from mprewrite.kept import kept_by_rule
from mprewrite.outcome import Outcome, headline
from mprewrite.wording import counted, first_few, percent

Lines = Iterator[tuple[str, str]]  # Each with its style.

_COUNTED_AS_RETIRED = ("precomputed", "renamed", "removed", "constant")  # One finding sums these up.
_MOST_LISTED, _MOST_LEFT_OUT = 5, 20
_NOTABLE_SHARE = 0.1 + 1e-9
_VERDICT_STYLES = {"verified": "bold green", "probed": "bold cyan", "not checked": "bold yellow"}


def _size(count: int) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 3)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"


def _is_live(report: Outcome) -> bool:
    return report.source_format == "function"


def short_summary(report: Outcome) -> str:
    """Return the summary and the first warnings as plain text."""
    warned = [text for text, _ in report_warnings(report)]
    lines = [*(text for text, _ in rewrite_summary(report, False, "the report's decisions")), *warned[:_MOST_LISTED]]
    if len(warned) > _MOST_LISTED:
        lines.append(f"... and {counted(len(warned) - _MOST_LISTED, 'more warning')}")
    return "\n".join(lines)


def rewrite_summary(report: Outcome, verbose: bool, details: str = "the report or --verbose") -> Lines:
    """Yield the verdict, the figures and the findings. `details` says where to find the reasons that are left out."""
    if report.given_up_share > _NOTABLE_SHARE:
        search = next(finding for finding in report.findings if finding.kind == "given-up")
        yield f"Gave up {report.given_up_share:.0%} of the work: {search.subject} {search.detail}.", "bold yellow"
    verdict, is_qualified = headline(report)
    yield f"{verdict}: {report.verdict_detail}.", "bold yellow" if is_qualified else _VERDICT_STYLES[report.verdict]
    yield from _restored(report) if report.dtype == "float32" else _converted(report)
    if report.compiled_work_share:
        yield f"  XLA      compiles {percent(report.compiled_work_share)} of the work", ""
    if not _is_live(report):
        after = f"{_size(report.bytes_after)} ({report.bytes_after / max(report.bytes_before, 1):.2f}x)"
        yield f"  size     {_size(report.bytes_before)} -> {after if report.bytes_after else 'not written'}", ""
    if report.errors:
        worst = max(report.errors, key=lambda name: (not name.endswith("/updates"), report.errors[name]))
        yield f"  error    {report.errors[worst]:.2g} at most, in {worst}", ""
    if report.device:
        yield f"  checked  on {report.device}, with Grappler on", ""
    if report.speedup is not None:
        yield f"  speed    {report.speedup:.2f}x the input's, on {report.device}", ""
    if report.left_out:
        yield f"  left out {first_few(report.left_out, len(report.left_out) if verbose else _MOST_LEFT_OUT)}", ""
    if report.dtype != "float32":
        yield from _kept(report, verbose, details)
    yield from _findings(report, verbose)
    yield from _candidates(report)
    if report.advice:
        yield report.advice, "yellow"


def _candidates(report: Outcome) -> Lines:
    if report.candidates:
        yield f"Tuned{'ms':>8}{'error':>9}{'half':>6}  {'verdict':<17}flags", "bold"
    for form in sorted(report.candidates, key=lambda form: form.milliseconds or math.inf):
        time = "-" if form.milliseconds is None else f"{form.milliseconds:g}"
        error = "-" if form.error is None else f"{form.error:.2g}"
        figures = f"{time:>9}{error:>9}{percent(form.half_work_share):>6}  {form.verdict:<17}"
        yield f"  {'->' if form.chosen else '  '}{figures}{shlex.join(form.flags)}", "bold" if form.chosen else ""


def _converted(report: Outcome) -> Lines:
    if not any(decision.dtype != "float32" for decision in report.decisions):
        is_widened = any(finding.kind == "widened" for finding in report.findings)
        outcome = "Nothing became half" if is_widened else "Nothing was converted"
        yield f"{outcome}: {_why_nothing(report)}.", "bold yellow"
    share = f"{report.half_matmuls} of {report.matmuls} in half, {percent(report.half_work_share)} of the work"
    yield f"  matmuls  {share}", ""
    stored = f"; {counted(report.half_weights, 'weight')} stored as {report.dtype}"
    yield f"  casts    {report.casts} added{f', for {report.dtype}' if _is_live(report) else stored}", ""


def _restored(report: Outcome) -> Lines:
    if not report.changed:
        yield "Nothing was converted: the model has nothing in half that can be widened.", "bold yellow"
    yield f"  matmuls  {report.matmuls - report.half_matmuls} of {report.matmuls} in float32", ""


def _why_nothing(report: Outcome) -> str:
    if groups := kept_by_rule(decision for decision in report.decisions if decision.is_matmul):
        mostly = "mostly " if len(groups) > 1 else ""
        because = f"{mostly}because {groups[0].decisions[0].reason}"
        if report.half_matmuls:
            verb = "is" if report.half_matmuls == 1 else "are"
            return f"{counted(report.half_matmuls, 'matmul')} {verb} half already, and the rest stay float32, {because}"
        return f"every matmul and convolution stays float32, {because}"
    if report.matmuls == 0:
        return "the model has no float32 matmul or convolution that mprewrite can reach"
    if report.half_matmuls:
        return "its matmul is half already" if report.half_matmuls == 1 else "its matmuls are half already"
    return "plan-precision was skipped"


def _kept(report: Outcome, verbose: bool, details: str) -> Lines:
    groups = [group for group in kept_by_rule(report.decisions, with_idle=verbose) if verbose or not group.is_unrelated]
    listed = groups[: None if verbose else _MOST_LISTED + 1]
    if listed:
        yield "Kept in float32", "bold"
    for group in listed:
        yield f"  {group}", ""
        for decision in group.decisions if verbose and len(group.decisions) > 1 else ():
            own_reason = "" if decision.reason == group.decisions[0].reason else f": {decision.reason}"
            yield f"      {decision.node} ({decision.op}){own_reason}", "dim"
    if len(listed) < len(groups):
        yield f"  ... and {counted(len(groups) - len(listed), 'more reason')}; see {details}", "dim"


def _findings(report: Outcome, verbose: bool) -> Lines:
    by_kind: dict[str, dict[str, None]] = defaultdict(dict)  # Several traces of one layer give the same line.
    for finding in report.findings:
        if finding.kind != "warning" and (verbose or finding.kind not in _COUNTED_AS_RETIRED):
            by_kind[finding.kind][f"  {finding.stage}: {finding.subject} {finding.detail}"] = None
    if by_kind:
        yield "Findings", "bold"
    for kind, findings in by_kind.items():
        listed = list(findings)[: None if verbose else _MOST_LISTED]
        yield from ((line, "") for line in listed)
        if len(listed) < len(findings):
            yield f"  ... and {len(findings) - len(listed)} more ({kind})", "dim"


def report_warnings(report: Outcome) -> Lines:
    lines = dict.fromkeys(f"warning: {f.subject} {f.detail}" for f in report.findings if f.kind == "warning")
    return ((line, "yellow") for line in lines)
