"""The analyses that most passes need, each made once for as long as the model stays as it is."""

from __future__ import annotations

from functools import cached_property

from mprewrite.analysis.flow import Flow
from mprewrite.analysis.training.steps import Training
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.ir.model import Model


class Analyses:
    """Makes each analysis when it is first asked for. After an edit to the model, use a new one of these."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.model)

    @cached_property
    def use(self) -> VariableUse:
        return VariableUse(self.flow)

    @cached_property
    def training(self) -> Training:
        return Training(self.flow, self.use)
