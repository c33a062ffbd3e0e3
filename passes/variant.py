"""A variant: the reference, respelled as one recipe says and still float32. Plans are made for it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from mprewrite.analysis.numerics.hazards import Hazard, find_hazards
from mprewrite.analysis.numerics.statistics import Statistics
from mprewrite.analysis.training.steps import Training
from mprewrite.ir.graph import Node, NodeKey
from mprewrite.ir.model import Variable
from mprewrite.passes.context import Context
from mprewrite.passes.precision.plan import Evidence, Plan
from mprewrite.passes.precision.shrinking import Fit
from mprewrite.passes.precision.weights import KnownStatistics, variable_statistics


class Variant:
    """A respelled model and what is known of it. Nothing edits it while plans are made, so that stays true."""

    def __init__(self, context: Context, known_statistics: KnownStatistics) -> None:
        self.context, self.model, self.analyses = context, context.model, context.analyses
        self.recipe, self.target = context.recipe, context.recipe.target
        self.latest_plan: tuple[Evidence, Plan] | None = None
        self.fits: dict[Variable | Node, Fit] = {}  # How well half holds each weight that a plan has read.
        self._known_statistics = known_statistics
        self._hazards: dict[object, list[Hazard]] = {}
        # Nodes keep the numbers that they had in the variant that this one was made from.
        last = max((node.serial for node in self.model.nodes()), default=0)
        for serial, node in enumerate((node for node in self.model.nodes() if not node.serial), last + 1):
            node.serial = serial

    @property
    def training(self) -> Training:
        return self.analyses.training

    @property
    def is_arithmetic_slow_in_half(self) -> bool:
        """Whether element-wise ops lose time in half. Only in serving does oneDNN fuse them into matmuls."""
        return self.target.widens_to_compute and self.training.trains

    @cached_property
    def _statistics(self) -> dict[Variable, Statistics]:
        return variable_statistics(self.model, self.analyses.use, self._known_statistics)

    def hazards(self, sizes: Mapping[NodeKey, float]) -> list[Hazard]:
        """Return the tensors that half would harm. Most plans of one variant share the answer, so it is kept."""
        question = frozenset(sizes.items())
        if question not in self._hazards:
            self._hazards[question] = find_hazards(self.training, self.target.half, self._statistics, sizes)
        return self._hazards[question]
