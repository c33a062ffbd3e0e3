"""Norms that take their statistics from their input: layer, group, instance and RMS norms."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from mprewrite.idioms.formulas import MEAN, MEAN_SQUARE, VARIANCE, Formulas, X, exponent_of, formulas_around
from mprewrite.idioms.polynomials import Polynomial, term
from mprewrite.idioms.view import Kind, Step, V, View


@dataclass(frozen=True)
class Product(Generic[V]):
    """A number times powers of tensors."""

    number: float
    factors: tuple[tuple[V, int], ...]


@dataclass(frozen=True)
class Norm(Generic[V]):
    """`end` is `d / sqrt(mean(d**2) + epsilon) * gain + offset`, where d is x, less its mean if `is_centered`."""

    x: V
    end: V
    axes: tuple[int, ...]  # Sorted, and counted from the end if the rank is known.
    is_centered: bool
    epsilon: float
    gain: tuple[Product[V], ...]  # A sum, as the offset is.
    offset: tuple[Product[V], ...]
    inner: tuple[V, ...]  # The tensors from after x up to the end.


def norms_at(view: View[V], root: Step[V], is_shared: bool = False) -> Iterator[Norm[V]]:
    """Yield the norms around a square root or its inverse: centered ones first, and of those the shortest first.

    With `is_shared`, other ops may read their inner tensors.
    """
    if exponent_of(view, root, root.result) not in (0.5, -0.5):
        return
    for formulas in formulas_around(view, root):
        under_root = formulas.argument
        factor, epsilon = under_root.coefficient(mean_square=1), under_root.coefficient()
        is_centered = "mean" in under_root.unknowns
        spread, deviation = (VARIANCE, X - MEAN) if is_centered else (MEAN_SQUARE, X)
        expected = spread * term(factor) + term(epsilon)
        if not (factor > 0 and epsilon >= 0 and under_root.is_close(expected, formulas.tolerance)):
            continue
        for end, formula in formulas.ends():
            gain, offset = formula.factor_of(x=1, f=-1), formula.factor_of(x=0, f=0)
            if not gain.terms or not (gain.unknowns | offset.unknowns) <= set(formulas.others.values()):
                continue
            normalized = deviation * term(f=-1) * gain + offset
            if formula.is_close(normalized, formulas.tolerance) and formulas.is_replaceable(end, is_shared):
                parts = _products(gain * term(factor**-0.5), formulas), _products(offset, formulas)
                inner = tuple(formulas.steps_to(end))
                yield Norm(formulas.root, end, formulas.axes, is_centered, epsilon / factor, *parts, inner)


def _products(total: Polynomial, formulas: Formulas[V]) -> tuple[Product[V], ...]:
    tensors = {name: value for value, name in formulas.others.items()}
    return tuple(
        Product(
            1.0 if math.isclose(number, 1, rel_tol=formulas.tolerance) else number,
            tuple((tensors[name], power) for name, power in key),
        )
        for key, number in total.terms.items()
    )


def is_divided_by_a_root(view: View[V], value: V) -> bool:
    """Return whether a tensor is divided by a square root that varies from run to run, as every norm's result is."""
    return -0.5 in _exponents(view, value, depth=4)


def _exponents(view: View[V], value: V, depth: int) -> list[float]:
    """Return the powers to which the varying factors of a product are raised."""
    if view.constant(value) is not None:
        return []
    if not depth or not (step := view.producer(value)):
        return [1]
    powers: list[float] = {Kind.COPY: [1.0], Kind.MULTIPLY: [1.0, 1.0], Kind.DIVIDE: [1.0, -1.0]}.get(step.kind, [])
    if step.kind is Kind.POWER:
        powers = [exponent_of(view, step, value) or 0]
    pairs = zip(step.operands, powers, strict=False)
    return [power * inner for operand, power in pairs for inner in _exponents(view, operand, depth - 1)] or [1]
