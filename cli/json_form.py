"""What --json prints for results other than a report, which has its own JSON form."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from numbers import Integral, Real
from typing import Any

from mprewrite import Comparison, Description, Timing


def result_json(result: Description | Comparison | Timing) -> str:
    """Return a result's fields, and the conclusion that follows from them, as one line of strict JSON."""
    content = asdict(result)
    if isinstance(result, Comparison):
        content["passed"] = bool(result.passed)
    if isinstance(result, Timing):
        content["speedup"] = result.speedup
    return _line(content)


def failure_json(message: str, status: int) -> str:
    """Return what stands in for the result of a command that has none."""
    return _line({"error": message, "exit_code": status})


def _line(content: dict[str, Any]) -> str:
    return json.dumps(_strict(content), allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    """Replace NumPy's numbers by Python's, and NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    if isinstance(value, Integral):
        return int(value)
    return float(value) if math.isfinite(value) else None
