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
_LONGEST_TAIL = 2**16
_MARKS = 64  # So many elements tell one weight from another.
_WIDEST_ITERATED = 256
_ITERATIONS = 32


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
    row_sizes: Array | None = None  # The typical size of each row of the last axis, or each size in a short vector.
    column_shares: Array | None = None  # That of each column, as a multiple of `typical`.
    tail: Array | None = None  # The last elements of a vector or two, which is where cuDNN keeps its biases.
    fingerprint: int | None = None  # The same for a weight, its copies and its multiples. None if it is uniform.
    diagonal: float | None = None  # The median of a square matrix's diagonal.
    retention: float | None = None  # The share of a vector that each product with a small square matrix keeps.


def statistics_of(array: Array) -> Statistics:
    columns = max(array.shape[-1], 1) if array.ndim > 1 else 1
    rows = array.reshape(-1, columns)
    if not rows.size:
        return Statistics(0.0, 0.0, 0.0, 0.0, 0.0, False)
    low, high = float(rows.min()), float(rows.max())
    if not np.isfinite(high - low):
        rows = np.where(np.isfinite(rows), rows, 0)
        low, high = float(rows.min()), float(rows.max())
    is_vector = array.ndim == 1 or (array.ndim == 2 and len(array) <= 2)
    tail = rows.ravel()[-_LONGEST_TAIL:].copy() if is_vector else None
    if low == high:
        return Statistics(low, low, high, abs(low), abs(low) * len(rows) ** 0.5, False, tail=tail)
    peak = max(-low, high)
    row_squares, column_squares = _squares(rows, peak)
    norms = np.sqrt(column_squares) * peak
    gain = float(np.sqrt(np.mean(norms**2)))
    row_sizes, has_rows = np.sqrt(row_squares / columns) * peak, array.ndim > 1 or rows.size <= MOST_KEPT
    is_square = array.shape == (columns, columns)
    return Statistics(
        elements=rows.ravel().astype(np.float64) if rows.size <= MOST_KEPT else None,
        low=low,
        high=high,
        typical=gain / len(rows) ** 0.5,
        gain=norms if 1 < columns <= MOST_KEPT else gain,
        holds_positions=_are_positions(rows),
        row_sizes=row_sizes.astype(np.float32).reshape(array.shape[:-1] or -1) if has_rows else None,
        column_shares=(norms / gain).astype(np.float32) if array.ndim > 1 else None,
        tail=tail,
        fingerprint=hash((rows.size, *_order_of_sizes(rows))),
        diagonal=float(np.median(np.diagonal(rows))) if is_square else None,
        retention=_retention(rows) if is_square and columns <= _WIDEST_ITERATED else None,
    )


def _squares(rows: Array, peak: float) -> tuple[Array, Array]:
    """Return the sum of squares of each row and of each column, in units of the peak."""
    of_rows, of_columns, step = np.zeros(len(rows)), np.zeros(rows.shape[1]), max(_CHUNK // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step] / peak  # Squares of the elements themselves could leave float32's range.
        of_rows[start : start + step] = np.einsum("ij,ij->i", chunk, chunk)
        of_columns += np.einsum("ij,ij->j", chunk, chunk)
    return of_rows, of_columns


def _order_of_sizes(rows: Array) -> list[int]:
    marks = rows.flat[np.linspace(0, rows.size - 1, _MARKS, dtype=np.int64)]
    return [int(place) for place in np.argsort(np.abs(marks), kind="stable")]


def _retention(matrix: Array) -> float:
    """Estimate the largest magnitude of its eigenvalues, by multiplying a vector with it again and again."""
    matrix, vector, factors = matrix.astype(np.float64), np.cos(np.arange(len(matrix))) + 1, []
    for _ in range(_ITERATIONS):
        vector = vector @ matrix
        factors.append(float(np.linalg.norm(vector)))
        if not factors[-1]:
            return 0.0
        vector /= factors[-1]
    return float(np.exp(np.mean(np.log(factors[_ITERATIONS // 2 :]))))


def _are_positions(rows: Array) -> bool:
    """Return whether the tensor holds large whole numbers, or is a list of points on an even grid."""
    sample = rows.ravel()[-MOST_KEPT:]
    if np.abs(sample).max() > _LARGEST_SMALL_INTEGER and (sample == np.round(sample)).all():
        return True
    if min(rows.shape) > MOST_COORDINATES:
        return False
    steps = np.diff(np.unique(sample if rows.shape[1] > MOST_COORDINATES else rows[-MOST_KEPT:, -1]))
    return len(steps) > MOST_COORDINATES and bool(np.ptp(steps) < 0.01 * steps.max())
