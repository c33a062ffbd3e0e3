"""The backward analysis: what the readers of each term need of it.

An op makes demands of its operands, and passes on some of those that are made of its result. Most demands end at a
matmul: a layer's output is noisy anyway. The exceptions are the matmuls that `Demands.kept_matmuls` lists.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Iterator

from mprewrite import ops
from mprewrite.analysis.numerics.estimates import Range, Trait, middle
from mprewrite.analysis.numerics.ranges import Ranges
from mprewrite.analysis.numerics.terms import Term
from mprewrite.analysis.numerics.totals import Totals
from mprewrite.ir.dtypes import BYTES, INTEGERS
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Math
from mprewrite.reasons import Rule

_HIGH_FREQUENCY = 8  # A gain that turns any input into many periods.


class Demand(enum.Flag):
    NONE = 0
    FINITE = enum.auto()  # An overflow would show. Ahead of a tanh alone, it would not.
    OPERAND = enum.auto()  # A matmul reads it.
    VISIBLE = enum.auto()  # It would be missed if it vanished. A tiny bias would not.
    INTACT = enum.auto()  # It is an input or an offset, and must arrive as it is.
    RESOLUTION = enum.auto()  # Someone ranks, compares or subtracts it, so close values must stay apart.
    EXACT = enum.auto()  # It becomes a position or a box.
    PHASE = enum.auto()  # It becomes an angle.
    NONZERO = enum.auto()  # It becomes a divisor, or a logarithm's argument.
    NEAR_ZERO = enum.auto()  # A root, logarithm or divisor magnifies its error near zero.
    DISTANCE = enum.auto()  # That holds of its square.
    COMPLEMENT = enum.auto()  # That holds of 1 less its square, as when an angle is found from its cosine.
    REMAINDER = enum.auto()  # That holds of 1 less the sum of its squares, as for what a projection leaves.
    LOGARITHM = enum.auto()  # Its small elements count as much as its large ones.
    QUIET = enum.auto()  # That holds of its square, so noise from its loud elements must not cover its quiet ones.
    OVERALL = enum.auto()  # It reaches a logarithm only as part of a total over a whole signal.
    STATE = enum.auto()  # It is a carried state, its gate or its update, so its errors add up from step to step.
    LOGIT = enum.auto()  # It becomes such a gate.


POSITION = Demand.EXACT | Demand.PHASE
_SMALL = Demand.NEAR_ZERO | Demand.LOGARITHM
_SIGNAL = Demand.COMPLEMENT | Demand.REMAINDER | Demand.DISTANCE | Demand.QUIET | Demand.OVERALL
_FAINT = Demand.LOGARITHM | Demand.QUIET
_ORDER = POSITION | Demand.RESOLUTION
_ARITHMETIC = _ORDER | _SMALL | _SIGNAL | Demand.NONZERO
_FIT = Demand.FINITE | Demand.OPERAND

# For each kind of math, the demands on its result that are demands on its operands too.
PASSED_ON: dict[Math, Demand] = {
    **dict.fromkeys((Math.COPY, Math.CAST, Math.JOIN, Math.PART, Math.LOOKUP), _ARITHMETIC | Demand.INTACT),
    **dict.fromkeys((Math.ADD, Math.NEGATE, Math.MULTIPLY), _ARITHMETIC),
    **dict.fromkeys((Math.MAXIMUM, Math.MINIMUM, Math.POWER, Math.OTHER), _ARITHMETIC & ~Demand.QUIET),
    **dict.fromkeys((Math.SUM, Math.MEAN), _ORDER | _SMALL | _SIGNAL),
    **dict.fromkeys((Math.ABSOLUTE, Math.LARGEST, Math.SMALLEST), _ORDER | _SMALL | Demand.OVERALL),
    **dict.fromkeys((Math.RAMP, Math.SATURATE, Math.EXPONENTIAL, Math.LOGARITHM, Math.ROUND), _ORDER),
    **dict.fromkeys((Math.SOFTMAX, Math.LOG_SOFTMAX), _ORDER),
    **dict.fromkeys((Math.STEP, Math.ANGLE, Math.PERIODIC, Math.NORMALIZE, Math.FACTORIZE, Math.INDICATOR), POSITION),
    Math.MATMUL: Demand.NONE,
}
_MOVES = (Math.COPY, Math.CAST, Math.JOIN, Math.PART, Math.LOOKUP, Math.NEGATE)
_ELEMENTWISE = (*_MOVES, Math.ADD, Math.MULTIPLY, Math.MAXIMUM, Math.MINIMUM, Math.POWER)
_GATE_FUNCTIONS = (Math.SATURATE, Math.STEP, Math.EXPONENTIAL, Math.MAXIMUM, Math.MINIMUM)
_NORMALIZERS = (Math.ADD, Math.NEGATE, Math.MULTIPLY, Math.NORMALIZE)


class Demands:
    """`demands[term]` is all that the term's readers need of it."""

    def __init__(self, terms: list[Term], ranges: Ranges, state: Container[Term] = ()) -> None:
        self._ranges, self._state, gradients = ranges, state, ranges.seeds.gradients
        matmuls = (term for term in terms if term.math is Math.MATMUL and term.value not in gradients)
        self._inner = closure((operand for term in matmuls for operand in term.operands), lambda term: term.operands)
        self._totals = Totals(terms, ranges)
        self.kept_matmuls: dict[Term, Rule] = {}
        self._demands = {term: _of_callers(term) | (Demand.STATE if term in state else Demand.NONE) for term in terms}
        stale = set(terms)
        while stale:
            for term in (term for term in reversed(terms) if term in stale):
                stale.discard(term)
                for operand, demand in self._of_operands(term) if term.operands else ():
                    if demand not in self._demands[operand]:
                        self._demands[operand] |= demand
                        stale.add(operand)

    def __getitem__(self, term: Term) -> Demand:
        return self._demands[term]

    def _of_operands(self, term: Term) -> Iterator[tuple[Term, Demand]]:
        common = self._through_matmul(term) if term.math is Math.MATMUL else self._through(term)
        common |= self._room(term)
        for operand in term.operands:
            yield operand, common | self._intact(term, operand)
        yield from self._own_demands(term)
        if self._demands[term] & (Demand.STATE | Demand.LOGIT):
            yield from ((operand, self._for_state(term, operand)) for operand in term.operands)

    def _for_state(self, term: Term, operand: Term) -> Demand:
        """Return what a state needs of its gate and its update. A layer's output that they read may be half."""
        x, is_state = self._ranges[operand], term in self._state
        if Demand.STATE not in self._demands[term]:
            return Demand.LOGIT if term.math in _ELEMENTWISE else Demand.NONE
        if not self._ranges[term].has(Trait.VARIES):
            return Demand.STATE  # A transition or a rate that is computed from weights, however that is done.
        if term.math is Math.MATMUL:
            return Demand.STATE if is_state and not x.has(Trait.VARIES) else Demand.NONE
        if term.math not in (*_ELEMENTWISE, *_GATE_FUNCTIONS):
            return Demand.NONE
        is_layer = _is_computed(x) and x.degree == 1 and not x.has(Trait.PRODUCT) and operand.math is not Math.MULTIPLY
        if is_state:
            return Demand.STATE if term.math is Math.MULTIPLY or not is_layer else Demand.NONE
        if term.math in _MOVES or not is_layer:
            return Demand.STATE
        return Demand.LOGIT if term.math in _GATE_FUNCTIONS else Demand.NONE

    def _room(self, term: Term) -> Demand:
        """Return what keeps the operands within range: nothing, if an overflow or a zero would do no harm."""
        result, demand, half = self._ranges[term], self._demands[term], self._ranges.seeds.half
        is_tiny = not result.has(Trait.VARIES) and result.is_tiny(half)
        visible = demand & Demand.VISIBLE if is_tiny else Demand.NONE if term.math is Math.ADD else Demand.VISIBLE
        if term.math is Math.SATURATE:
            return visible
        if term.math is Math.MATMUL:  # One in half needs its operands in half anyway.
            is_kept = term in self.kept_matmuls or self._ranges.sums_long(term)
            return visible | (_FIT if is_kept else Demand.OPERAND)
        return visible | (demand & _FIT if result.is_wide or result.has(Trait.GUARDED) else Demand.FINITE)

    def _on_elements(self, term: Term) -> Demand:
        """Return the term's demands. In a total over a whole signal, no quiet element counts."""
        demand = self._demands[term]
        return demand & ~_FAINT | Demand.OVERALL if demand & _FAINT and term in self._totals else demand

    def _through(self, term: Term) -> Demand:
        """Return the demands on a term that are demands on its operands too."""
        demand, result = self._on_elements(term) & PASSED_ON[term.math], self._ranges[term]
        if not demand or term.value in self._ranges.seeds.scaled:
            return Demand.NONE
        operands = self._ranges.operands(term)
        match term.math:
            case Math.ADD:
                return self._through_sum(term, demand)
            case Math.POWER | Math.MULTIPLY if result.has(Trait.SQUARE):
                return demand if any(each.has(Trait.SQUARE) for each in operands) else _under_square(demand)
            case Math.MULTIPLY if all(map(_is_computed, operands)):
                # The gate of a recurrent layer or of a swish may saturate. A product of final scores may not.
                is_gate = term in self._inner or max(each.degree for each in operands) == 1
                return demand & ~Demand.RESOLUTION if is_gate else demand
            case Math.SUM if Demand.COMPLEMENT in demand:
                return demand | Demand.REMAINDER
            case Math.MAXIMUM if len(operands) == 1:
                return demand & ~Demand.NONZERO
            case Math.ABSOLUTE if Demand.LOGARITHM in demand:
                return demand | Demand.QUIET
        return demand

    def _through_sum(self, term: Term, demand: Demand) -> Demand:
        result, operands = self._ranges[term], self._ranges.operands(term)
        if term in self._inner and all(map(_is_computed, operands)) and not result.cancelled:
            demand &= ~Demand.RESOLUTION  # A residual stream is part of the network, and not of its tail.
        if len({each.sources for each in operands}) == 1:
            demand &= ~Demand.DISTANCE  # A tensor less its own mean, whose square is a variance.
        if Demand.NEAR_ZERO in demand and result.cancelled:
            demand |= Demand.RESOLUTION
        if Demand.NEAR_ZERO in demand and not result.sign and any(abs(each.scalar or 0) == 1 for each in operands):
            demand |= Demand.COMPLEMENT
        is_error = Demand.OVERALL in demand and self._totals.meets_reference(term)  # It dwarfs half's noise.
        if result.has(Trait.DIFFERENCE) and demand & (Demand.DISTANCE | Demand.NEAR_ZERO) and not is_error:
            demand |= Demand.QUIET
        return demand

    def _through_matmul(self, term: Term) -> Demand:
        demand, operands = self._on_elements(term), self._ranges.operands(term)
        if term in self._state or (Demand.STATE in demand and not self._ranges[term].has(Trait.VARIES)):
            self.kept_matmuls[term] = Rule.STATE
        if demand & POSITION and self._moves_positions(term, demand):
            self.kept_matmuls[term] = Rule.PHASE if Demand.PHASE in demand else Rule.COORDINATE
            return demand & POSITION
        if demand & _ORDER and self._ranges.averages_coordinates(term):
            self.kept_matmuls[term] = Rule.VOTE
            return demand & _ORDER
        if Demand.RESOLUTION in demand and self._ranges[term].has(Trait.OFFSET):  # It converts boxes.
            self.kept_matmuls[term] = Rule.OFFSET
            return Demand.RESOLUTION
        if Demand.LOGARITHM in demand and any(each.has(Trait.DECADES) for each in operands):
            self.kept_matmuls[term] = Rule.SPECTRUM
            return Demand.LOGARITHM
        if Demand.QUIET in demand and self._ranges[term].has(Trait.LINEAR):
            self.kept_matmuls[term] = Rule.SPECTRUM
            return Demand.QUIET
        # An angle to a learned class centre is never near zero, and that matmul is often most of the work.
        is_angle = Demand.COMPLEMENT in demand and all(each.has(Trait.VARIES) for each in operands)
        if (is_angle or Demand.NEAR_ZERO in demand) and self._ranges[term].has(Trait.SIMILARITY):
            self.kept_matmuls[term] = Rule.CANCELLATION
        return Demand.NONE

    def _moves_positions(self, matmul: Term, demand: Demand) -> bool:
        """Return whether it transforms coordinates, as opposed to being a layer that predicts them."""
        operands = self._ranges.operands(matmul)
        if any(each.has(Trait.POSITIONS) for each in operands):
            return True
        if Demand.PHASE in demand and any(
            middle(e.gain) > _HIGH_FREQUENCY for e in operands if not e.has(Trait.VARIES)
        ):
            return True
        return self._ranges.mixes_coordinates(matmul)

    def _intact(self, term: Term, operand: Term) -> Demand:
        x = self._ranges[operand]
        if x.has(Trait.RAW) and reads_raw_input(term, self._ranges):
            return Demand.INTACT
        is_offset = term.math is Math.ADD and not _is_computed(x) and self._ranges[term].has(Trait.OFFSET)
        return Demand.INTACT if is_offset and self._demands[term] & (Demand.RESOLUTION | Demand.LOGIT) else Demand.NONE

    def _own_demands(self, term: Term) -> Iterator[tuple[Term, Demand]]:
        op, first, last = ops.record(term.node.op), term.operands[0], term.operands[-1]
        for positions, demand in ((op.coordinates, Demand.EXACT), (op.scores, Demand.RESOLUTION)):
            yield from ((operand, demand) for position in positions if (operand := term.operand_at(position)))
        match term.math:
            case Math.PERIODIC:
                yield from ((operand, Demand.PHASE) for operand in term.operands)
            case Math.ROUND:
                yield from ((operand, Demand.EXACT) for operand in term.operands)
            case Math.ADD if any(each.has(Trait.ROUNDED) for each in self._ranges.operands(term)):
                yield from ((operand, Demand.EXACT) for operand in term.operands)  # It takes a fractional part.
            case Math.CAST if term.value.dtype in INTEGERS:
                yield first, Demand.RESOLUTION if term.value.dtype in BYTES else Demand.EXACT
            case Math.LOGARITHM:
                yield last, Demand.NONZERO | _SMALL
            case Math.ANGLE:
                yield first, Demand.COMPLEMENT
            case Math.EXPONENTIAL if self._ranges[first].cancelled:
                yield first, Demand.RESOLUTION
            case Math.MULTIPLY:
                yield from self._of_numerator(first, last)
                yield from self._of_numerator(last, first)
            case Math.SUM if term.node.op in ("Prod", "Cumprod"):
                yield first, Demand.STATE  # It compounds gates, as a loop would.
            case Math.FACTORIZE:
                yield first, Demand.NEAR_ZERO
            case Math.POWER if (exponent := self._ranges.exponent(term)) is not None and exponent < 1:
                # A root beyond the square root compresses as a logarithm does.
                compressing = Demand.LOGARITHM if exponent < 0.5 else Demand.NONE
                yield first, Demand.NEAR_ZERO | (Demand.NONZERO if exponent < 0 else compressing)

    def _of_numerator(self, numerator: Term, other: Term) -> Iterator[tuple[Term, Demand]]:
        """Yield what a small divisor needs of its numerator, whose error it magnifies too."""
        x, inverse = self._ranges[numerator], self._ranges[other]
        if inverse.degree < 0 and inverse.has(Trait.DELICATE) and x.has(Trait.PRODUCT):
            yield numerator, Demand.NEAR_ZERO  # A correlation.
        if inverse.degree < 0 and inverse.has(Trait.COMPUTED) and x.has(Trait.SQUARE):
            yield numerator, Demand.LOGARITHM  # A gain control, which lifts quiet bands as a logarithm does.


