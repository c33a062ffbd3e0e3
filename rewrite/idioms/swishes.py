"""Swish, or SiLU, which is x * sigmoid(stretch * x)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from mprewrite.idioms.formulas import F, X, formulas_around
from mprewrite.idioms.polynomials import term
from mprewrite.idioms.view import Kind, Step, V, View


@dataclass(frozen=True)
class Swish(Generic[V]):
    """`end` is `x * sigmoid(stretch * x)`."""

    x: V
    end: V
    stretch: float
    inner: tuple[V, ...]  # The tensors from after x up to the end.


def swishes_at(view: View[V], call: Step[V], is_shared: bool = False) -> Iterator[Swish[V]]:
    """Yield the swishes around a sigmoid or a Tanh. With `is_shared`, other ops may read their inner tensors."""
    for formulas in formulas_around(view, call) if call.kind in (Kind.SIGMOID, Kind.TANH) else ():
        stretch = 2 * formulas.argument.coefficient(x=1)
        if not stretch or len(formulas.argument.terms) != 1:
            continue
        for end, formula in formulas.ends():
            if formula.is_close((X + X * F) * term(0.5), formulas.tolerance) and formulas.is_replaceable(
                end, is_shared
            ):
                yield Swish(formulas.root, end, stretch, tuple(formulas.steps_to(end)))
