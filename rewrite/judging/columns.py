"""Holding each column of an output to its own size and spread, so that a large one cannot hide a ruined one.

A column is all that has one index on one axis: a feature, a class, a channel or a step of a forecast.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mprewrite.ir.dtypes import Array
from mprewrite.judging.distances import Pair, sentinel_floor

SHORT_AXIS = 256
_FEWEST_ROWS = 16
_FLOAT32_NOISE = 1e-5
_NEGLIGIBLE, _SMALL = 1e-4, 0.02  # Of the median column.
_FEWEST_VARIED = 6  # So many different values are not all small by chance.
_CLEARLY_WORSE = 1.2  # A ruined channel is named, and not its worst cell.
_FEW_CELLS = 32  # More may be an image's pixels, whose blank ones are small by cancellation and not by their unit.
_PROBABILITY_SPREAD, _TAIL_SPREAD = 0.1, 0.02


class _View(NamedTuple):
    """A way to cut an output into columns: these axes, of these sizes, tell them apart, and the others count rows."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int

    def table(self, array: Array) -> Array:
        last = tuple(range(-len(self.axes), 0))
        return np.moveaxis(array, self.axes, last).reshape(-1, math.prod(self.sizes))

    def name(self, column: int) -> str:
        if self.axes in ((), (self.rank - 1,)):
            return f"column {column}"
        index = dict(zip(self.axes, np.unravel_index(column, self.sizes), strict=True))
        return f"[{', '.join(str(index.get(axis, ':')) for axis in range(self.rank))}]"


def _batch_axis(shape: tuple[int, ...], examples: int | None) -> int | None:
    if examples in shape:
        return shape.index(examples)
    return None if examples and shape[0] % examples else 0  # Each example may give several rows.


def _views(shape: tuple[int, ...], examples: int | None) -> Iterator[_View]:
    """Yield the last axis, each other short one that does not count examples, and those in pairs and together."""
    rank = len(shape)
    inner = tuple(axis for axis in range(rank) if axis != _batch_axis(shape, examples) and shape[axis] > 1)
    choices = [(rank - 1,) if rank > 1 else (), *combinations(inner, 1), *combinations(inner, 2)]
    choices += [inner] * (len(inner) > 2)
    for number, axes in enumerate(dict.fromkeys(choices)):
        sizes = tuple(shape[axis] for axis in axes)
        if number == 0 or math.prod(sizes) <= SHORT_AXIS:
            yield _View(axes, sizes, rank)


def column_error(pairs: Sequence[Pair], examples: Sequence[int | None], has_tails: bool | None) -> tuple[float, str]:
    """Return the error of the worst column against its own size and spread, and words for that column.

    The pairs must have a finite `error`. `examples` has each one's batch size. `has_tails` says whether the output
    holds probabilities or activations that fade to zero; if that is unknown, one that lies within 0 and 1 does.
    """
    by_view: dict[_View, list[Pair]] = defaultdict(list)
    for pair, count in zip(pairs, examples, strict=True):
        if pair[0].dtype.kind == "f" and pair[0].ndim and pair[0].size:
            for view in _views(pair[0].shape, count):
                by_view[view].append(pair)
    if not by_view:
        return 0.0, ""
    floor = sentinel_floor([expected for expected, _ in pairs])
    if has_tails is None:
        has_tails = not any(((expected < 0) | (expected > 1)).any() for expected, _ in pairs)
    worst = 0.0, ""
    for view, alike in by_view.items():
        expected, actual = (np.concatenate([view.table(pair[side]) for pair in alike]) for side in (0, 1))
        are_cells = len(view.axes) > 1
        with np.errstate(all="ignore"):
            errors = _column_errors(expected, actual, np.abs(expected) < floor, has_tails, are_cells)
        if errors.max() > worst[0] * (_CLEARLY_WORSE if are_cells else 1):
            worst = float(errors.max()), view.name(int(errors.argmax()))
    return worst


def _column_errors(expected: Array, actual: Array, ordinary: Array, has_tails: bool, are_cells: bool) -> Array:
    rows = ordinary.sum(0)
    values, difference = np.where(ordinary, expected, 0), np.where(ordinary, actual - expected, 0)
    low, high = expected.min(0, initial=np.inf, where=ordinary), expected.max(0, initial=-np.inf, where=ordinary)
    size, worst = np.abs(values).max(0), np.abs(difference).max(0)
    if not size.any():
        return np.zeros(1)
    is_bounded, is_dense = size.max() <= 1, 4 * (values != 0).sum(0) > rows
    # A probability or an activation's tail matters by its distance from zero, and not by its own few digits.
    tail_scale = min(_PROBABILITY_SPREAD if is_bounded and low.min() >= 0 else _TAIL_SPREAD, size.max())
    has_no_offset = np.minimum(np.abs(low), np.abs(high)) < size / 2
    is_mostly_small = 2 * (ordinary & (np.abs(values) < size / 10)).sum(0) > rows
    is_one_sided = (np.sign(low) * np.sign(high) >= 0) & (has_no_offset | (size < _TAIL_SPREAD / 2))
    is_tail = has_tails & (is_one_sided | is_mostly_small)

    # Dead units lie among wide activations, and rounded zeros, such as a distance to itself, in a matrix.
    has_negligible = are_cells or (has_tails and len(size) > SHORT_AXIS)

    # A column that shows too little of its range is held to a typical one's, unless chance cannot make it that small.
    typical = np.median(size[size > 0])
    is_negligible = size < _NEGLIGIBLE * typical
    is_small = (size < _SMALL * typical) & (not are_cells or len(size) <= _FEW_CELLS)
    is_small[is_small] = _varies(values[:, is_small])
    is_tiny = is_small & ~is_negligible if has_negligible else is_small | (is_negligible & (rows > 1) & is_dense)
    loosely = worst / np.where(is_tiny & ~is_tail, size, np.maximum(size, max(typical, tail_scale * has_tails)))
    if are_cells:  # One may hardly vary, as a class token's features and an image's border do.
        return np.asarray(loosely)

    spread = _root_mean_square(np.where(ordinary, values - values.sum(0, np.float64) / rows, 0), rows)
    shows_range = (rows >= _FEWEST_ROWS) & (spread > _FLOAT32_NOISE * size) & is_dense
    is_saturated = is_bounded & ((low > 0.99) | (high < -0.99))
    if not is_saturated[shows_range].all():
        shows_range &= ~is_saturated
    if not shows_range.any():
        return np.asarray(loosely)
    least = np.maximum(tail_scale * is_tail, _NEGLIGIBLE * np.median(spread[shows_range]) * has_negligible)
    by_spread = _root_mean_square(difference, rows) / np.maximum(spread, least)
    return np.asarray(np.where(shows_range, np.maximum(worst / np.maximum(size, least), by_spread), loosely))


def _varies(values: Array) -> Array:
    """Return whether each column has several values besides zeros, which differ by a fair part of the largest."""
    is_set = values != 0
    count = is_set.sum(0)
    spread = _root_mean_square(np.where(is_set, values - values.sum(0, np.float64) / count, 0), count)
    return np.asarray((count >= _FEWEST_VARIED) & (spread > np.abs(values).max(0) / 10))


def _root_mean_square(values: Array, rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->j", values, values, dtype=np.float64) / rows))
