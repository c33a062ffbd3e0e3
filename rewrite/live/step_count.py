"""Count each training step, applied or skipped, for the rate of skips. One call may take none, or thousands."""

from __future__ import annotations

from mprewrite.edit.functions import always_run
from mprewrite.edit.variables.changes import add_variables, handle_in
from mprewrite.ir.dtypes import INT64
from mprewrite.passes.context import Context


def count_steps(context: Context) -> bool:
    """Give each set of variables a `taken_steps`, which its steps increment."""
    states = [state for state in context.steps if state.flag is not None]
    for state in states:
        graph, builder = state.step.graph, state.builder
        name = state.variables["skipped_steps"].name.replace("skipped_steps", "taken_steps")
        (counter,) = add_variables(context.model, graph.program, {name: (0, INT64)}, "")
        handle = state.enter(handle_in(graph, counter, context.analyses.flow))
        always_run(builder.node("AssignAddVariableOp", handle, builder.constant(1, INT64)))
    return bool(states)
