"""What a pass is, and what the passes of one run share."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Protocol

from mprewrite.analysis.analyses import Analyses
from mprewrite.ir.dtypes import HalfFormat, half_format
from mprewrite.ir.graph import Node, NodeKey
from mprewrite.ir.model import Model
from mprewrite.loss_scale import LossScale
from mprewrite.options import Options, chosen_loss_scale
from mprewrite.passes.precision.plan import Plan
from mprewrite.passes.training.step_state import StepState
from mprewrite.report import Finding, Report
from mprewrite.targets.target import Target


def chosen_target(options: Options) -> Target:
    return Target(half_format(options.dtype), is_gpu_only=options.target == "gpu")


@dataclass
class Context:
    """One model on its way through the passes, with the report of what they did to it."""

    model: Model
    options: Options
    report: Report = field(default_factory=Report)
    plan: Plan = field(default_factory=Plan)  # Empty during the repairs.
    born_half: set[NodeKey] = field(default_factory=set)  # Matmuls that a repair widened for the time being.
    born_float32: set[NodeKey] = field(default_factory=set)  # Ops that a mixed input had in float32, and that stay so.
    steps: list[StepState] = field(default_factory=list)  # From loss-scale, for the two passes after it.
    is_simplified: bool = False
    is_respelled: bool = False  # Whether dataset loops or pipelines were edited, which alone changes no result.
    analyses: Analyses = field(init=False)

    def __post_init__(self) -> None:
        self.drop_analyses()

    def drop_analyses(self) -> None:
        """Forget what is known of the model. The pipeline does this after each pass that edits."""
        self.analyses = Analyses(self.model)

    @property
    def half(self) -> HalfFormat:
        return half_format(self.options.dtype)

    @cached_property
    def loss_scale(self) -> LossScale | None:
        return chosen_loss_scale(self.options)

    def note(self, stage: Pass, kind: str, subject: Node | str, detail: str) -> None:
        """Add a finding to the report."""
        name = subject.origin if isinstance(subject, Node) else subject
        self.report.findings.append(Finding(stage.name, kind, name, detail))


class Pass(Protocol):
    """One named edit of a model. The name is what --skip and --dump-after take."""

    name: ClassVar[str]

    def run(self, context: Context) -> bool:
        """Edit the model, and return whether anything changed."""
