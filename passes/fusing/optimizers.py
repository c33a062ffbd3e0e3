"""The fused update ops of TensorFlow, and how to tell from an update's formulas that one of them computes it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import numpy as np

from mprewrite.idioms.polynomials import Polynomial, term
from mprewrite.passes.fusing.update_formulas import GRADIENT, ROOT, Slot, UpdateFormulas

_ONE, _ZERO = term(), term(0)
_ROUNDING = 2e-7
_SHARE_ROUNDING = 1e-4  # The ops take 1 - decay in float32, which is off by 1.3e-5 for a decay of 0.999.


@dataclass(frozen=True)
class OverRoot:
    """A scalar that is to be divided by the square root of another."""

    scalar: Polynomial
    radicand: Polynomial


@dataclass(frozen=True)
class Fused:
    """One op's operands after the weight. They are slots, scalars and the gradient, in the op's order."""

    kind: str  # What reports call it.
    op: str
    operands: tuple[Slot | Polynomial | OverRoot, ...]
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def has_rate(self) -> bool:
        """Whether its first scalar is other than 1 or -1, so that the op does a multiplication's work too."""
        rate = next(each for each in self.operands if not isinstance(each, Slot))
        return isinstance(rate, OverRoot) or _is_a_rate(rate)


def fused_forms(update: UpdateFormulas, change: Polynomial) -> Iterator[Fused]:
    """Yield the ops that change the weight by this much, and its slots as the update does."""
    match update.slots:
        case []:
            yield from _descent(update, change)
        case [velocity]:
            yield from _momentum(update, change, velocity)
        case [_, _]:
            for first, second in permutations(update.slots):
                yield from _adam(update, change, first, second)
                yield from _rmsprop(update, change, first, second)


def _is_a_rate(scalar: Polynomial) -> bool:
    return bool(scalar.unknowns) or abs(scalar.coefficient()) not in (0, 1)


def _descent(update: UpdateFormulas, change: Polynomial) -> Iterator[Fused]:
    """weight -= rate * gradient"""
    match update.coefficients(change, GRADIENT):
        case [step] if _is_a_rate(step):
            yield Fused("SGD update", "ResourceApplyGradientDescent", (-step, GRADIENT))


def _momentum(update: UpdateFormulas, change: Polynomial, velocity: Slot) -> Iterator[Fused]:
    """velocity = momentum * velocity + push * gradient, with the rate either in the push or in the weight's change."""
    if not (found := update.coefficients(velocity.formula, velocity.old, GRADIENT)):
        return
    momentum, push = found
    for is_nesterov, step in ((False, velocity.new), (True, momentum * velocity.new + push * GRADIENT)):
        attrs = {"use_nesterov": is_nesterov}
        if change.is_close(step, _ROUNDING):
            yield Fused("momentum update", "ResourceApplyKerasMomentum", (velocity, -push, GRADIENT, momentum), attrs)
        factors = update.coefficients(change, velocity.new, GRADIENT)
        if factors and push.is_close(_ONE, 0) and change.is_close(step * factors[is_nesterov], _ROUNDING):
            operands = (velocity, -factors[is_nesterov], GRADIENT, momentum)
            yield Fused("momentum update", "ResourceApplyMomentum", operands, attrs)


def _adam(update: UpdateFormulas, change: Polynomial, mean: Slot, square: Slot) -> Iterator[Fused]:
    """weight -= rate * mean / (sqrt(correction * square) + epsilon), of two moving averages."""
    first, second = _decay(update, mean, GRADIENT), _decay(update, square, GRADIENT * GRADIENT)
    step = update.coefficients(change, mean.new * term(divisor=-1))
    divisor, radicand = (
        update.coefficients(update.divided_by, ROOT, _ONE),
        update.coefficients(update.radicand, square.new),
    )
    if first and second and step and divisor and radicand and divisor[0].is_close(_ONE, 0):
        rate, epsilon = OverRoot(-step[0], radicand[0]), OverRoot(divisor[1], radicand[0])
        # With both powers at 0, the op leaves the rate as it is given.
        operands = (mean, square, _ZERO, _ZERO, rate, first, second, epsilon, GRADIENT)
        yield Fused("Adam update", "ResourceApplyAdam", operands)


def _rmsprop(update: UpdateFormulas, change: Polynomial, square: Slot, velocity: Slot) -> Iterator[Fused]:
    """velocity = momentum * velocity + rate * gradient / sqrt(square + epsilon), and weight -= velocity."""
    decay = _decay(update, square, GRADIENT * GRADIENT)
    parts = update.coefficients(velocity.formula, velocity.old, GRADIENT * term(root=-1))
    radicand = update.coefficients(update.radicand, square.new, _ONE)
    if decay and parts and radicand and radicand[0].is_close(_ONE, 0) and change.is_close(-velocity.new, 0):
        operands = (square, velocity, parts[1], decay, parts[0], radicand[1], GRADIENT)
        yield Fused("RMSprop update", "ResourceApplyRMSProp", operands)


def _decay(update: UpdateFormulas, slot: Slot, averaged: Polynomial) -> Polynomial | None:
    """Return the constant decay, if the slot becomes decay * slot + (1 - decay) * averaged."""
    match update.coefficients(slot.formula, slot.old, averaged):
        case [decay, share] if not decay.unknowns | share.unknowns:
            taken = 1 - float(np.float32(decay.coefficient()))
            return decay if math.isclose(taken, share.coefficient(), rel_tol=_SHARE_ROUNDING) else None
    return None
