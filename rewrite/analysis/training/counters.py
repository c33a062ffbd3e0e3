"""Find counters, and tell a metric's counter from an optimizer's step counter."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from mprewrite import ops
from mprewrite.analysis.constants import uniform_value
from mprewrite.analysis.training.influence import Influence, Stop
from mprewrite.ir.dtypes import FLOATS, RESOURCE
from mprewrite.ir.graph import ARGUMENT, Node, Value
from mprewrite.ir.model import Variable

_STEP_NAME = re.compile("step|iter|update|appl", re.IGNORECASE)
_ADDING = re.compile(r"(Assign|Scatter(Nd)?)Add")


def is_running_sum(variable: Variable, influence: Influence) -> bool:
    """Return whether some write adds to the variable without decaying its old value."""
    return any(_added(write, variable, influence) for write in influence.writes_of[variable])


def only_grows(variable: Variable, influence: Influence) -> bool:
    """Return whether every write adds to the variable, so that none resets it."""
    return all(_added(write, variable, influence) for write in influence.writes_of[variable])


def _added(write: Node, variable: Variable, influence: Influence) -> Value | None:
    """Return the term that the write adds to the variable, or None if it is no sum or the term reads the variable."""
    value, own = write.inputs[-1], influence.reads_of[variable]

    def is_own(operand: Value) -> bool:
        return operand in own or (operand.node.op == "Identity" and is_own(operand.node.inputs[0]))

    while value.node.op in ("Identity", "Cast") and not is_own(value):
        value = value.node.inputs[0]
    if write.op in ops.ASSIGNMENTS and value.node.op in ("Add", "AddV2") and any(map(is_own, value.node.inputs)):
        value = min(value.node.inputs, key=is_own)
    elif not _ADDING.search(write.op):
        return None
    nearby = influence.flow.upstream([value], lambda use: use.node.op in ops.ARITHMETIC | ops.VIEWS)
    return None if any(read in nearby for read in own) else value


class Counters:
    """Finds the variables that are counters, and which of those belong to metrics."""

    def __init__(self, influence: Influence, is_computed: Stop, order: Mapping[Node, int]) -> None:
        self._influence, self._is_computed = influence, is_computed
        self._in_order = sorted(influence.writes, key=order.__getitem__)

    def is_counter(self, variable: Variable) -> bool:
        """Return whether a write advances the variable from its own value, independently of any data."""
        influence = self._influence
        for write in influence.writes_of[variable] if variable.shape in ((), (1,), None) else []:
            causes = influence.upstream(write.inputs[1:], self._is_computed)
            read = set(influence.read_in(causes))
            moves_on = variable in read or write.op not in ops.ASSIGNMENTS
            if moves_on and read <= {variable} and not any(map(self._is_data, causes)):
                return True
        return False

    def _is_data(self, value: Value) -> bool:
        node = value.node
        if value.dtype == RESOURCE or value in self._influence.flow.crossed_from:
            return self._is_computed(value)
        is_given = node.op == ARGUMENT or node.op in ops.PLACEHOLDERS or node.op in ops.SHAPE_READERS
        is_stored = node.op in ops.STORED or node in self._influence.writes
        return is_given or self._is_computed(value) or (node.is_stateful and not is_stored)

    def of_metrics(
        self, counters: list[Variable], observed: Collection[Variable], state: Collection[Variable]
    ) -> list[Variable]:
        """Return the counters that belong to metrics: to the observed variables, or to running sums in `state`."""
        dividends = {counter: set(self._dividends(counter)) for counter in counters}
        averaged = {*observed, *(variable for variable in state if is_running_sum(variable, self._influence))}
        found = [counter for counter in counters if dividends[counter] & averaged]
        free = [c for c in counters if not dividends[c] and not _STEP_NAME.search(f"{c.name} {c.key}")]
        found += [counter for counter in free if self._counts_examples(counter)]
        sums = [variable for variable in observed if is_running_sum(variable, self._influence)]
        totals = [total for total in sums if self._sums_results(total)]
        # No dataflow links the other counters to a total, so go by which writes are adjacent.
        beside = [self._neighbours(total, free) for total in totals]
        found += [counter for near in beside for counter in near if counter.dtype in FLOATS]
        has_count = bool(found) or len(totals) < len(sums)
        return found if has_count else [near[0] for near in beside if near]

    def _dividends(self, counter: Variable) -> Iterator[Variable]:
        """Yield the variables that are divided by the counter."""
        influence = self._influence
        derived = influence.flow.downstream(
            influence.reads_of[counter], lambda use: not (self._is_computed(use.value) or use.node in influence.writes)
        )
        for node, position in (use for value in derived for use in value.uses):
            if node.op in ops.DIVISIONS and position == 1:
                nearby = influence.flow.upstream(node.inputs[:1], lambda use: use.node.op not in ops.MATMULS)
                yield from (variable for variable in influence.read_in(nearby) if variable is not counter)

    def _counts_examples(self, counter: Variable) -> bool:
        """Return whether the counter advances by a constant above 1, such as the batch size."""
        influence = self._influence
        terms = filter(None, (_added(write, counter, influence) for write in influence.writes_of[counter]))
        return any((uniform_value(term, influence.flow) or 1) > 1 for term in terms)

    def _sums_results(self, total: Variable) -> bool:
        return any(self._is_computed(write.inputs[-1]) for write in self._influence.writes_of[total])

    def _neighbours(self, total: Variable, counters: list[Variable]) -> list[Variable]:
        """Return the counters written just after the total, and the float ones just before."""
        writes, near = self._influence.writes, []
        for before, after in zip(self._in_order, self._in_order[1:], strict=False):
            if total in writes[before]:
                near += writes[after]
            elif total in writes[after]:
                near += [variable for variable in writes[before] if variable.dtype in FLOATS]
        return [variable for variable in near if variable in counters]
