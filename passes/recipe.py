"""A recipe: the choices that make one variant of a model out of its float32 reference."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from mprewrite.options import Options
from mprewrite.targets.target import SIMPLIFICATIONS, Target, chosen_target


class Extremes(NamedTuple):
    """The largest magnitudes that runs of a matmul have shown."""

    first: float
    second: float
    result: float


class Overflow(NamedTuple):
    """A matmul that leaves half's range, with its copies and the other traces of its layer."""

    serials: tuple[int, ...]  # Their numbers in the variant that was measured.
    extremes: Extremes


@dataclass(frozen=True)
class Recipe:
    """A target, the rewrites to use, and the matmuls to rescale. Equal recipes give equal variants."""

    target: Target
    rewrites: frozenset[str]
    overflows: tuple[Overflow, ...] = ()  # Measured on the variant that this recipe gives without them.

    def without(self, rewrites: Set[str]) -> Recipe:
        return Recipe(self.target, self.rewrites - rewrites)

    def unsimplified(self) -> Recipe:
        return self.without(SIMPLIFICATIONS)

    def rescaling(self, overflows: tuple[Overflow, ...]) -> Recipe:
        return replace(self, overflows=overflows)


def default_recipe(options: Options) -> Recipe:
    """Return the recipe with every rewrite that suits the user's target."""
    target = chosen_target(options)
    # The ONNX export finds layers by their plain formulas, and fuses them for its own runtimes.
    return Recipe(target, target.rewrites & replace(target, device="any").rewrites if options.onnx else target.rewrites)
