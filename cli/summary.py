"""The lines that each command prints, with their styles."""

from __future__ import annotations

import math
import os
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator

from mprewrite import Comparison, Description, Report, Timing
from mprewrite.report import headline
from mprewrite.reporting.kept import kept_by_rule
from mprewrite.results import TensorInfo
from mprewrite.wording import counted, first_few, percent, tensor_type

Lines = Iterator[tuple[str, str]]

_COUNTED_AS_RETIRED = ("precomputed", "renamed", "removed", "constant")  # One finding sums these up.
_MOST_LISTED, _MOST_LEFT_OUT = 5, 20
_NOTABLE_SHARE = 0.1 + 1e-9
_VERDICT_STYLES = {"verified": "bold green", "probed": "bold cyan", "not checked": "bold yellow"}


def _size(count: int) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 3)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"


def rewrite_summary(report: Report, verbose: bool) -> Lines:
    if report.given_up_share > _NOTABLE_SHARE:
        search = next(finding for finding in report.findings if finding.kind == "given-up")
        yield f"Gave up {report.given_up_share:.0%} of the work: {search.subject} {search.detail}.", "bold yellow"
    verdict, is_qualified = headline(report)
    yield f"{verdict}: {report.verdict_detail}.", "bold yellow" if is_qualified else _VERDICT_STYLES[report.verdict]
    yield from _restored(report) if report.dtype == "float32" else _converted(report)
    if report.compiled_work_share:
        yield f"  XLA      compiles {percent(report.compiled_work_share)} of the work", ""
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
        yield from _kept(report, verbose)
    yield from _findings(report, verbose)
    yield from _candidates(report)
    if report.advice:
        yield report.advice, "yellow"


def _candidates(report: Report) -> Lines:
    if report.candidates:
        yield f"Tuned{'ms':>8}{'error':>9}{'half':>6}  {'verdict':<17}flags", "bold"
    for form in sorted(report.candidates, key=lambda form: form.milliseconds or math.inf):
        time = "-" if form.milliseconds is None else f"{form.milliseconds:g}"
        error = "-" if form.error is None else f"{form.error:.2g}"
        figures = f"{time:>9}{error:>9}{percent(form.half_work_share):>6}  {form.verdict:<17}"
        yield f"  {'->' if form.chosen else '  '}{figures}{shlex.join(form.flags)}", "bold" if form.chosen else ""


def _converted(report: Report) -> Lines:
    if not any(decision.dtype != "float32" for decision in report.decisions):
        is_widened = any(finding.kind == "widened" for finding in report.findings)
        outcome = "Nothing became half" if is_widened else "Nothing was converted"
        yield f"{outcome}: {_why_nothing(report)}.", "bold yellow"
    share = f"{report.half_matmuls} of {report.matmuls} in half, {percent(report.half_work_share)} of the work"
    yield f"  matmuls  {share}", ""
    yield f"  casts    {report.casts} added; {counted(report.half_weights, 'weight')} stored as {report.dtype}", ""


def _restored(report: Report) -> Lines:
    if not report.changed:
        yield "Nothing was converted: the model has nothing in half that can be widened.", "bold yellow"
    yield f"  matmuls  {report.matmuls - report.half_matmuls} of {report.matmuls} in float32", ""


def _why_nothing(report: Report) -> str:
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


def _kept(report: Report, verbose: bool) -> Lines:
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
        yield f"  ... and {counted(len(groups) - len(listed), 'more reason')}; see the report or --verbose", "dim"


def _findings(report: Report, verbose: bool) -> Lines:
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


def dumps(report: Report) -> Lines:
    for name, text in report.dumps.items():
        yield from ((line, "") for line in (f"# after {name}", *text.splitlines()))


def destination(out_dir: str | None) -> Lines:
    if out_dir is None:
        yield "Dry run: nothing was written.", ""
    else:
        yield f"Wrote {out_dir}; see {os.path.join(out_dir, 'mprewrite-report.html')}", ""


def warnings(report: Report) -> Lines:
    lines = dict.fromkeys(f"warning: {f.subject} {f.detail}" for f in report.findings if f.kind == "warning")
    return ((line, "yellow") for line in lines)


def _tensor(info: TensorInfo) -> str:
    return f"{info.name}  {tensor_type(info.dtype, info.shape)}"


def description_summary(description: Description) -> Lines:
    matmuls = ", ".join(f"{count} {dtype}" for dtype, count in description.matmuls.items()) or "none"
    scaling = ", with a scaled loss" if description.scales_loss else ""
    yield f"{description.format} with {counted(description.nodes, 'node')}", "bold"
    yield f"  matmuls  {matmuls}", ""
    yield f"  trains   {'yes' if description.trains else 'no'}{scaling}", ""
    for signature in description.signatures:
        yield f"{signature.name}{f' [{tags}]' if (tags := ', '.join(signature.tags)) else ''}", "bold"
        yield from ((f"  in   {_tensor(info)}", "") for info in signature.inputs)
        yield from ((f"  out  {_tensor(info)}", "") for info in signature.outputs)
    yield counted(len(description.variables), "variable"), "bold"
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
    yield from ((note, "yellow") for note in comparison.notes)
    yield from ((f"{output.name} {output.fault}", "red") for output in rows if output.fault)
    inputs = "the samples" if comparison.on_samples else "made-up inputs, which prove no accuracy"
    verdict, joint = ("Within", "and") if comparison.passed else ("Above", "or")
    limits = f"the tolerance of {comparison.tolerance:g}"
    if metrics := {output.metric for output in rows if output.metric}:
        limits += f" {joint} the metric's limit" if len(metrics) == 1 else f" {joint} the metrics' limits"
    yield f"{verdict} {limits} on {inputs}. Run on {comparison.device}.", "green" if comparison.passed else "red"


def timing_summary(timing: Timing) -> Lines:
    yield f"{timing.signature} on {timing.device}, {counted(len(timing.seconds[0]), 'run')} each", "bold"
    for label, seconds in zip("AB", timing.seconds, strict=True):
        low, median, high = (1000 * value for value in statistics.quantiles(seconds, n=4, method="inclusive"))
        yield f"  {label}  median {median:.3f} ms, spread {low:.3f} to {high:.3f} ms (quartiles)", ""
    yield f"  ratio A/B {timing.speedup:.2f}", ""
    if timing.device == "CPU":
        yield "These times are this CPU's, and say nothing about a GPU.", "dim"
