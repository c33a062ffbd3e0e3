"""`Range`, the forward analysis's estimate of what a tensor holds, and the ranges that it starts from."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mprewrite.analysis.numerics.statistics import Numbers, Statistics
from mprewrite.ir.dtypes import HALF_FORMATS, HalfFormat

MANY = 6.0  # From this length on, a sum may outgrow its terms by more than half has room for.
LONG = 12.0  # From this length on it is likely to.
OPEN = 20.0  # The length of a dimension that the model's input decides.

_FLOAT16_LARGEST = HALF_FORMATS["float16"].largest
_LEAST_VARIATION = 0.01
_MOST_DRIFTING = 100.0
FEWEST_ANCHORS = 64


class Trait(enum.Flag):
    """What is known of where a tensor comes from."""

    NONE = 0
    VARIES = enum.auto()  # It depends on the model's input.
    COMPUTED = enum.auto()  # It lies behind a matmul.
    RAW = enum.auto()  # Some elements come from outside at their own scale, of which nothing is known.
    INNER = enum.auto()  # It stands for some other layer's output, in the saved trace of one Keras layer.
    POSITIONS = enum.auto()  # It holds integers or the points of a grid.
    ANCHORS = enum.auto()  # It is stored, and differs from place to place, as anchors do and a bias does not.
    UNSEEN = enum.auto()  # It holds a variable whose value is not known, which could be a large offset or factor.
    COUNT = enum.auto()  # It is made of integers alone, such as sizes.
    ROUNDED = enum.auto()  # It is a rounded coordinate, or a sum with one.
    SATURATED = enum.auto()  # It may lie very close to the limit of a bounded function.
    OFFSET = enum.auto()  # It is a layer's output on top of something much larger.
    GUARDED = enum.auto()  # A tiny term keeps it off 0 or 1.
    BIASED = enum.auto()  # A stored vector with differing elements is part of it, so no row is all zeros.
    DECADES = enum.auto()  # Its elements span orders of magnitude, as powers and probabilities do.
    LINEAR = enum.auto()  # It lies behind a matmul, and is still linear in the model's input.
    DIFFERENCE = enum.auto()  # It is a difference of linear terms that may each be much larger.
    SIMILARITY = enum.auto()  # It holds inner products or cosines, which only mathematics keeps within bounds.
    SQUARE = enum.auto()  # It is a square, or a sum of squares.
    PRODUCT = enum.auto()  # It is a product of two tensors that vary, or a sum of such.
    DELICATE = enum.auto()  # It is, or is made from, a difference of squares, such as a variance.
    UNNORMALIZED = enum.auto()  # It is an exponential of scores that nothing has shifted below zero.
    SUMMED = enum.auto()  # It is a statistic of many elements.
    POOLED = enum.auto()  # It is layers' outputs summed over a whole sequence or image, or a layer on top of that.
    PEAK = enum.auto()  # It is the largest of some scores, or the negative of that.
    LOG_TOTAL = enum.auto()  # It holds the logarithm of a sum of exponentials.
    SHIFTED = enum.auto()  # It is scores less that logarithm, so its exponential weighs an average; or the reverse.
    CAPPED = enum.auto()  # It has a known upper bound.
    FLOORED = enum.auto()  # It has a known lower bound.


class Range(NamedTuple):
    """An estimate: elements lie about `radius` from `center`. Strict bounds would explode through matmuls.

    How large a layer's output really is depends on the data, so `degree` and `length` say how the tensor grows with it.
    Half is trusted with degree 0 (bounded, or normalized) and degree 1 (a layer's output). A square has degree 2 and an
    inverse -1, so data times its inverse norm is back at 0, however that product is spelled.
    """

    center: Numbers = 0.0
    radius: Numbers = 1.0
    traits: Trait = Trait.NONE
    sign: int = 0  # 1 or -1 if no element can have the other sign.
    floor: float = 0.0  # No element is closer to zero.
    degree: float = 0.0
    length: float = 0.0  # The base-2 logarithm of how many terms were summed; negative for an average's weights.
    slope: int = 1  # Flips with each negation.
    gain: Numbers = 1.0  # Of a weight.
    sources: frozenset[object] = frozenset()  # The layers or inputs that it is an elementwise function of.
    parents: frozenset[object] = frozenset()  # The sources of what those layers read.
    cancelled: frozenset[object] = frozenset()  # The sources whose squares cancel in it.

    def has(self, traits: Trait) -> bool:
        """Return whether it has any of the traits."""
        return bool(self.traits._value_ & traits._value_)  # Flag's own operators are too slow for this inner loop.

    @property
    def lineage(self) -> frozenset[object]:
        return self.sources | self.parents

    @property
    def is_exact(self) -> bool:
        """Whether `center` holds its very elements."""
        return isinstance(self.radius, float) and self.radius == 0 and not self.has(Trait.VARIES)

    @property
    def scalar(self) -> float | None:
        """The number that every element holds, if that is known."""
        return self.center if self.is_exact and isinstance(self.center, float) else None

    @property
    def magnitudes(self) -> Numbers:
        return absolute(self.center) + self.radius

    @property
    def largest(self) -> float:
        return top(self.magnitudes)

    @property
    def size(self) -> float:
        """Its typical magnitude, or its largest if that is past float16's limit."""
        magnitudes = self.magnitudes
        largest = top(magnitudes)
        return largest if largest > _FLOAT16_LARGEST else middle(magnitudes) or largest

    @property
    def is_wide(self) -> bool:
        """Whether it may leave half's range on data for which a layer's output does not."""
        return self.degree > 1 or (self.degree < 0 and not self.has(Trait.CAPPED)) or self.length > MANY

    def is_tiny(self, half: HalfFormat) -> bool:
        return 0 < self.largest < half.smallest_normal

    def breaks_matmul(self, half: HalfFormat) -> bool:
        """Return whether a matmul can neither read nor write it in half."""
        return self.size > half.largest / 4 or self.is_tiny(half)

    def between(self, low: Numbers, high: Numbers) -> Range:
        return self._replace(center=(low + high) / 2, radius=plain((high - low) / 2))

    def hull(self) -> Range:
        """Return one range for all its columns together."""
        if isinstance(self.center, float) and isinstance(self.radius, float):
            return self
        return self.between(-top(self.radius - self.center), top(self.center + self.radius))


ZERO = Range(radius=0.0, sign=1)


def length_of(count: float) -> float:
    """Return the `length` of a sum of this many terms."""
    return min(math.log2(count), OPEN)


def absolute(numbers: Numbers) -> Numbers:
    return abs(numbers) if isinstance(numbers, float) else np.abs(numbers)


def top(numbers: Numbers) -> float:
    return numbers if isinstance(numbers, float) else float(numbers.max())


def middle(numbers: Numbers) -> float:
    return numbers if isinstance(numbers, float) else float(np.sort(numbers)[len(numbers) // 2])


def plain(numbers: Numbers) -> Numbers:
    """Return finite numbers, as one float if they are all alike."""
    if isinstance(numbers, float):
        return float(numbers) if math.isfinite(numbers) else 0.0
    low, high = float(numbers.min()), float(numbers.max())
    if not math.isfinite(high - low):
        return plain(np.where(np.abs(numbers) < 1e300, numbers, 0))
    return low if low == high else numbers


def aligned(ranges: Sequence[Range]) -> list[Range]:
    """Return the ranges with their columns if those match in number, and otherwise without."""
    widths = {len(part) for each in ranges for part in (each.center, each.radius) if not isinstance(part, float)}
    return list(ranges) if len(widths) < 2 else [each.hull() for each in ranges]


def stored(statistics: Statistics, source: object) -> Range:
    """Return the range of a constant or a variable with these values."""
    low, high = statistics.low, statistics.high
    peak = max(-low, high)
    traits = Trait.POSITIONS if statistics.holds_positions else Trait.NONE
    traits |= Trait.BIASED if high - low > _LEAST_VARIATION else Trait.NONE
    traits |= Trait.ANCHORS if _differs_by_place(statistics) else Trait.NONE
    sign = 1 if low >= 0 else -1 if high <= 0 else 0
    known = Range(0.0, 0.0, traits, sign, max(low, -high, 0.0), gain=statistics.gain, sources=frozenset([source]))
    if statistics.elements is not None:
        return known._replace(center=statistics.elements)
    # A few large elements do no harm while they fit.
    return known._replace(radius=peak if peak > _FLOAT16_LARGEST else min(peak, max(statistics.typical, 1.0)))


def _differs_by_place(statistics: Statistics) -> bool:
    """Return whether it is a table, a grid, or a long list of numbers none of which is negative."""
    rows, columns = statistics.row_sizes, statistics.column_shares
    is_table = rows is not None and columns is not None and sum(size > 1 for size in (*rows.shape, len(columns))) > 1
    is_long_list = statistics.tail is not None and len(statistics.tail) >= FEWEST_ANCHORS and statistics.low >= 0
    return statistics.high > statistics.low and (is_table or statistics.holds_positions or is_long_list)


def exact(elements: Numbers, sources: frozenset[object]) -> Range:
    """Return the range of a constant that was computed from others."""
    elements = plain(elements)
    low, high = -top(-elements), top(elements)
    sign = 1 if low >= 0 else -1 if high <= 0 else 0
    return Range(elements, 0.0, sign=sign, floor=max(low, -high, 0.0), gain=max(-low, high), sources=sources)


def drifting(statistics: Statistics, source: object) -> Range:
    """Return the range of a variable that the model writes. It may be an offset, but is never taken to be extreme."""
    center = plain(np.clip(stored(statistics, source).center, -_MOST_DRIFTING, _MOST_DRIFTING))
    return Range(center, sources=frozenset([source]))


def raw(source: object, traits: Trait = Trait.NONE) -> Range:
    """Return the range of an input. It is taken to lie between 0 and 1, which is right for a mask."""
    return Range(0.5, 0.5, Trait.VARIES | Trait.RAW | traits, degree=1, sources=frozenset([source]))
