"""Ranking half ops by where the error jumps, for the faults that no rehearsal can measure."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Mapping
from itertools import groupby

import numpy as np

from mprewrite import ops
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import NodeKey, Value
from mprewrite.ir.reachability import closure

_ROUNDING = 2.0**-11
_WORST = 1e3  # Stands for a tensor that is not finite.


def row_errors(expected: Array, actual: Array) -> Array:
    """For each tap, the largest difference among its sampled elements over the largest of them."""
    finite = np.isfinite(expected)
    with np.errstate(all="ignore"):
        difference = np.where(finite, np.abs(expected - actual), 0).max(axis=1)
        errors = difference / np.maximum(np.where(finite, np.abs(expected), 0).max(axis=1), 1e-30)
    return np.where(np.isfinite(errors), np.minimum(errors, _WORST / 2), _WORST)


def _share_passed_on(value: Value) -> float:
    return 1.0 if value.node.op in ops.MOVEMENT else 0.7 if value.node.op in ops.MATMULS else 0.9


def suspects(errors: Mapping[Value, float], flow: Flow, half: Iterable[NodeKey]) -> list[list[NodeKey]]:
    """Groups of ops, most suspect first.

    Where the error jumps, the op either rounds badly or amplifies what earlier ops rounded. So its blame
    flows upstream, and fades with each op on the way.
    """

    def operands(value: Value) -> list[Value]:
        return [use.value for use in flow.sources(value) if carries_numbers(use)]

    queue = []
    for order, (value, error) in enumerate(errors.items()):
        near = closure(operands(value), lambda other: [] if other in errors else operands(other))
        inherited = max((errors.get(other, 0.0) for other in near), default=0.0)
        queue.append((-math.log(max(error / max(inherited, _ROUNDING), 1)), order, value))
    heapq.heapify(queue)
    blame: dict[Value, float] = {}
    order = len(queue)
    while queue:
        negative, _, value = heapq.heappop(queue)
        if value not in blame:
            blame[value] = -negative
            for other in operands(value):
                order += 1
                heapq.heappush(queue, (negative * _share_passed_on(value), order, other))
    scores = dict.fromkeys(half, -math.inf)
    for value, score in blame.items():
        if value.node.key in scores:
            scores[value.node.key] = max(scores[value.node.key], score)
    ranked = sorted(scores, key=lambda key: -scores[key])
    return [list(group) for _, group in groupby(ranked, scores.__getitem__)]
