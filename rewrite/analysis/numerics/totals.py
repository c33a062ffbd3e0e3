"""Telling a total over a whole signal, as in a PSNR, from the bands of a spectrum.

A logarithm follows both. It lifts a quiet band as high as a loud one, but a total has no quiet part to lift.
"""

from __future__ import annotations

from functools import cache

from mprewrite.analysis.numerics.estimates import Trait
from mprewrite.analysis.numerics.ranges import Ranges
from mprewrite.analysis.numerics.terms import Term
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Math

_FEWEST_ELEMENTS = 16  # Fewer may be a real and an imaginary part, or neighbouring bands.


class Totals:
    """`term in totals` says whether the term sums an error, or all of an example's energy."""

    def __init__(self, terms: list[Term], ranges: Ranges) -> None:
        self._inputs, self._ranges = [term for term in terms if term.is_input], ranges
        self._is_total = cache(self._find_out)

    def __contains__(self, term: Term) -> bool:
        return self._reduces(term) and self._is_total(term)

    def _find_out(self, total: Term) -> bool:
        since_layers = closure([total], lambda term: [] if self._transforms(term) else term.operands)
        if not any(self._reduces(term) and self._is_long(term) for term in since_layers):
            return False
        if any(map(self.meets_reference, since_layers)):
            return True
        picks_bands = any(t.math in (Math.PART, Math.LOOKUP) and self._is_computed(t) for t in since_layers)
        return not picks_bands and self._has_one_for_each_example(total)

    def _is_computed(self, term: Term) -> bool:
        return self._ranges[term].has(Trait.COMPUTED)

    def _transforms(self, term: Term) -> bool:
        return term.math in (Math.MATMUL, Math.SUM) and not self._reduces(term)

    def _reduces(self, term: Term) -> bool:
        """Return whether it is a reduction, or the inner product of two signals."""
        if term.math is not Math.MATMUL:
            return term.math in (Math.SUM, Math.MEAN, Math.LARGEST) and "FFT" not in term.node.op
        varies = all(each.has(Trait.VARIES) for each in self._ranges.operands(term))
        return varies and self._has_one_for_each_example(term)

    def _is_long(self, term: Term) -> bool:
        extents = self._ranges.extents
        count = extents.contracted(term) if term.math is Math.MATMUL else extents.reduced(term)
        return count is None or count >= _FEWEST_ELEMENTS

    def meets_reference(self, term: Term) -> bool:
        """Return whether it pairs each element of a layer's output with one of an input, as an error does."""
        if term.math not in (Math.ADD, Math.MULTIPLY) or len(term.operands) != 2:
            return False
        reference, output = sorted(term.operands, key=self._is_computed)
        if self._is_computed(reference) or not (self._is_computed(output) and self._ranges[reference].has(Trait.RAW)):
            return False
        shapes = [self._ranges.extents.shape(each) for each in (reference, output)]
        if not (shapes[0] and shapes[1]):
            return term.math is Math.ADD and shapes[0] != ()
        # A mask or a gain is spread along some axis.
        is_spread = len(shapes[0]) < len(shapes[1]) or any(a == 1 != b for a, b in zip(*shapes, strict=False))
        return not is_spread

    def _has_one_for_each_example(self, term: Term) -> bool:
        extents = self._ranges.extents
        shape = extents.result_shape(term)
        if shape is None or any(size != 1 for size in shape[1:]):
            return False
        batch_sizes = {given[0] for each in self._inputs if (given := extents.shape(each))}
        return not shape or shape[0] in (1, -1, *batch_sizes)
