"""Find the tensors that are all zeros, and so need no loss scale.

A second derivative holds whole backward passes of them, for the outputs that nothing uses and for each ReLU's input.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from weakref import WeakKeyDictionary

from mprewrite import ops
from mprewrite.analysis.constants import uniform_value
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.training.linearity import linearity
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Value
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Tag

_EMPTY = ops.tagged(Tag.EMPTY)
_FOUND: WeakKeyDictionary[Flow, set[Value]] = WeakKeyDictionary()


def is_zero(value: Value, flow: Flow) -> bool:
    """Return whether the tensor is all zeros, or an empty container."""
    if flow not in _FOUND:
        _FOUND[flow] = _zeros(flow)
    return value in _FOUND[flow]


def _zeros(flow: Flow) -> set[Value]:
    """Take all that stated zeros reach, and drop what anything else can make nonzero. So a loop's zeros stay."""

    def targets(value: Value) -> Iterator[Value]:
        return (target for use in filter(carries_numbers, value.uses) for target in flow.targets(use))

    stated = {value for node in flow.model.nodes() for value in node.outputs if _is_stated_zero(value, flow)}
    reached = closure(stated, lambda value: [v for v in targets(value) if v in flow.crossed_from or linearity(v.node)])
    zeros, pending = set(reached), list(reached)
    for value in pending:
        if value in zeros and value not in stated and not _follows_from(zeros, value, flow):
            zeros.remove(value)
            pending += targets(value)
    return zeros


def _is_stated_zero(value: Value, flow: Flow) -> bool:
    op = value.node.op
    return op in _EMPTY or (op in ("Const", "Cast") and value.dtype in FLOATS and uniform_value(value, flow) == 0)


def _follows_from(zeros: Container[Value], value: Value, flow: Flow) -> bool:
    rule = None if value in flow.crossed_from else linearity(value.node)
    if rule and rule.is_product:
        return any(value.node.inputs[i] in zeros for i in rule.positions)
    return all(use.value in zeros for use in flow.sources(value) if carries_numbers(use))
