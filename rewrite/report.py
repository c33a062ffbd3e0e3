"""What a rewrite did and why. docs/report.md describes the JSON form."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field, fields
from typing import Any

from mprewrite.errors import UsageError

FORMAT_VERSION = 1
VERDICTS = ("not checked", "probed", "verified")  # From the weakest.
# So that a stored report without them is written back unchanged.
_WRITTEN_IF_SET = ("device", "given_up_share", "signatures")


@dataclass(frozen=True)
class Decision:
    """The precision of one op that was float32."""

    graph: str
    node: str
    op: str
    dtype: str
    reason: str
    is_matmul: bool = False
    rule: str = ""  # The reason's stable id. Empty in a report that was written without ids.
    work_share: float = 0.0  # Its part of the model's work, if it is a heavy op that stayed float32.


@dataclass(frozen=True)
class Finding:
    """Something that a pass changed or noticed, or a warning."""

    stage: str
    kind: str
    subject: str
    detail: str


@dataclass(frozen=True)
class Range:
    """The largest magnitude that an op's output reached in float32."""

    graph: str
    node: str
    op: str
    largest: float


@dataclass
class Report:
    """The outcome of one rewrite: its verdict, its figures, each op's precision, and what the passes found."""

    version: str = ""
    source: str = ""
    source_format: str = ""
    dtype: str = "float16"
    changed: bool = False
    verdict: str = "not checked"
    verdict_detail: str = ""
    device: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    matmuls: int = 0
    half_matmuls: int = 0
    half_work_share: float = 0.0
    given_up_share: float = 0.0
    casts: int = 0
    half_weights: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    decisions: list[Decision] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    ranges: list[Range] = field(default_factory=list)
    dumps: dict[str, str] = field(default_factory=dict)
    signatures: dict[str, str] = field(default_factory=dict)  # The verdict on each one that the rewrite changed.
    left_out: list[str] = field(default_factory=list)  # What lay in the model's folder, and was not copied.

    def weaker_than(self, verdict: str) -> dict[str, str]:
        """Return the changed signatures whose own verdict is weaker than this one, with their verdicts."""
        return {name: own for name, own in self.signatures.items() if VERDICTS.index(own) < VERDICTS.index(verdict)}

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        content["errors"] = {name: error if math.isfinite(error) else None for name, error in self.errors.items()}
        content["decisions"] = [
            {k: v for k, v in vars(d).items() if v or k not in ("rule", "work_share")} for d in self.decisions
        ]
        for name in ("dumps", "left_out", *(name for name in _WRITTEN_IF_SET if not content[name])):
            del content[name]
        return json.dumps(content, default=vars, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        try:
            content = json.loads(text)
            if content["format_version"] > FORMAT_VERSION:
                raise UsageError(f"The report has format version {content['format_version']}. Upgrade mprewrite.")
            report: Report = _build(cls, content)
            report.errors = {name: math.inf if error is None else error for name, error in report.errors.items()}
            for name, kind in (("decisions", Decision), ("findings", Finding), ("ranges", Range)):
                setattr(report, name, [_build(kind, item) for item in getattr(report, name)])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"This is not a whole mprewrite-report.json ({error!r}).") from error
        return report


def _build(kind: Any, content: dict[str, Any]) -> Any:
    return kind(**{item.name: content[item.name] for item in fields(kind) if item.name in content})
