"""Which weights and which matmuls each term is computed from. That shows where a model applies one layer again."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from mprewrite.analysis.numerics.estimates import Trait
from mprewrite.analysis.numerics.ranges import Ranges
from mprewrite.analysis.numerics.terms import Term
from mprewrite.ops.schema import Math


class Ancestry:
    """`weights[term]` has a bit for each kernel or table behind the term, and `layers[term]` one for each matmul.

    Equal weights share a bit, since a traced function may hold a copy of a constant for each use.
    """

    def __init__(self, terms: list[Term], ranges: Ranges) -> None:
        self._ranges = ranges
        self._bits: dict[object, int] = {}
        self.weights: dict[Term, int] = {}
        self.layers: dict[Term, int] = {}
        next_layer = 1
        for term in terms:
            earlier = [operand for operand in term.operands if operand.index < term.index]
            self.layers[term] = _union(self.layers[operand] for operand in earlier)
            if term.math is Math.MATMUL and ranges[term].has(Trait.VARIES):
                self.layers[term] |= next_layer
                next_layer <<= 1
            if ranges[term].has(Trait.VARIES) and term.math not in (Math.MATMUL, Math.LOOKUP):
                earlier = [operand for operand in earlier if ranges[operand].has(Trait.VARIES)]  # A bias is no kernel.
            self.weights[term] = _union(self.weights[operand] for operand in earlier) or self._own_bit(term)

    def _own_bit(self, term: Term) -> int:
        """Return the bit of a term that reads a weight, or 0 for any other."""
        if statistics := self._ranges.statistics(term):
            key: object = statistics.fingerprint
        else:
            key = tuple(term.variables) if term.math in (Math.VARIABLE, Math.LOOKUP) else None
        return self._bits.setdefault(key, 1 << len(self._bits)) if key else 0


def _union(masks: Iterable[int]) -> int:
    """Return the bits of all the masks. Most terms add none, and then share their operand's long integer."""
    return reduce(lambda a, b: a if (both := a | b) == a else b if both == b else both, masks, 0)
