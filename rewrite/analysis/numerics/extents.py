"""How many elements a reduction or a matmul adds up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache

from mprewrite import ops
from mprewrite.analysis.constants import MOST_AXES, constant_integers
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.numerics.likely_shapes import LikelyShapes
from mprewrite.analysis.numerics.terms import Body, Term
from mprewrite.ir.einsums import ELLIPSIS, written_equation
from mprewrite.ir.graph import Node, Shape
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Math, Tag

_PASSES_SHAPE = ops.tagged(Tag.ALIAS)
_ELEMENTWISE = frozenset(
    (Math.CAST, Math.ADD, Math.NEGATE, Math.MULTIPLY, Math.POWER, Math.ABSOLUTE, Math.MAXIMUM, Math.MINIMUM, Math.RAMP)
) | {Math.STEP, Math.SATURATE, Math.EXPONENTIAL, Math.LOGARITHM, Math.PERIODIC, Math.SOFTMAX, Math.LOG_SOFTMAX}


def _count(dimensions: Iterable[int]) -> float:
    return math.prod(math.inf if size < 0 else max(size, 1) for size in dimensions)


class Extents:
    """Each count is infinite if the input decides it, and None if nothing shows what it is."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._shapes_in, self.contracted = cache(self._find_shapes_in), cache(self._contracted)

    def last_axis(self, term: Term) -> float | None:
        shape = self._rough_shape(term)
        return _count(shape[-1:]) if shape is not None else None

    def reduced(self, term: Term) -> float | None:
        """Return how many elements a reduction combines into each of its results."""
        shape, axes = self._reduced_axes(term)
        if shape is None and term.node.op == "Sum" and self._has_open_rank(term.operands[0]):
            width = self._width(term.operands[0]) if axes == [-1] else None
            return width or math.inf
        return _count(shape[axis] for axis in axes) if shape and axes is not None else None

    def result_shape(self, term: Term) -> Shape | None:
        """Return the shape of what the term's op gives, even if the term is a step within that op."""
        return self._shapes_in(term.body).of(term.value)

    def reduces_last_axis(self, term: Term) -> bool:
        shape, axes = self._reduced_axes(term)
        return axes is not None and not {-1, len(shape or ()) - 1}.isdisjoint(axes)

    def _reduced_axes(self, term: Term) -> tuple[Shape | None, list[int] | None]:
        node = term.node
        takes_axes = len(node.inputs) == 2 and node.input_ports[1].argument in ("reduction_indices", "axis")
        if not (takes_axes and (operand := term.operand_at(0))):
            return None, None
        shape, axes = self._rough_shape(operand), constant_integers(node.inputs[1], self._flow)
        return (None, None) if shape and any(not -len(shape) <= a < len(shape) for a in axes or ()) else (shape, axes)

    def _contracted(self, matmul: Term) -> float | None:
        """Return how many products a matmul or convolution adds up for each element of its result."""
        inferred = self._contracted_counts(matmul, infers=True)
        equation = written_equation(matmul.node)
        if len(equation.operands) > 1 and equation.summed_alone:  # Then the operands show sums of different lengths.
            return max(inferred, default=None)
        # A weight's shape, or one that is stated, settles it without any inference.
        for count in self._contracted_counts(matmul, infers=False):
            if count < math.inf:
                return count
        found = None
        for found in inferred:
            if found < math.inf:
                break
        return found

    def _contracted_counts(self, matmul: Term, infers: bool) -> Iterator[float]:
        """Yield the length of the sum as each operand shows it, starting with the last, which is often a weight."""
        for position, operand in reversed(list(enumerate(matmul.operands))):
            shape = self.shape(operand) if infers else self._stated(operand)
            if shape and (axes := contracted_axes(matmul.node, position, len(shape))) is not None:
                yield _count(shape[axis] for axis in axes)
            elif infers and self._has_open_rank(operand):
                yield from self._counts_of_open_rank(matmul.node, position, operand)

    def _counts_of_open_rank(self, matmul: Node, position: int, operand: Term) -> Iterator[float]:
        """Yield the length of the sum over a tensor of unknown rank. Its last axis is taken to hold features."""
        axes = contracted_axes(matmul, position, MOST_AXES) if "Conv" not in matmul.op else None
        if axes and axes != [-1]:
            yield math.inf
        elif axes and (width := self._width(operand)):
            yield width

    def _has_open_rank(self, term: Term) -> bool:
        """Return whether the input decides even its rank, as opposed to the rank being too hard to infer."""

        def lacking(other: Term) -> list[Term]:
            sized_by = self._shapes_read(other) if other.node.op == "Reshape" else []
            return [each for each in (*other.operands, *sized_by) if self.shape(each) is None]

        def is_open(other: Term) -> bool:
            reads_integers = other.math in (Math.LOOKUP, Math.CAST, Math.INDICATOR) and not lacking(other)
            return other.is_input or reads_integers or other.node.op == "Squeeze"  # It drops what happens to be 1.

        return self.shape(term) is None and any(map(is_open, closure([term], lacking)))

    def _width(self, term: Term) -> int | None:
        """Return the size of the last axis of a tensor of unknown rank, as the weights that made it show it."""

        def as_wide(other: Term) -> list[Term]:
            is_alike = other.math in _ELEMENTWISE or other.node.op in _PASSES_SHAPE or other.value in crossed
            return other.operands if is_alike and self.shape(other) is None else []

        crossed = self._flow.crossed_from
        widths = [(self.shape(each) or self._made_by_weight(each) or (-1,))[-1] for each in closure([term], as_wide)]
        return max((width for width in widths if width > 1), default=None)

    def _made_by_weight(self, term: Term) -> Shape | None:
        """Return the shape of the kernel or the table that a term comes from, if both end in the same axis."""
        if term.math is Math.LOOKUP:
            return self.shape(term.operands[0]) if term.operands else next((v.shape for v in term.variables), None)
        shape = self.shape(term.operands[-1]) if term.math is Math.MATMUL and term.operands else None
        is_flipped = shape and {-1, len(shape) - 1}.intersection(contracted_axes(term.node, 1, len(shape)) or ())
        return shape and shape[:-1] if is_flipped else shape

    def _rough_shape(self, term: Term) -> Shape | None:
        stated = self._stated(term)
        return self.shape(term) if stated is None else stated

    def _stated(self, term: Term) -> Shape | None:
        if term.math is Math.VARIABLE and len(shapes := {variable.shape for variable in term.variables}) == 1:
            return shapes.pop()
        return None if term.is_step else term.value.shape

    def shape(self, term: Term) -> Shape | None:
        """Return the term's shape, with -1 only where no more can be found out."""
        if term.is_step:
            return self.shape(term.operands[0]) if term.math is Math.NEGATE else None
        return self.result_shape(term)

    def _find_shapes_in(self, body: Body) -> LikelyShapes:
        if body.call is None:
            return LikelyShapes(self._flow, body.use)
        call, caller = body.call
        return self._shapes_in(caller).inside(call, body.graph)

    def _shapes_read(self, term: Term) -> list[Term]:
        """Return the tensors from which its sizes, masks or indices are computed."""
        others = [value for value in term.node.inputs if value not in term.body.terms]
        return term.body.of(closure(others, lambda value: [] if value in term.body.terms else value.node.inputs))


def contracted_axes(node: Node, position: int, rank: int) -> list[int] | None:
    """Return the axes of one operand that a matmul or convolution sums over, if that operand shows them."""
    if node.op == "Einsum":
        equation = written_equation(node)
        named = "".join(equation.operands[position : position + 1]).replace(ELLIPSIS, "")
        return equation.summed_axes(position) if len(named) <= rank else None
    if "MatMul" in node.op and rank > 1 and position < 2:
        is_flipped = node.attr(("transpose_a", "transpose_b")[position]).b or node.attr(("adj_x", "adj_y")[position]).b
        return [-1 if is_flipped == bool(position) else -2]
    if position == 1 and Tag.BACKWARD_CONVOLUTION not in ops.record(node.op).tags:
        return list(range(rank - (2 if "Depthwise" in node.op else 1)))
    return None
