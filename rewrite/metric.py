"""The user's own criteria for outputs, as --metric states them."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mprewrite.errors import UsageError

Check = Callable[[Any, Any], Any]  # Takes the expected and the actual array, and says whether they agree.
UPDATES = "updates"  # Stands for what a training step writes, beside its outputs.
_KINDS = ("error", "top1", "cosine", "overlap", "ignore")


@dataclass(frozen=True)
class Metric:
    """How one output is judged: a kind of measure with its limit, or the user's own function."""

    kind: str
    limit: float = 0.0
    check: Check | None = None

    def __str__(self) -> str:
        return self.kind if self.check or self.kind == "ignore" else f"{self.kind}:{self.limit:g}"


def parse_metric(output: object, given: object, tolerance: float) -> Metric:
    """Parse KIND[:LIMIT], or wrap a function.

    Without a limit, an error may reach the tolerance, and an agreement may fall short of 1 by it.
    """
    if not isinstance(output, str) or not output or not (isinstance(given, str) or callable(given)):
        raise UsageError(f"--metric {output}={given} is not OUTPUT=KIND[:LIMIT]. Give one such as scores=top1:0.99.")
    if callable(given):
        return Metric("function", check=given)
    kind, has_limit, text = (part.strip() for part in str(given).lower().partition(":"))
    if kind not in _KINDS:
        raise UsageError(f"--metric {output}={given} has no known kind. Give one of {', '.join(_KINDS)}.")
    if not has_limit:
        return Metric(kind, tolerance if kind == "error" else 1 - tolerance)
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if kind == "ignore" or not (math.isfinite(limit) and 0 <= limit <= (math.inf if kind == "error" else 1)):
        cure = {"ignore": "Give none", "error": "Give a number, 0 or above"}.get(kind, "Give a number from 0 to 1")
        raise UsageError(f"--metric {output}={given} has a limit that does not fit. {cure}.")
    return Metric(kind, limit)


def assign_metrics(
    metrics: Mapping[str, str | Check], outputs: Iterable[tuple[str, str]], tolerance: float
) -> dict[tuple[str, str], Metric]:
    """The metric of each (signature, output) that has one. Signature/name beats a name, which beats a glob."""
    outputs = list(outputs)
    best: dict[tuple[str, str], tuple[float, Metric]] = {}
    for pattern, given in metrics.items():
        metric = parse_metric(pattern, given, tolerance)
        matches = {output: rank for output in outputs if (rank := _specificity(pattern, *output))}
        if not matches:
            known = ", ".join("/".join(output) for output in outputs[:20])
            cure = f"Give one of {known}" if known else "The model has none; name some with --output"
            raise UsageError(f"--metric {pattern} matches no output. {cure}.")
        best |= {key: (rank, metric) for key, rank in matches.items() if key not in best or rank >= best[key][0]}
    return {output: metric for output, (_, metric) in best.items()}


def _specificity(pattern: str, signature: str, name: str) -> float:
    label, bare = f"{signature}/{name}", pattern.removesuffix(":0")
    if bare in (label, name) or pattern in (label, name):
        return 3 if label in (bare, pattern) else 2
    if fnmatch.fnmatchcase(name, bare) or fnmatch.fnmatchcase(label, bare):
        return 2 - 1 / (1 + len(bare.replace("*", "")))
    return 0