def reads_raw_input(term: Term, ranges: Ranges) -> bool:
    """Return whether it computes with an input at the input's own scale, even one packed beside a layer's output."""
    operands = ranges.operands(term)
    raw = [each for each in operands if each.has(Trait.RAW)]
    if not raw or term.node.op not in ops.ARITHMETIC:
        return False
    return not all(map(_is_computed, raw)) or (term.math in _NORMALIZERS and sum(map(_is_computed, operands)) == 1)


def _is_computed(x: Range) -> bool:
    return x.has(Trait.COMPUTED)


def _of_callers(term: Term) -> Demand:
    """Return what the model's callers need: they may rank, threshold or subtract whatever they get."""
    if term.is_output:
        return Demand.FINITE | Demand.VISIBLE | Demand.RESOLUTION
    return Demand.NONE if term.readers else Demand.FINITE | Demand.VISIBLE


def _under_square(demand: Demand) -> Demand:
    """Return what a demand on a square means for the tensor that is squared."""
    passed = demand & (_ORDER | Demand.NONZERO | Demand.LOGARITHM | Demand.COMPLEMENT | Demand.OVERALL)
    passed |= Demand.NEAR_ZERO if Demand.REMAINDER in demand else Demand.NONE
    passed |= Demand.DISTANCE if Demand.NEAR_ZERO in demand else Demand.NONE
    return passed | Demand.QUIET if Demand.LOGARITHM in demand else passed
