"""How far one model's results lie from another's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from mprewrite.ir.dtypes import Array


def _is_float(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def non_finite(array: Array) -> int:
    return int(np.count_nonzero(~np.isfinite(array))) if _is_float(array) else 0


def error(expected: Array, actual: Array) -> float:
    """The largest difference over the largest expected magnitude; for labels, the share that differ."""
    if expected.shape != actual.shape:
        return math.inf
    if not _is_float(expected):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    finite = np.isfinite(expected)
    reference, other = _wide(expected[finite]), _wide(actual[finite])
    infinite = np.isinf(expected)  # Such as a masked logit, which must stay masked.
    if not np.isfinite(other).all() or (expected[infinite] != actual[infinite]).any():
        return math.inf
    return float(np.abs(reference - other).max(initial=0) / max(np.abs(reference).max(initial=0), 1e-30))


def top1_agreement(expected: Array, actual: Array) -> float | None:
    if expected.shape != actual.shape or not _is_float(expected) or expected.ndim < 2 or expected.shape[-1] < 2:
        return None
    return float(np.mean(expected.argmax(-1) == actual.argmax(-1))) if expected.size else None


def update_error(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> float:
    """The median over variables of the distance between their changes, relative to the expected change."""
    errors = [
        np.linalg.norm(actual[name] - change) / np.linalg.norm(change)
        for name, change in expected.items()
        if name in actual and np.isfinite(change).all() and change.any()
    ]
    return (float(np.median(errors)) if np.isfinite(errors).all() else math.inf) if errors else 0.0
