"""The lines that each command prints, with their styles. Those of a rewrite's report are in rewrite/summary.py."""

from __future__ import annotations

import os
import statistics

from mprewrite import Comparison, Description, Report, Timing
from mprewrite.results import TensorInfo
from mprewrite.summary import Lines
from mprewrite.wording import counted, tensor_type


def dumps(report: Report) -> Lines:
    for name, text in report.dumps.items():
        yield from ((line, "") for line in (f"# after {name}", *text.splitlines()))


def destination(out_dir: str | None) -> Lines:
    if out_dir is None:
        yield "Dry run: nothing was written.", ""
    else:
        yield f"Wrote {out_dir}; see {os.path.join(out_dir, 'mprewrite-report.html')}", ""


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
