"""Choosing the columns of a table that feed each input of a model."""

from __future__ import annotations

import math
import re
from collections import defaultdict

from mprewrite.analysis.endpoints import Endpoint, Input
from mprewrite.ir.dtypes import STRING
from mprewrite.runtime.samples.names import plain, position_of
from mprewrite.runtime.samples.numbers import readings

Row = list[str]
Columns = dict[str, list[int]]

_NUMBERED = re.compile(r"(.*?)(\d{1,9})[\])]?")
_ONE_NUMBER = re.compile(r"[+-]?[\d.]+(e[+-]?\d+)?")
_NO_FEATURES = frozenset({"", "unnamed0", "id", "index", "label", "labels", "target"})


def width_of(given: Input) -> int | None:
    """Return how many values one example has in this input, if its shape says so."""
    if given.shape is None:
        return None
    sizes = given.shape if len(given.shape) == 1 and given.shape[0] > 0 else given.shape[1:]
    return None if -1 in sizes else math.prod(sizes)


def named_columns(header: Row, first: Row, endpoint: Endpoint) -> Columns | None:
    """Return each input's own column, or its numbered ones such as x_0, x_1. Return None if an input has neither.

    `first` is the row below the header. A column with a single number in it is no vector, whatever its name.
    """
    columns, series = {}, None
    for name, given in endpoint.inputs.items():
        position = position_of(name, given, header)
        is_single = position is not None and _ONE_NUMBER.fullmatch("".join(first[position : position + 1]))
        if position is not None and not (is_single and (width_of(given) or 0) > 1):
            columns[name] = [position]
            continue
        series = _series(header) if series is None else series
        if plain(name) not in series:
            return None
        columns[name] = series[plain(name)]
    used = [position for positions in columns.values() for position in positions]
    return columns if len(set(used)) == len(used) else None


def unnamed_columns(header: Row, rows: list[Row], endpoint: Endpoint) -> Columns | None:
    """Return the columns for a model's only input, a vector, if just one set of them has the vector's length."""
    (name, given), *others = endpoint.inputs.items()
    width = width_of(given) or 0
    if others or given.dtype == STRING or width < 2:
        return None
    numeric = [
        position
        for position, title in enumerate(header)
        if plain(title) not in _NO_FEATURES and any(readings(row[position]) for row in rows if position < len(row))
    ]
    fitting = [positions for positions in _series(header).values() if len(positions) == width] or [numeric]
    return {name: fitting[0]} if len(fitting) == 1 and len(fitting[0]) == width else None


def _series(header: Row) -> dict[str, list[int]]:
    """Return the columns that count up from 0 or 1 after one stem, in the order of their numbers, by stem."""
    numbered = defaultdict(list)
    for position, title in enumerate(header):
        if match := _NUMBERED.fullmatch(title):
            numbered[plain(match[1])].append((int(match[2]), position))
    return {
        stem: [position for _, position in sorted(found)]
        for stem, found in numbered.items()
        if sorted(number for number, _ in found) in (list(range(len(found))), list(range(1, len(found) + 1)))
    }
