"""Feeding a model's only input from columns that are not named after it, where nothing is left to guess."""

from __future__ import annotations

import re

from mprewrite.analysis.endpoints import Endpoint
from mprewrite.ir.dtypes import STRING
from mprewrite.runtime.samples.columns import Columns, Row, numbered_series, width_of
from mprewrite.runtime.samples.names import plain
from mprewrite.runtime.samples.numbers import is_number

_LEFT_OUT = re.compile(r"id|index|unnamed0\d*|labels?|target")
_CLASS_NAMES = frozenset({"class", "category", "species", "variety", "grade"})
# The next three only ever lead to a refusal, so a feature that has such a name costs its user a flag.
_DOUBTFUL_WORDS = frozenset({"id", "idx", "date", "timestamp", "label", "labels", "target", "class", "outcome"})
_OUTPUT_WORDS = frozenset({"y", "out", "output", "pred", "prediction", "prob", "logit", "truth", "result", "response"})
_PREDICTED_WORDS = _OUTPUT_WORDS | {"price", "cost", "sales", "score", "rating", "quality"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ROWS_THAT_SHOW_COUNTING = 5


def unnamed_columns(header: Row, rows: list[Row], endpoint: Endpoint) -> Columns | None:
    """Return the columns for a model's only input, a vector, if the table can be read in no other way."""
    (name, given), *others = endpoint.inputs.items()
    width = width_of(given) or 0
    if others or given.dtype == STRING or width < 2:
        return None
    candidates = [position for position in range(len(header)) if not _is_left_out(position, header, rows)]
    series = [(stem, positions) for stem, positions in numbered_series(header).items() if len(positions) == width]
    if series:
        stem, positions = series[0]
        # As many other columns could be the features, and the series a one-hot label.
        rivals = len(candidates) - width - sum(len(other) for title, other in series[1:] if _names_outputs(title))
        return None if _names_outputs(stem) or rivals >= width else {name: positions}
    numeric = [i for i in candidates if any(is_number(row[i]) for row in rows if i < len(row))]
    if len(numeric) != width or numeric != candidates[:width]:
        return None
    # Any other text may be a feature in words, whose place a label among the numbers would take.
    rest = [plain(header[i]) for i in candidates[width:]]
    if len(rest) > 1 or not _CLASS_NAMES.issuperset(rest):
        return None
    titles = [header[i] for i in numeric]
    if _may_hold_label_or_id(titles, has_text=bool(rest)) or _counts_rows(numeric[0], rows):
        return None
    return {name: numeric}


def _is_left_out(position: int, header: Row, rows: list[Row]) -> bool:
    """Whether a column is an index or a label by its name, pandas' unnamed index, or empty and unnamed."""
    if title := header[position]:
        return _LEFT_OUT.fullmatch(plain(title)) is not None
    return position == 0 or not any(row[position] for row in rows if position < len(row))


def _words(title: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(title)}


def _names_outputs(stem: str) -> bool:
    return stem in _DOUBTFUL_WORDS | _OUTPUT_WORDS


def _may_hold_label_or_id(titles: Row, has_text: bool) -> bool:
    """Whether a title suggests that its column is no feature. A label comes last, unless text has taken that place."""
    words = _words(" ".join(titles))
    ending = words if has_text else _words(titles[-1]) | (_words(titles[0]) & _OUTPUT_WORDS)
    coordinates = {"y"} if "x" in words else set()
    return not (all(titles) and words.isdisjoint(_DOUBTFUL_WORDS) and _PREDICTED_WORDS.isdisjoint(ending - coordinates))


def _counts_rows(position: int, rows: list[Row]) -> bool:
    """Whether a column goes up by one from row to row, as an index does under any name."""
    cells = [row[position] for row in rows if position < len(row) and row[position].isdecimal()]
    numbers = [int(cell) for cell in cells if is_number(cell)]
    return len(numbers) >= _ROWS_THAT_SHOW_COUNTING and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
