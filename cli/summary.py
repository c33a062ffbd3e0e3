"""The lines that each command prints, with their styles."""

from __future__ import annotations

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from mprewrite import Comparison, Description, Report, Timing

Lines = Iterator[tuple[str, str]]

_MOST_LISTED = 5
_NOTABLE_SHARE = 0.1 + 1e-9
_VERDICT_STYLES = {"verified": "bold green", "probed": "bold cyan", "not checked": "bold yellow"}
_PLUMBING = re.compile(r"^(Const|Identity|Placeholder|Save|Restore|Assign|_)|Call$|Variable|VarHandle")


def _size(count: int) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 3)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"


def _percent(share: float) -> str:
    """Format a share as a percentage that never rounds up to 100%."""
    return f"{share if share >= 1 else min(share, 0.99):.0%}"


def rewrite_summary(report: Report, verbose: bool) -> Lines:
    if report.given_up_share > _NOTABLE_SHARE:
        search = next(finding for finding in report.findings if finding.kind == "given-up")
        yield f"Gave up {report.given_up_share:.0%} of the work: {search.subject} {search.detail}.", "bold yellow"
    yield f"{report.verdict.capitalize()}: {report.verdict_detail}.", _VERDICT_STYLES[report.verdict]
    if not any(decision.dtype != "float32" for decision in report.decisions):
        yield f"Nothing was converted: {_why_nothing(report)}.", "bold yellow"
    share = f"{report.half_matmuls} of {report.matmuls} in half, {_percent(report.half_work_share)} of the work"
    yield f"  matmuls  {share}", ""
    yield f"  casts    {report.casts} added; {report.half_weights} weights stored as {report.dtype}", ""
    after = f"{_size(report.bytes_after)} ({report.bytes_after / max(report.bytes_before, 1):.2f}x)"
    yield f"  size     {_size(report.bytes_before)} -> {after if report.bytes_after else 'not written'}", ""
    if report.errors:
        worst = max(report.errors, key=lambda name: (not name.endswith("/updates"), report.errors[name]))
        yield f"  error    {report.errors[worst]:.2g} at most, in {worst}", ""
    if report.device:
        yield f"  checked  on {report.device}, with Grappler on", ""
    yield from _kept(report, verbose)
    yield from _findings(report, verbose)


def _why_nothing(report: Report) -> str:
    reasons = Counter(decision.reason for decision in report.decisions if decision.is_matmul)
    if reasons:
        return f"every matmul and convolution stays float32, mostly because {reasons.most_common(1)[0][0]}"
    if report.matmuls == 0:
        return "the model has no float32 matmul or convolution that mprewrite can reach"
    return "its matmuls are half already" if report.half_matmuls else "plan-precision was skipped"


def _kept(report: Report, verbose: bool) -> Lines:
    by_reason = defaultdict(list)
    for decision in report.decisions:
        is_shown = not _PLUMBING.search(decision.op) and decision.rule != "unrelated"
        if decision.dtype == "float32" and (verbose or is_shown):
            by_reason[decision.reason].append(decision)
    ranked = sorted(by_reason.items(), key=lambda item: (-sum(d.is_matmul for d in item[1]), -len(item[1])))
    if ranked:
        yield "Kept in float32", "bold"
    for reason, decisions in ranked[: None if verbose else _MOST_LISTED + 1]:
        example = max(decisions, key=lambda decision: decision.is_matmul)
        others = f" and {len(decisions) - 1} more" if len(decisions) > 1 else ""
        yield f"  {example.node}{others}: {reason}", ""
        yield from ((f"      {d.node} ({d.op})", "dim") for d in decisions if verbose and len(decisions) > 1)
    if not verbose and len(ranked) > _MOST_LISTED + 1:
        yield f"  ... and {len(ranked) - _MOST_LISTED - 1} more reasons; see the report or --verbose", "dim"


def _findings(report: Report, verbose: bool) -> Lines:
    by_kind = defaultdict(list)
    for finding in report.findings:
        if finding.kind != "warning":
            by_kind[finding.kind].append(finding)
    if by_kind:
        yield "Findings", "bold"
    for kind, findings in by_kind.items():
        listed = findings[: None if verbose else _MOST_LISTED]
        yield from ((f"  {finding.stage}: {finding.subject} {finding.detail}", "") for finding in listed)
        if len(listed) < len(findings):
            yield f"  ... and {len(findings) - len(listed)} more ({kind})", "dim"


def warnings(report: Report) -> Lines:
    return ((f"warning: {f.subject} {f.detail}", "yellow") for f in report.findings if f.kind == "warning")


def _tensor(info: Any) -> str:
    sizes = "..." if info.shape is None else ", ".join("?" if size < 0 else str(size) for size in info.shape)
    return f"{info.name}  {info.dtype}[{sizes}]"


def description_summary(description: Description) -> Lines:
    matmuls = ", ".join(f"{count} {dtype}" for dtype, count in description.matmuls.items()) or "none"
    yield f"{description.format} with {description.nodes} nodes", "bold"
    yield f"  matmuls  {matmuls}", ""
    yield f"  trains   {'yes' if description.trains else 'no'}{', with a scaled loss' * description.scales_loss}", ""
    for signature in description.signatures:
        yield f"{signature.name}{f' [{tags}]' if (tags := ', '.join(signature.tags)) else ''}", "bold"
        yield from ((f"  in   {_tensor(info)}", "") for info in signature.inputs)
        yield from ((f"  out  {_tensor(info)}", "") for info in signature.outputs)
    yield f"{len(description.variables)} variables", "bold"
    yield from ((f"  {_tensor(info)}", "") for info in description.variables)


def comparison_summary(comparison: Comparison) -> Lines:
    rows = (*comparison.outputs, *comparison.updates)
    width = max(len(output.name) for output in rows) + 6
    yield f"{'output':<{width}}{'error':>9}{'top-1':>8}  not finite (A, B)", "bold"
    for output in rows:
        top1 = "-" if output.top1_agreement is None else f"{output.top1_agreement:.1%}"
        score = "" if output.score is None else f" is at {output.score:.4g}"
        rest = f"{output.non_finite[0]}, {output.non_finite[1]}{f'  {output.metric}{score}' if output.metric else ''}"
        yield f"{output.name:<{width}}{output.error:>9.2g}{top1:>8}  {rest}", ""
    yield from ((f"{name} was not run: {reason}", "yellow") for name, reason in comparison.skipped.items())
    yield from ((f"{output.name} {output.fault}", "red") for output in rows if output.fault)
    inputs = "the samples" if comparison.on_samples else "made-up inputs, which prove no accuracy"
    verdict, joint = ("Within", "and") if comparison.passed else ("Above", "or")
    limits = f"the tolerance of {comparison.tolerance:g}" + f" {joint} the metrics' limits" * any(
        o.metric for o in rows
    )
    yield f"{verdict} {limits} on {inputs}. Run on {comparison.device}.", "green" if comparison.passed else "red"


def timing_summary(timing: Timing) -> Lines:
    yield f"{timing.signature} on {timing.device}, {len(timing.seconds[0])} runs each", "bold"
    for label, seconds in zip("AB", timing.seconds, strict=True):
        low, median, high = (1000 * value for value in statistics.quantiles(seconds, n=4, method="inclusive"))
        yield f"  {label}  median {median:.3f} ms, spread {low:.3f} to {high:.3f} ms (quartiles)", ""
    yield f"  ratio A/B {timing.speedup:.2f}", ""
    if timing.device == "CPU":
        yield "A CPU gains little or nothing from half; this says nothing about a GPU.", "yellow"
