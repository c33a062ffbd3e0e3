"""Build the rule by which a dynamic loss scale changes from one step to the next."""

from __future__ import annotations

from typing import NamedTuple

from mprewrite.edit.builder import Builder
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Value
from mprewrite.loss_scale import LossScale

_LOWEST = 2.0**-48  # It brings the largest gradient that the finite check accepts, 2^64, within half's range.
_HIGHEST_FOR_AN_UPDATE = 2.0**32  # A gradient that vanishes even at this scale is taken to be zero.


class Signals(NamedTuple):
    """The flags that a dynamic scale follows. One is None if the step has no use for it."""

    gradients_are_finite: Value
    updates_are_finite: Value | None = None
    loss_is_finite: Value | None = None
    gradients_are_faint: Value | None = None


def next_scale(builder: Builder, scale: Value, is_due: Value, signals: Signals, rule: LossScale) -> Value:
    """Return the scale for the next step. `is_due` says whether enough good steps have passed to double it."""

    def number(content: float) -> Value:
        return builder.constant(content, FLOAT32)

    doubled = builder.value("Mul", scale, number(2))
    grows = builder.value("LogicalAnd", is_due, builder.value("IsFinite", doubled))
    higher = builder.value("Select", grows, doubled, scale)
    if signals.updates_are_finite is not None:
        # Finite gradients spoil an update by vanishing, which a lower scale would make worse.
        retry = builder.value("Select", builder.value("Less", scale, number(_HIGHEST_FOR_AN_UPDATE)), doubled, scale)
        higher = builder.value("Select", signals.updates_are_finite, higher, retry)
    if signals.gradients_are_faint is not None:
        # From 1 on, halving finds the right scale in a few steps, where the usual growth would take thousands.
        restarted = builder.value("Maximum", higher, number(rule.initial_scale))
        risen = builder.value("Select", builder.value("Less", scale, number(1)), doubled, restarted)
        rises = builder.value("LogicalAnd", signals.gradients_are_faint, builder.value("LessEqual", scale, number(1)))
        higher = builder.value("Select", rises, risen, higher)
    floor = number(rule.min_scale or _LOWEST)
    if signals.loss_is_finite is not None:
        floor = builder.value("Select", signals.loss_is_finite, floor, builder.value("Minimum", scale, number(1)))
    lower = builder.value("Maximum", builder.value("Mul", scale, number(0.5)), floor)
    return builder.value("Select", signals.gradients_are_finite, higher, lower)
