"""Tell steps that are lost for good from those that a dynamic scale skips in its normal course."""

from __future__ import annotations

import math
from typing import NamedTuple

from mprewrite.loss_scale import LossScale

_WINDOW, _LONG_WINDOW = 50, 500  # Steps.
_TOO_MANY = 0.08


class Counts(NamedTuple):
    """How many steps were taken, how many of those were skipped, and how many skips did not lower the scale."""

    steps: int = 0
    skips: int = 0
    futile_skips: int = 0

    def since(self, earlier: Counts) -> Counts:
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class SkipRate:
    """Follows one scale's counts through windows of steps.

    One window with too many skips may be the scale settling, or a bad stretch of data. Two in a row are a loss if the
    skips no longer lower the scale, and three are even if they do. Skips that come in bursts show in a long window.
    """

    def __init__(self, scale: LossScale | None) -> None:
        self._growth_steps = scale.growth_steps if scale and scale.dynamic else math.inf
        self._window_start = self._streak_start = self._long_start = Counts()
        self._bad_windows = 0

    def lost(self, counts: Counts, scale: float) -> Counts | None:
        """Take the counts so far and the present scale. Return the counts of the latest stretch if it lost too much."""
        window = counts.since(self._window_start)
        if window.steps < _WINDOW:
            return None
        self._window_start, applied = counts, window.steps - window.skips
        if not applied:  # Only a huge initial scale takes this long to settle.
            return window if scale < 1 else None
        if not self._long_start.steps:  # The scale settles in the first window.
            self._long_start = counts
        if (stretch := counts.since(self._long_start)).steps >= _LONG_WINDOW:
            self._long_start = counts
            if stretch.skips >= self._limit(stretch):
                return stretch
        limit = self._limit(window)
        if window.skips < limit:
            self._streak_start, self._bad_windows = counts, 0
            return None
        self._bad_windows += 1
        streak = counts.since(self._streak_start)
        is_futile = window.futile_skips >= limit and streak.steps >= 2 * _WINDOW
        return streak if is_futile or self._bad_windows >= 3 else None

    def _limit(self, window: Counts) -> float:
        return (
            _TOO_MANY * window.steps + (window.steps - window.skips) // self._growth_steps
        )  # Each growth may cost one.
