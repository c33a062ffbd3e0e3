"""Samples in CSV and TSV files, one example to a row."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from mprewrite.analysis.endpoints import Endpoint, Input
from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import FLOATS, STRING
from mprewrite.runtime.samples.columns import Row, width_of
from mprewrite.runtime.samples.fitting import fit
from mprewrite.runtime.samples.headers import Header, find_header
from mprewrite.runtime.samples.names import plain
from mprewrite.runtime.samples.numbers import decimal_marks, number
from mprewrite.runtime.samples.parts import Misfit, Part, Piece, Wanted, listing
from mprewrite.runtime.samples.text_files import checked_text, open_text
from mprewrite.wording import counted

_LINES_SEARCHED = 50
_LONGEST_CELL = 2**26
_TOTALS = ("total", "totals", "grandtotal", "sum")


class Table(Part):
    """A table with a header. Columns that feed no input are not looked at."""

    def __init__(self, file: Path) -> None:
        super().__init__(str(file))
        self._file = file
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self._settled: dict[Endpoint, tuple[Header, str | None]] = {}

    def pieces(self, wanted: Wanted) -> Iterator[Piece]:
        endpoint = wanted.endpoint
        if endpoint not in self._settled:
            header = self._header(endpoint)
            self._settled[endpoint] = header, self._decimal_mark(header, endpoint)
        header, mark = self._settled[endpoint]
        for line, row in self._examples(header):
            values = {n: self._values(header, n, given, mark, line, row) for n, given in endpoint.inputs.items()}
            try:
                yield fit(values, endpoint, is_example=True, is_flat=True)
            except Misfit as misfit:
                raise misfit.at(f" on line {line}") from None

    def _header(self, endpoint: Endpoint) -> Header:
        try:
            with open_text(self._file) as stream:
                header = find_header(list(islice(stream, _LINES_SEARCHED)), endpoint)
        except csv.Error as error:
            raise UsageError(f"{self.name} is no table ({error}). Save it as CSV.") from error
        for name, positions in header.columns.items() if not header.is_by_name else ():
            self.notes[f"feeds {name} from the columns {listing([header.titles[i] for i in positions])}"] = None
        if header.is_doubtful:
            self.notes[f"has its header on line {header.line}, and the rows above were left out"] = None
        return header

    def _examples(self, header: Header) -> Iterator[tuple[int, Row]]:
        """Yield the rows, without a last one that a spreadsheet has summed the others in."""
        for (line, row), following in pairwise(chain(self._rows(header), [(0, [])])):
            if not following[0] and len(row) > 1 and plain(next(filter(str.strip, row))) in _TOTALS:
                self.notes[f"has totals on line {line}, which were left out"] = None
            else:
                yield line, row

    def _rows(self, header: Header) -> Iterator[tuple[int, Row]]:
        """Yield the rows below the header with their line numbers, without blank ones and repeats of the header."""
        width = max(position for position, title in enumerate(header.titles) if title) + 1
        with open_text(self._file) as stream:
            lines = islice(stream, header.line, None)
            reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
            line = header.line + 1
            try:
                for row in reader:
                    if "".join(row).strip() and (width == 1 or [cell.strip() for cell in row] != header.titles):
                        if len(row) < width or "".join(row[len(header.titles) :]).strip():
                            cure = f"Drop the line, or put quotes round each cell that holds {header.separator!r}"
                            fault = f"does not have the header's {counted(width, 'cell')}, but {len(row)}"
                            raise UsageError(f"Line {line} of {self.name} {fault}. {cure}.")
                        # Most programs write TSV without quoting, so two stray quotes can join the lines between.
                        if header.separator == "\t" and header.line + reader.line_num > line:
                            if any("\t" in cell for cell in row):
                                raise csv.Error("a quote joins several rows")
                            self.notes["has quoted cells that span several lines, each of which is one value"] = None
                        yield line, row
                    line = header.line + reader.line_num + 1
            except csv.Error as error:
                cure = "Put quotes round each cell that holds one, and double those inside"
                raise UsageError(f"Cannot read line {line} of {self.name}: {error}. {cure}.") from error

    def _decimal_mark(self, header: Header, endpoint: Endpoint) -> str | None:
        """Return the mark that the table's numbers prove, or else the one that goes without saying. None if neither."""
        numeric = {name: given for name, given in endpoint.inputs.items() if given.dtype != STRING}
        lists = {
            n for n, given in numeric.items() if len(header.columns[n]) == 1 and given.shape and width_of(given) != 1
        }
        used = [i for name in numeric if name not in lists for i in header.columns[name]]
        has_commas = False

        def cells() -> Iterator[str]:
            nonlocal has_commas
            for _, row in self._rows(header) if used else ():
                joined = "".join(row[i] for i in used)
                has_commas |= "," in joined
                yield from (row[i] for i in used) if "." in joined or "," in joined else ()

        marks = decimal_marks(cells())
        if not marks and not has_commas and header.separator != ";":
            return "."
        return marks.pop() if len(marks) == 1 else None

    def _values(self, header: Header, name: str, given: Input, mark: str | None, line: int, row: Row) -> Any:
        cells = [row[position] for position in header.columns[name]]
        if given.dtype == STRING:
            return [checked_text(cell.strip(), f"Line {line} of {self.name}") for cell in cells]
        if len(cells) == 1 and cells[0].lstrip().startswith("["):
            with suppress(ValueError, RecursionError):
                return json.loads(cells[0])
            cells = re.findall(r"[^][,\s]+", cells[0])  # As NumPy prints an array.
            mark = "."
        elif len(cells) == 1 and given.shape is not None and width_of(given) != 1:
            cells = _listed(cells[0], given)
            if len(cells) == 1 and "," in cells[0] and width_of(given) is None:
                cure = "Put a list in brackets, and write a number with a point"
                raise UsageError(f"On line {line} of {self.name}, {cells[0][:40]!r} may be a number or a list. {cure}.")
        kind = float if given.dtype in FLOATS else int
        if mark == "." and "_" not in "".join(cells):
            with suppress(ValueError):  # Most tables are plain, and this is many times faster.
                return list(map(kind, cells))
        values = []
        for i, cell in enumerate(cells):
            try:
                exact = number(cell, mark)
            except ValueError as error:
                title = header.titles[header.columns[name][min(i, len(header.columns[name]) - 1)]]
                checked_text(cell, f"Line {line} of {self.name}")
                raise UsageError(f"On line {line} of {self.name}, {title} {error}.") from None
            values.append(kind(exact) if exact.is_finite() and exact == exact.to_integral_value() else float(exact))
        return values


def _listed(cell: str, given: Input) -> list[str]:
    """Return the items of a list that has no brackets. Commas part them, unless they could be decimal commas."""
    by_commas, by_spaces = cell.replace(",", " ").split(), [item.rstrip(",") for item in cell.split()]
    are_separators = given.dtype not in FLOATS or "." in cell or len(by_commas) == width_of(given)
    return (by_commas if are_separators else by_spaces) or [cell]
