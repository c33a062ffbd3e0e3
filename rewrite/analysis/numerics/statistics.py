"""What a stored tensor's values say."""

from __future__ import annotations

from mprewrite.analysis.constants import Spread, spread_of
from mprewrite.ir.dtypes import HALF_FORMATS, Array

Statistics = dict[str, Spread]


def statistics_of(array: Array) -> Statistics:
    return {name: spread_of(array, half) for name, half in HALF_FORMATS.items()}
