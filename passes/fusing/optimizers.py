"""The fused update ops of TensorFlow, and how to tell from an update's formulas that they compute it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from mprewrite.idioms.polynomials import Polynomial, term
from mprewrite.ir.graph import Value
from mprewrite.passes.fusing.update_formulas import GRADIENT, READ, ROOT, WEIGHT, OptimizerSlot, UpdateFormulas

_ONE, _ZERO = term(), term(0)
_ROUNDING = 2e-7
_SHARE_ROUNDING = 1e-4  # The ops take 1 - decay in float32, which is off by 1.3e-5 for a decay of 0.999.


class Call:
    """An op to be written. An operand is a tensor, a formula for a scalar or the gradient, or another op's result."""

    def __init__(self, op: str, *operands: Value | Polynomial | Call, **attrs: Any) -> None:
        self.op, self.operands, self.attrs = op, operands, attrs


@dataclass(frozen=True)
class Fused:
    """The writes that take an update's place, in order."""

    kind: str  # What reports call it.
    writes: tuple[Call, ...]
    has_rate: bool = True  # Whether they do the work of a multiplication by the rate too.


def fused_forms(update: UpdateFormulas) -> Iterator[Fused]:
    """Yield the ops that change the weight and its slots as the update does."""
    match update.slots:
        case []:
            yield from _descent(update)
        case [slot]:
            yield from _momentum(update, slot)
            yield from _plain_rmsprop(update, slot)
        case [_, _]:
            for first, second in permutations(update.slots):
                yield from _adam(update, first, second)
                yield from _rmsprop(update, first, second)


def _descend(handle: Value, rate: Polynomial, direction: Polynomial | Call) -> Call:
    return Call("ResourceApplyGradientDescent", handle, rate, direction)


def _is_a_rate(scalar: Polynomial) -> bool:
    return bool(scalar.unknowns) or abs(scalar.coefficient()) not in (0, 1)


def _descent(update: UpdateFormulas) -> Iterator[Fused]:
    """weight -= rate * gradient, or rate * weight."""
    if (step := update.coefficients(update.change, WEIGHT)) and _is_a_rate(step[0]):
        yield Fused("weight decay", (_descend(update.handle, -step[0], Call(READ, update.handle)),))
    if (step := update.coefficients(update.change, GRADIENT)) and _is_a_rate(step[0]):
        yield Fused("SGD update", (_descend(update.handle, -step[0], GRADIENT),))


def _momentum(update: UpdateFormulas, velocity: OptimizerSlot) -> Iterator[Fused]:
    """velocity = momentum * velocity + push * gradient, with the rate either in the push or in the weight's change."""
    if not (found := update.coefficients(velocity.formula, velocity.old, GRADIENT)):
        return
    (momentum, push), factors = found, update.coefficients(update.change, velocity.new, GRADIENT)
    for is_nesterov, step in ((False, velocity.new), (True, momentum * velocity.new + push * GRADIENT)):
        if update.change.is_close(step, _ROUNDING):
            op, rate = "ResourceApplyKerasMomentum", -push
        elif factors and push.is_close(_ONE, 0) and update.change.is_close(step * factors[is_nesterov], _ROUNDING):
            op, rate = "ResourceApplyMomentum", -factors[is_nesterov]
        else:
            continue
        write = Call(op, update.handle, velocity.handle, rate, GRADIENT, momentum, use_nesterov=is_nesterov)
        yield Fused("momentum update", (write,), _is_a_rate(rate))


def _adam(update: UpdateFormulas, mean: OptimizerSlot, square: OptimizerSlot) -> Iterator[Fused]:
    """weight -= rate * mean / (sqrt(square / correction) + epsilon), of two moving averages."""
    first, second = _decay(update, mean, GRADIENT), _decay(update, square, GRADIENT * GRADIENT)
    step = update.coefficients(update.change, mean.new * term(divisor=-1))
    divisor = update.coefficients(update.divided_by, ROOT, _ONE)
    factor = update.coefficients(update.radicand, square.new)
    correction = factor[0].inverse() if factor else None
    if first and second and step and divisor and correction and divisor[0].is_close(_ONE, 0):
        if any(power < 0 for powers in correction.terms for _, power in powers):  # The square's factor may be 0.
            return
        rate, epsilon = (
            each if correction.is_close(_ONE, 0) else Call("Mul", each, Call("Sqrt", correction))
            for each in (-step[0], divisor[1])
        )
        # With both powers of the decays at 0, the op takes the rate as it is given.
        scalars = (_ZERO, _ZERO, rate, first, second, epsilon)
        write = Call("ResourceApplyAdam", update.handle, mean.handle, square.handle, *scalars, GRADIENT)
        yield Fused("Adam update", (write,))


def _rmsprop(update: UpdateFormulas, square: OptimizerSlot, velocity: OptimizerSlot) -> Iterator[Fused]:
    """velocity = momentum * velocity + rate * gradient / sqrt(square + epsilon), and weight -= velocity."""
    parts = update.coefficients(velocity.formula, velocity.old, GRADIENT * term(root=-1))
    if parts and (found := _root_mean_square(update, square)) and update.change.is_close(-velocity.new, 0):
        (momentum, rate), (decay, epsilon) = parts, found
        handles = (update.handle, square.handle, velocity.handle)
        yield Fused(
            "RMSprop update", (Call("ResourceApplyRMSProp", *handles, rate, decay, momentum, epsilon, GRADIENT),)
        )


def _plain_rmsprop(update: UpdateFormulas, square: OptimizerSlot) -> Iterator[Fused]:
    """weight -= rate * gradient / sqrt(square + epsilon). TensorFlow's op for it would need a velocity to write."""
    step = update.coefficients(update.change, GRADIENT * term(root=-1))
    if step and (found := _root_mean_square(update, square)):
        (decay, epsilon), read = found, Call(READ, square.handle)
        average = _descend(square.handle, _ONE - decay, Call("Sub", read, Call("Square", GRADIENT)))
        direction = Call("Mul", GRADIENT, Call("Rsqrt", Call("AddV2", read, epsilon)))
        yield Fused("RMSprop update", (average, _descend(update.handle, -step[0], direction)))


def _root_mean_square(update: UpdateFormulas, square: OptimizerSlot) -> tuple[Polynomial, Polynomial] | None:
    """Return the decay and epsilon, if the update's root is that of a moving average of squares plus epsilon."""
    decay = _decay(update, square, GRADIENT * GRADIENT)
    parts = update.coefficients(update.radicand, square.new, _ONE)
    return (decay, parts[1]) if decay and parts and parts[0].is_close(_ONE, 0) else None


def _decay(update: UpdateFormulas, slot: OptimizerSlot, averaged: Polynomial) -> Polynomial | None:
    """Return the constant decay, if the slot becomes decay * slot + (1 - decay) * averaged."""
    match update.coefficients(slot.formula, slot.old, averaged):
        case [decay, share] if not decay.unknowns | share.unknowns:
            taken = 1 - float(np.float32(decay.coefficient()))
            return decay if math.isclose(taken, share.coefficient(), rel_tol=_SHARE_ROUNDING) else None
    return None
