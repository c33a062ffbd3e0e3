"""Finding a table's separator and header, below whatever title it has."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from mprewrite.analysis.endpoints import Endpoint
from mprewrite.ir.dtypes import STRING
from mprewrite.runtime.samples.columns import Columns, Row, named_columns, unnamed_columns, width_of
from mprewrite.runtime.samples.numbers import readings
from mprewrite.runtime.samples.parts import Misfit, listing
from mprewrite.runtime.samples.text_files import is_undecoded

_SEPARATORS = ",\t;|"


@dataclass(frozen=True)
class Header:
    """The row that names a table's columns, and the columns that feed each input."""

    separator: str
    line: int  # The number of its last line.
    titles: Row
    columns: Columns
    is_by_name: bool
    is_doubtful: bool = False  # Whether the rows above it may be data.


def find_header(lines: list[str], endpoint: Endpoint) -> Header:
    """Return the header among a table's first lines. Raise Misfit if no row has columns for the endpoint."""
    tables = {separator: dict(_rows(lines, separator)) for separator in _SEPARATORS}

    def merit(header: Header) -> tuple[int, bool]:
        """A table with one column splits alike under every separator, but its cells may hold some of them."""
        below = (row for line, row in tables[header.separator].items() if line > header.line)
        return len(header.titles), not any(any(row[len(header.titles) :]) for row in below)

    for find in (_by_name, _by_width, _by_name_alone):
        if found := [header for separator, rows in tables.items() if (header := find(separator, rows, endpoint))]:
            return max(found, key=merit)
    raise _misfit(tables, endpoint)


def _rows(lines: list[str], separator: str) -> Iterator[tuple[int, Row]]:
    for row in (reader := csv.reader(lines, delimiter=separator, skipinitialspace=True)):
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _by_name(separator: str, rows: dict[int, Row], endpoint: Endpoint) -> Header | None:
    """Return the first row that names the inputs, if it can only be a header."""
    return next((header for header in _naming(separator, rows, endpoint) if not _may_be_data(header, rows)), None)


def _by_name_alone(separator: str, rows: dict[int, Row], endpoint: Endpoint) -> Header | None:
    """Return the first row that names the inputs, unless taking a row of data for it could pick the wrong column.

    With a numeric input it cannot: the cells below would be no numbers.
    """
    header = next(_naming(separator, rows, endpoint), None)
    has_numbers = any(given.dtype != STRING for given in endpoint.inputs.values())
    return replace(header, is_doubtful=not has_numbers) if header and (has_numbers or len(header.titles) == 1) else None


def _naming(separator: str, rows: dict[int, Row], endpoint: Endpoint) -> Iterator[Header]:
    titles = []
    for (line, row), (_, following) in pairwise([*rows.items(), (0, [])]):
        if columns := named_columns(row, following, endpoint):
            header = Header(separator, line, row, columns, is_by_name=True)
            if len(row) == 1 or any(row[1:]):
                yield header
            else:
                titles.append(header)  # A spreadsheet pads its title with empty cells.
    yield from titles


def _may_be_data(header: Header, rows: dict[int, Row]) -> bool:
    """Whether the line just above is as full, so that it may be a row of data with a cell that is an input's name."""
    return sum(map(bool, rows.get(header.line - 1, []))) >= sum(map(bool, header.titles))


def _by_width(separator: str, rows: dict[int, Row], endpoint: Endpoint) -> Header | None:
    """Return the last row above the numbers, if its columns fit the model's only input."""
    lines, width = list(rows), width_of(next(iter(endpoint.inputs.values()))) or 0
    if len(endpoint.inputs) > 1 or width < 2:
        return None
    first = next((i for i, line in enumerate(lines) if _count_numbers(rows[line]) >= width), None)
    if first is None:
        return None
    counts_up = [cell for cell in rows[lines[first]] if readings(cell)] == list(map(str, range(width)))
    at = first if counts_up and not (first and len(rows[lines[first - 1]]) >= width) else first - 1  # As pandas writes.
    if at < 0 or (at < first and _count_numbers(rows[lines[at]])):
        return None
    columns = unnamed_columns(rows[lines[at]], [rows[line] for line in lines[at + 1 :]], endpoint)
    return Header(separator, lines[at], rows[lines[at]], columns, is_by_name=False) if columns else None


def _count_numbers(row: Row) -> int:
    return sum(bool(readings(cell)) for cell in row)


def _misfit(tables: dict[str, dict[int, Row]], endpoint: Endpoint) -> Misfit:
    rows = [row for table in tables.values() for row in table.values()]
    if not rows:
        return Misfit("is empty")
    # A header has the most words, and splitting it at the wrong separator leaves one.
    titles = [cell for cell in max(rows, key=lambda row: sum(map(bool, row)) - _count_numbers(row)) if cell]
    if len(titles) == 1 and any(_count_numbers(row) > 1 for table in tables.values() for row in [*table.values()][:1]):
        return Misfit("has no header", "Put the names of the inputs in the first row")
    if any(map(is_undecoded, titles)):
        return Misfit("has a header that is not UTF-8 text", "Save the file as UTF-8")
    name = next((name for name, given in endpoint.inputs.items() if (width_of(given) or 0) > 1), None)
    cure = f"Name the columns of a vector {name}_0, {name}_1 and so on" if name else "Name a column after each input"
    if any(next(_naming(separator, table, endpoint), None) for separator, table in tables.items()):
        cure += "; if this row is a title, put a blank line below it"
    return Misfit(f"has the {'columns' if len(titles) > 1 else 'column'} {listing(titles)}", cure)
