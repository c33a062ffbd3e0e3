"""What a rewrite did and why. docs/report.md describes the JSON form."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import msgspec

from mprewrite.errors import UsageError
from mprewrite.outcome import VERDICTS, Decision, Finding, Outcome, Range, TunedForm, headline
from mprewrite.summary import short_summary

__all__ = ["VERDICTS", "Decision", "Finding", "Range", "Report", "TunedForm", "headline", "json_line"]

FORMAT_VERSION = 1
_NOT_STORED = ("dumps", "left_out")
_ONLY_IF_TIMED = ("candidates", "speedup")


@dataclass(repr=False)
class Report(Outcome):
    """The outcome of one rewrite: its verdict, its figures, each op's precision, and what the passes found."""

    def __str__(self) -> str:
        return short_summary(self)

    def __repr__(self) -> str:
        return f"<Report of {self.source or 'a graph'}: {self.dtype}, {self.verdict}>"

    def to_json(self) -> str:
        """Return the content of mprewrite-report.json."""
        absent = (*_NOT_STORED, *(name for name in _ONLY_IF_TIMED if getattr(self, name) in (None, [])))
        stored = {name: value for name, value in _as_dict(self).items() if name not in absent}
        return json_line({"format_version": FORMAT_VERSION, **stored})

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read a stored report. Fields that it lacks get their defaults, and those of later releases are left out."""
        try:
            content = json.loads(text)
            if content["format_version"] > FORMAT_VERSION:
                raise UsageError(f"The report has format version {content['format_version']}. Upgrade mprewrite.")
            errors = {name: math.inf if error is None else error for name, error in content["errors"].items()}
            return msgspec.convert(content | {"errors": errors}, cls)
        except (ValueError, KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise UsageError(f"This is not a whole mprewrite-report.json ({error!r}).") from error


def json_line(content: dict[str, Any]) -> str:
    """Return one line of strict JSON. The content may hold dataclasses and NumPy's numbers."""
    text = json.dumps(content, default=lambda value: _as_dict(value) if is_dataclass(value) else value.item())
    return json.dumps(json.loads(text, parse_constant=lambda _: None)) + "\n"  # NaN and infinity become null.


def _as_dict(instance: Any) -> dict[str, Any]:
    return {item.name: getattr(instance, item.name) for item in fields(instance)}
