"""How far one output lies from another, in ways that a few large elements cannot hide."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mprewrite.ir.dtypes import Array

Pair = tuple[Array, Array]  # One batch of an output: as expected, and as it is.

COLUMN_ALLOWANCE = 10  # A column's own spread is a harder measure than the whole tensor's size.
_FEWEST_ROWS = 16
_SMALLEST_SENTINEL, _SENTINEL_GAP, _ANY_SENTINEL_GAP, _MOST_MASKS_ADDED = 990, 20, 1e4, 4
_FLOAT32_NOISE = 1e-5
_NEGLIGIBLE_COLUMN = 1e-4  # Of the median column's spread.
_PROBABILITY_SPREAD, _TAIL_SPREAD = 0.1, 0.02


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def widened(array: Array) -> Array:
    """Floats as at least float32, in which NumPy can compute on them."""
    return array.astype(np.float32) if is_float(array) and array.dtype.itemsize < 4 else array


def non_finite(array: Array) -> int:
    """Return how many elements are NaN or infinite."""
    return int(np.count_nonzero(~np.isfinite(array))) if is_float(array) else 0


def is_broken(expected: Array, actual: Array) -> bool:
    """Whether a finite number is no longer finite, or an infinity, such as a masked logit, is no longer that."""
    if not is_float(expected) or expected.shape != actual.shape or not is_float(actual):
        return non_finite(actual) > 0 == non_finite(expected)
    return bool(np.where(np.isfinite(expected), ~np.isfinite(actual), np.isinf(expected) & (expected != actual)).any())


def sentinel_floor(arrays: Sequence[Array]) -> float:
    """The magnitude from which elements are markers, such as a mask's -1e9, and not results. Infinite if none are.

    Markers lie far above the rest, and are either huge or small multiples of one number, as added masks are.
    """
    sizes = [np.abs(array[np.isfinite(array)]) for array in arrays]
    large = np.unique(np.concatenate([size[size >= _SMALLEST_SENTINEL] for size in sizes])).astype(np.float64)
    if not large.size:
        return math.inf
    below = np.append(max(size[size < _SMALLEST_SENTINEL].max(initial=0) for size in sizes), large[:-1])
    for i in np.flatnonzero((large > _SENTINEL_GAP * below) & (below > 0)):
        multiples = large[i : np.searchsorted(large, large[i] * _SENTINEL_GAP)] / large[i]
        is_tight = multiples.max() < _MOST_MASKS_ADDED + 0.5 and np.abs(multiples - multiples.round()).max() < 0.05
        if is_tight or large[i] > _ANY_SENTINEL_GAP * below[i]:
            return float(large[i])
    return math.inf


def pooled(pairs: Sequence[Pair], groups: Sequence[int]) -> Sequence[Pair]:
    """Return one flat pair for each group of pairs, or the pairs as they are if one's sides differ in shape."""
    members: dict[int, list[Pair]] = {}
    for group, pair in zip(groups, pairs, strict=True):
        members.setdefault(group, []).append(pair)
    if len(members) == len(pairs) or any(expected.shape != actual.shape for expected, actual in pairs):
        return pairs
    return [
        (
            np.concatenate([expected for expected, _ in alike], None),
            np.concatenate([actual for _, actual in alike], None),
        )
        for alike in members.values()
    ]


def error(pairs: Sequence[Pair]) -> float:
    """The largest difference over the largest expected magnitude, or the share of labels that differ, at worst."""
    if any(expected.shape != actual.shape or is_float(expected) != is_float(actual) for expected, actual in pairs):
        return math.inf
    if not is_float(pairs[0][0]):
        return max(float(np.mean(expected != actual)) if expected.size else 0.0 for expected, actual in pairs)
    if any(is_broken(*pair) for pair in pairs):
        return math.inf
    floor, worst = sentinel_floor([expected for expected, _ in pairs]), 0.0
    for expected, actual in pairs:
        with np.errstate(all="ignore"):
            size, difference = np.abs(expected), np.abs(expected - actual)
        ordinary = size < floor
        worst = max(worst, float(difference.max(initial=0, where=ordinary)) / _largest(size, ordinary))
        markers = np.isfinite(size) & ~ordinary
        worst = max(worst, float((difference[markers] / size[markers]).max(initial=0)))
    return worst


def _largest(size: Array, where: Array) -> float:
    return max(float(size.max(initial=0, where=where)), 1e-30)


def column_error(pairs: Sequence[Pair]) -> tuple[float, int]:
    """The worst column of the last axis against its own size and spread, and its index. A vector is one column.

    The pairs must have a finite `error`.
    """
    by_width: dict[int, list[Pair]] = {}
    for pair in pairs:
        if pair[0].dtype.kind == "f" and pair[0].ndim and pair[0].size:
            by_width.setdefault(pair[0].shape[-1] if pair[0].ndim > 1 else 1, []).append(pair)
    floor = sentinel_floor([expected for expected, _ in pairs]) if by_width else math.inf
    worst = (0.0, 0)
    for width, alike in by_width.items():
        expected, actual = (np.concatenate([pair[side].reshape(-1, width) for pair in alike]) for side in (0, 1))
        with np.errstate(all="ignore"):
            errors = _column_errors(expected, actual, np.abs(expected) < floor)
        worst = max(worst, (float(errors.max()), int(errors.argmax())))
    return worst


def _column_errors(expected: Array, actual: Array, ordinary: Array) -> Array:
    rows = ordinary.sum(0)
    values, difference = np.where(ordinary, expected, 0), np.where(ordinary, actual - expected, 0)
    low, high = expected.min(0, initial=np.inf, where=ordinary), expected.max(0, initial=-np.inf, where=ordinary)
    size, worst = np.abs(values).max(0), np.abs(difference).max(0)
    if not size.any():
        return np.zeros(1)
    # A probability or an activation's tail matters by its distance from zero, and not by its own few digits.
    is_bounded = size.max() <= 1
    tail_scale = min(_PROBABILITY_SPREAD if is_bounded and low.min() >= 0 else _TAIL_SPREAD, size.max())
    # A column that shows too little of its own range is still held to that of a typical one.
    loosely = worst / np.maximum(size, max(np.median(size[size > 0]), tail_scale))
    spread = _root_mean_square(np.where(ordinary, values - values.sum(0, np.float64) / rows, 0), rows)
    shows_range = (rows >= _FEWEST_ROWS) & (spread > _FLOAT32_NOISE * size) & (4 * (values != 0).sum(0) > rows)
    is_saturated = is_bounded & ((low > 0.99) | (high < -0.99))
    if not is_saturated[shows_range].all():
        shows_range &= ~is_saturated
    if not shows_range.any():
        return np.asarray(loosely)
    has_no_offset = np.minimum(np.abs(low), np.abs(high)) < size / 2
    is_mostly_small = 2 * (ordinary & (np.abs(values) < size / 10)).sum(0) > rows
    is_tail = ((low * high >= 0) & (has_no_offset | (size < _TAIL_SPREAD / 2))) | is_mostly_small
    least = np.maximum(np.where(is_tail, tail_scale, 0), _NEGLIGIBLE_COLUMN * np.median(spread[shows_range]))
    by_spread = _root_mean_square(difference, rows) / np.maximum(spread, least)
    return np.asarray(np.where(shows_range, np.maximum(worst / np.maximum(size, least), by_spread), loosely))


def _root_mean_square(values: Array, rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->j", values, values, dtype=np.float64) / rows))
