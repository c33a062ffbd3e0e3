"""GELU, which is x / 2 * (1 + erf(x / sqrt(2))), or nearly x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from mprewrite.idioms.formulas import F, X, formulas_around
from mprewrite.idioms.polynomials import term
from mprewrite.idioms.view import Kind, Step, V, View

ERF_SLOPE, TANH_SLOPE, CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715
ROUGHLY = 0.02  # Covers constants that were written to three digits, or rounded to bfloat16.
_MOST_STRETCH = 2.5  # Room for a GELU's own constants, which may have been folded into the layers around it.


@dataclass(frozen=True)
class Gelu(Generic[V]):
    """`end` is `scale * GELU(stretch * x)`."""

    x: V
    end: V
    call: V  # The result of its Erf, Erfc, Tanh or sigmoid.
    stretch: float
    scale: float
    cubic: float  # The tanh form's coefficient as the graph has it, which is roughly CUBIC. 0 for the exact form.
    tolerance: float  # How far its constants may have been rounded.
    inner: tuple[V, ...]  # The tensors from after x up to the end.

    @property
    def sigmoid_terms(self) -> tuple[float, float]:
        """The a and b with which the tanh form is `x * sigmoid(a * x + b * x**3)`."""
        linear = 2 * TANH_SLOPE * self.stretch
        return linear, linear * self.cubic * self.stretch**2

    def is_one(self, factor: float) -> bool:
        return abs(factor - 1) <= self.tolerance


def gelus_at(view: View[V], call: Step[V], is_shared: bool = False) -> Iterator[Gelu[V]]:
    """Yield the GELUs around an Erf, Erfc, Tanh or sigmoid. They differ in how many factors and copies they include.

    With `is_shared`, other ops may read their inner tensors.
    """
    is_exact = call.kind in (Kind.ERF, Kind.ERFC)
    slope = ERF_SLOPE if is_exact else TANH_SLOPE
    for formulas in formulas_around(view, call):
        argument = formulas.argument
        linear, stretch = argument.coefficient(x=1), abs(argument.coefficient(x=1)) / slope
        if not _is_modest(stretch):
            continue
        cubic = argument.coefficient(x=3) / linear / stretch**2
        is_cubic_right = math.isclose(cubic, 0 if is_exact else CUBIC, rel_tol=max(ROUGHLY, 2 * formulas.tolerance))
        if not is_cubic_right or len(argument.terms) != (1 if is_exact else 2):
            continue
        gated = X + X * F * term(math.copysign(1, linear))  # Erf and Tanh are odd.
        for end, formula in formulas.ends():
            scale = 2 * formula.coefficient(x=1) / stretch
            is_gelu = _is_modest(scale) and formula.is_close(gated * term(formula.coefficient(x=1)), formulas.tolerance)
            if is_gelu and formulas.is_replaceable(end, is_shared):
                inner = tuple(formulas.steps_to(end))
                yield Gelu(formulas.root, end, call.result, stretch, scale, cubic, formulas.tolerance, inner)


def _is_modest(factor: float) -> bool:
    return 1 / _MOST_STRETCH < factor < _MOST_STRETCH
