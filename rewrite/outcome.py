"""The content of a report, apart from its forms as JSON and as text."""

from __future__ import annotations

from dataclasses import dataclass, field

from mprewrite.wording import percent

VERDICTS = ("not checked", "probed", "verified")  # From the weakest.
_LITTLE_WORK = 0.5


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


@dataclass(frozen=True)
class TunedForm:
    """One form of the model that --tune tried. A figure is None if it was not measured."""

    flags: list[str]  # With the same samples, they give this form without --tune.
    verdict: str
    error: float | None = None
    half_work_share: float = 0.0
    milliseconds: float | None = None
    chosen: bool = False


@dataclass
class Outcome:
    """The fields of a `Report`: the verdict, the figures, each op's precision, and what the passes found."""

    version: str = ""
    source: str = ""
    source_format: str = ""
    dtype: str = "float16"
    changed: bool = False
    verdict: str = "not checked"
    verdict_detail: str = ""
    device: str = ""
    advice: str = ""  # What would be faster on that device.
    errors: dict[str, float] = field(default_factory=dict)
    matmuls: int = 0
    half_matmuls: int = 0
    half_work_share: float = 0.0
    compiled_work_share: float = 0.0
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
    candidates: list[TunedForm] = field(default_factory=list)
    speedup: float | None = None  # The input's time over the result's, if they were timed.

    def weaker_than(self, verdict: str) -> dict[str, str]:
        """Return the changed signatures whose own verdict is weaker than this one, with their verdicts."""
        return {name: own for name, own in self.signatures.items() if VERDICTS.index(own) < VERDICTS.index(verdict)}


def headline(report: Outcome) -> tuple[str, bool]:
    """Return the verdict in a few words, and whether they add a reservation: a weaker signature, or little in half."""
    text = unqualified = report.verdict.capitalize()
    if report.weaker_than(report.verdict):
        text += " in part"
    if report.dtype != "float32" and report.half_work_share < _LITTLE_WORK:
        share = f"only {percent(report.half_work_share)}" if report.half_work_share else "none"
        text += f", {'and' if report.verdict == 'not checked' else 'but'} {share} of the work is in half"
    return text, text != unqualified
