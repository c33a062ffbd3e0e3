"""What a pass is, and what the passes of one run share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Protocol

from mprewrite.analysis.constants import Spread
from mprewrite.analysis.training.steps import Training
from mprewrite.edit.specializing import specialized_training
from mprewrite.ir.dtypes import HALF_FORMATS, HalfFormat
from mprewrite.ir.graph import Node, NodeKey
from mprewrite.ir.model import Model, Variable
from mprewrite.loss_scale import LossScale
from mprewrite.options import Options, chosen_loss_scale
from mprewrite.passes.training.step_state import Guard
from mprewrite.report import Finding, Report


@dataclass
class Context:
    model: Model
    options: Options
    report: Report = field(default_factory=Report)
    pins: Mapping[NodeKey, str] = field(default_factory=dict)  # Ops that running the model showed to need float32.
    overflows: Mapping[NodeKey, float] = field(default_factory=dict)  # Ops not run, but known to reach this.
    spreads: dict[str, Spread] = field(default_factory=dict)  # By checkpoint key; kept from one attempt to the next.
    born_half: set[NodeKey] = field(default_factory=set)  # Matmuls that master-weights widened for the time being.
    half_variables: list[Variable] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)

    @property
    def half(self) -> HalfFormat:
        return HALF_FORMATS[self.options.dtype]

    @cached_property
    def loss_scale(self) -> LossScale | None:
        return chosen_loss_scale(self.options)

    @cached_property
    def training(self) -> Training:
        """Found once, after the repairs, so that planning and scaling agree on which tensors are gradients."""
        return specialized_training(self.model)

    def note(self, stage: Pass, kind: str, subject: Node | str, detail: str) -> None:
        name = subject.origin if isinstance(subject, Node) else subject
        self.report.findings.append(Finding(stage.name, kind, name, detail))


class Pass(Protocol):
    name: ClassVar[str]

    def run(self, context: Context) -> bool:
        """Return whether the graphs were edited."""
