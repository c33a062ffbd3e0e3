"""Group the ops that stayed float32 by the rule that kept them, with the costliest first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mprewrite import ops
from mprewrite.ops.families import INPUT_AND_OUTPUT
from mprewrite.ops.schema import Tag
from mprewrite.outcome import Decision
from mprewrite.reasons import Rule
from mprewrite.wording import counted, percent

_IDLE = (
    ops.STORED
    | ops.PLACEHOLDERS
    | ops.VIEWS
    | ops.CALLERS
    | ops.CONTAINER_OPS
    | ops.SHAPE_READERS
    | ops.ASSIGNMENTS
    | ops.tagged(Tag.ALIAS, Tag.CHECK, Tag.INSPECTION, Tag.OLD_SAVER)
    | INPUT_AND_OUTPUT
)
_SAVED_GRADIENT = "__inference_internal_grad_fn"  # TensorFlow's name for a custom gradient, such as each swish saves.


def _is_idle(decision: Decision) -> bool:
    """Return whether the op computes nothing, or lies in a saved gradient, which no call of the model runs."""
    return decision.op in _IDLE or (decision.graph.startswith(_SAVED_GRADIENT) and not decision.is_matmul)


@dataclass(frozen=True)
class Kept:
    """The ops that one rule kept in float32, with the costliest first."""

    decisions: list[Decision]

    @property
    def work_share(self) -> float:
        return sum(decision.work_share for decision in self.decisions)

    @property
    def matmuls(self) -> int:
        return sum(decision.is_matmul for decision in self.decisions)

    @property
    def is_unrelated(self) -> bool:
        """Whether half was never in question for these ops, as for initializers."""
        return self.decisions[0].rule == Rule.UNRELATED.id and not (self.matmuls or self.work_share)

    def __str__(self) -> str:
        """Say how much was kept, and why. A reason may be specific to one node, so the line names that node."""
        first, others = self.decisions[0], len(self.decisions) - self.matmuls
        share = "under 1%" if self.work_share < 0.01 else percent(round(self.work_share, 6))
        work = f" ({share} of the work)" if self.work_share else ""
        if len(self.decisions) == 1:
            return f"{first.node}{work}: {first.reason}"
        amounts = {"matmul": self.matmuls, "other op" if self.matmuls else "op": others}
        amount = " and ".join(counted(count, noun) for noun, count in amounts.items() if count)
        return f"{amount}{work}, such as {first.node}: {first.reason}"


def kept_by_rule(decisions: Iterable[Decision], with_idle: bool = False) -> list[Kept]:
    """Group the ops that stayed float32. `with_idle` adds those that compute nothing, such as constants."""
    by_rule = defaultdict(list)
    for decision in sorted(decisions, key=lambda d: (-d.work_share, not d.is_matmul, _is_idle(d))):
        if decision.dtype == "float32" and (with_idle or not _is_idle(decision)):
            by_rule[decision.rule or decision.reason].append(decision)

    def rank(group: Kept) -> tuple[float, ...]:
        computing = sum(not _is_idle(decision) for decision in group.decisions)
        return -group.work_share, -group.matmuls, group.is_unrelated, -computing

    return sorted(map(Kept, by_rule.values()), key=rank)
