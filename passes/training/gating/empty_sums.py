"""Keep the count of a function that only accumulates gradients from staying 0 when all its steps are skipped.

Code that mprewrite never sees may divide the sums by that count. So the function counts an empty sum as one, and takes
that back on its next call, which leaves the mean of the good steps as it is.
"""

from __future__ import annotations

import math

from mprewrite.analysis.training.counters import only_grows
from mprewrite.analysis.training.roles import VariableRole
from mprewrite.analysis.training.steps import Training
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import always_run
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ir.model import Variable
from mprewrite.ops import CALLERS
from mprewrite.passes.context import Context
from mprewrite.passes.training.step_state import StepState


def accumulation_counts(training: Training) -> list[Variable]:
    """Return the counters that skipped steps hold back, if the steps only add up gradients and train no weight."""
    sums = [variable for step in training.steps for variable in step.variables]
    if not sums or any(map(training.updates.feeds_a_pass, used := training.roles.updated_with(sums))):
        return []
    held = (variable for variable, role in training.roles.of.items() if role is VariableRole.UPDATE)
    return [v for v in held if v not in used and v.shape in ((), (1,)) and only_grows(v, training.updates.influence)]


def keep_counts_above_zero(counts: list[Variable], context: Context) -> bool:
    """Edit the counts before and after each function that users call. Return whether there was one."""
    states = [state for state in context.steps if state.flag is not None]
    edited = False
    for graph in filter(context.analyses.flow.is_public, context.model.graphs()) if states else ():
        captures = context.model.captures
        handles = {captures[argument]: argument.output for argument in graph.arguments if argument in captures}
        for count in (count for count in counts if count in handles):
            _keep_above_zero(count, states, graph, handles)
            context.note("gated", count.name, "counts a sum of skipped steps as one, so that nothing is divided by 0")
            edited = True
    return edited


def _keep_above_zero(count: Variable, states: list[StepState], graph: Graph, handles: dict[Variable, Value]) -> None:
    builder = Builder(graph)
    work = [node for node in graph if node.op in CALLERS]  # A live function calls its trace, and does nothing else.

    def read(variable: Variable, *after: Node) -> Value:
        value = builder.read(handles[variable], variable.dtype)
        value.node.add_control(*after)
        return value

    def equals(value: Value, number: int) -> Value:
        return builder.reduce("All", builder.value("Equal", value, builder.constant(number, value.dtype)))

    def change(op: str, condition: Value) -> Node:
        amount = builder.cast(condition, count.dtype)
        write = builder.node(op, handles[count], builder.value("Pack", [amount]) if count.shape else amount)
        always_run(write)
        return write

    def skips(*after: Node) -> Value:
        return builder.value("Pack", [read(state.variables["skipped_steps"], *after) for state in states])

    # The smallest sum stands for all, as they are reset together.
    sums = (variable for state in states for variable in state.step.variables if variable.dtype == FLOAT32)
    smallest = min(sums, key=lambda variable: math.prod(variable.shape or ()), default=count)
    streaks = [state.variables["good_steps"] for state in states if "good_steps" in state.variables]
    was_empty = builder.all_of([equals(read(count), 1), *(equals(read(each), 0) for each in (smallest, *streaks))])
    skipped_before, taken_back = skips(), change("AssignSubVariableOp", was_empty)
    for node in work:
        node.add_control(taken_back, skipped_before.node)
    has_skipped = builder.reduce("Any", builder.value("Greater", skips(*work), skipped_before))
    is_empty = builder.all_of([equals(read(count, *work), 0), builder.value("LogicalOr", has_skipped, was_empty)])
    change("AssignAddVariableOp", is_empty)
