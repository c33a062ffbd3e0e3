"""The two hazards that belong to a whole subgraph, and not to any one term: running sums and cancelling squares."""

from __future__ import annotations

import networkx as nx

from mprewrite.analysis.numerics.estimates import Trait, absolute, top
from mprewrite.analysis.numerics.ranges import Ranges
from mprewrite.analysis.numerics.state import follows_operands
from mprewrite.analysis.numerics.terms import Term
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Math

_SECOND_ORDER = Trait.SQUARE | Trait.PRODUCT
_LEAST_RETENTION = 0.989  # A total that decays by less than this still holds a hundred terms.
_MOST_GROWTH = 0.05


def running_sums(terms: list[Term], ranges: Ranges) -> set[Term]:
    """Return the terms on each path round a loop along which a total is added to, or compounded, and never shrunk.

    Half stops growing once a term is 2048 times smaller than the total.
    """

    def keepers(term: Term) -> list[Term]:
        return [reader for reader in term.readers if _keeps_total(reader, term, ranges)]

    reached = closure((term for term in terms if term.is_carried), keepers)
    paths: nx.DiGraph[Term] = nx.DiGraph()
    paths.add_edges_from((term, reader) for term in reached for reader in keepers(term))
    totals = {
        term
        for cycle in nx.strongly_connected_components(paths)
        if any(term.is_carried for term in cycle) and any(_accumulates(term, ranges) for term in cycle)
        for term in cycle
    }
    return totals | {rate for term in totals for rate in _growth_rates(term, ranges)}


def _growth_rates(term: Term, ranges: Ranges) -> list[Term]:
    """Return the factors of a product that vary, but stay close to 1."""
    if term.math is not Math.MULTIPLY:
        return []
    return [
        operand
        for operand, x in zip(term.operands, ranges.operands(term), strict=True)
        if x.has(Trait.VARIES) and top(absolute(x.center - 1) + x.radius) < _MOST_GROWTH
    ]


def _keeps_total(reader: Term, total: Term, ranges: Ranges) -> bool:
    if reader.math is not Math.MULTIPLY:
        return follows_operands(reader)
    rates = _growth_rates(reader, ranges)
    factors = [ranges[operand] for operand in reader.operands if operand is not total and operand not in rates]
    return all(not factor.has(Trait.COMPUTED) and factor.largest > _LEAST_RETENTION for factor in factors)


def _accumulates(term: Term, ranges: Ranges) -> bool:
    """Return whether it compounds, or is a sum other than `mask * new + (1 - mask) * old`, which only selects."""

    def is_masked(part: Term) -> bool:
        while part.math in (Math.COPY, Math.JOIN, Math.NEGATE) and len(part.operands) == 1:
            part = part.operands[0]
        return part.math is Math.MULTIPLY and all(each.has(Trait.VARIES) for each in ranges.operands(part))

    is_sum = term.math in (Math.ADD, Math.SUM) and not all(map(is_masked, term.operands))
    return is_sum or bool(_growth_rates(term, ranges))


def cancelling_terms(difference: Term, ranges: Ranges) -> list[Term]:
    """Return what makes up a difference such as `|a|**2 - 2 * a @ b + |b|**2`, back to but without `a` and `b`.

    How `a` itself was rounded does not matter, as every part of the difference sees the same `a`.
    """
    shared = ranges[difference].cancelled

    def belongs(term: Term) -> bool:
        x = ranges[term]
        is_derived = x.has(_SECOND_ORDER) or bool(x.cancelled) or not x.sources <= shared
        return is_derived and not x.lineage.isdisjoint(shared)

    def parts(term: Term) -> list[Term]:
        is_last = term.math is Math.MATMUL and not ranges[term].has(_SECOND_ORDER)
        return [] if is_last else list(filter(belongs, term.operands))

    return list(closure([difference], parts))
