"""Word the passes' errors and findings for a live function, whose user gives options and has no command line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from mprewrite.errors import MprewriteError
from mprewrite.flags import naming_options
from mprewrite.options import Options
from mprewrite.report import Report


@contextmanager
def errors_naming_options(options: Options) -> Iterator[None]:
    try:
        yield
    except MprewriteError as error:
        text = str(error).replace("--dry-run ", "")  # A live function writes nothing as it is.
        error.args = (naming_options(text, options), *error.args[1:])
        raise


def name_options(report: Report, options: Options) -> None:
    """Replace the flags in a report's findings and reasons."""
    worded = cache(partial(naming_options, options=options))
    report.findings = [replace(f, subject=worded(f.subject), detail=worded(f.detail)) for f in report.findings]
    report.decisions = [replace(each, reason=worded(each.reason)) for each in report.decisions]
