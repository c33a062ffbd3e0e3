"""What the numbers of a constant or a stored variable say, in a form small enough to keep."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mprewrite.ir.dtypes import Array

Numbers = float | Array  # One number for a whole tensor, or one for each column.

MOST_KEPT = 4096
_CHUNK = 2**20
_LARGEST_SMALL_INTEGER = 16
MOST_COORDINATES = 4  # Of a point in space, in homogeneous form.


@dataclass(frozen=True)
class Statistics:
    """Of a tensor's finite elements. An infinity is one in half too, so it counts as zero."""

    elements: Numbers | None  # All of them, if they are few or all alike.
    low: float
    high: float
    typical: float  # The root of their mean square.
    gain: Numbers  # By how much a matmul with it scales its other operand: the norm of each column.
    holds_positions: bool
    drifts: bool = False  # Whether the model overwrites it, other than by training it.


def statistics_of(array: Array) -> Statistics:
    columns = max(array.shape[-1], 1) if array.ndim > 1 else 1
    rows = array.reshape(-1, columns)
    if not rows.size:
        return Statistics(0.0, 0.0, 0.0, 0.0, 0.0, False)
    low, high = float(rows.min()), float(rows.max())
    if not np.isfinite(high - low):
        rows = np.where(np.isfinite(rows), rows, 0)
        low, high = float(rows.min()), float(rows.max())
    if low == high:
        return Statistics(low, low, high, abs(low), abs(low) * len(rows) ** 0.5, False)
    norms = _column_norms(rows, max(-low, high))
    gain = float(np.sqrt(np.mean(norms**2)))
    elements = rows.ravel().astype(np.float64) if rows.size <= MOST_KEPT else None
    typical = gain / len(rows) ** 0.5
    return Statistics(elements, low, high, typical, norms if 1 < columns <= MOST_KEPT else gain, _are_positions(rows))


def _column_norms(rows: Array, peak: float) -> Array:
    squares, step = np.zeros(rows.shape[1]), max(_CHUNK // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step] / peak  # Squares of the elements themselves could leave float32's range.
        squares += np.einsum("ij,ij->j", chunk, chunk)
    return np.sqrt(squares) * peak


def _are_positions(rows: Array) -> bool:
    """Return whether the tensor holds large whole numbers, or is a list of points on an even grid."""
    sample = rows.ravel()[-MOST_KEPT:]
    if np.abs(sample).max() > _LARGEST_SMALL_INTEGER and (sample == np.round(sample)).all():
        return True
    if min(rows.shape) > MOST_COORDINATES:
        return False
    steps = np.diff(np.unique(sample if rows.shape[1] > MOST_COORDINATES else rows[-MOST_KEPT:, -1]))
    return len(steps) > MOST_COORDINATES and bool(np.ptp(steps) < 0.01 * steps.max())
