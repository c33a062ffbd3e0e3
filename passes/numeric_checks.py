"""An overflow is routine under loss scaling, so the ops that raise on one must not see it."""

from __future__ import annotations

from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variable_use import is_write
from mprewrite.ir.builder import Builder
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Node, Use, Value
from mprewrite.passes.guard import Guard
from mprewrite.passes.specializing import is_shared

_HISTOGRAMS = ("HistogramSummary", "WriteHistogramSummary")


def hold_back_numeric_checks(guard: Guard, flag: Value, flow: Flow) -> None:
    """A check on a gradient may fire only on a step that is applied."""
    home, training = guard.step.home, guard.training
    derived = flow.downstream(guard.step.region.seeds, lambda use: not is_write(use.node))
    below, ahead = flow.with_callees([home]), guard.step.ahead_of([flag.node])
    uses = [use for value in derived for use in value.uses]
    for use in uses:
        if use.node.op in _HISTOGRAMS and use.port.argument == "values" and use.value.dtype in FLOATS:
            _zero_what_is_not_finite(use)
    checks = [node for node, position in uses if position == 0 and node.graph in below]
    for check in dict.fromkeys(node for node in checks if node.op in ("CheckNumerics", "Assert")):
        operand = check.inputs[0]
        if check.op == "CheckNumerics" and operand not in guard.step.region.tainted and not operand.node.is_added:
            continue
        path = training.path_from(home, check.graph)
        if training.in_home(check, home) not in ahead and not any(is_shared(site, flow) for site in path):
            _pass_unless(check, guard.bring(flag, check))
        elif check.op == "CheckNumerics":  # The finite check sees the same values.
            check.become("Identity", keep=("T",))


def _pass_unless(check: Node, is_applied: Value) -> None:
    builder, operand = Builder.beside(check), check.inputs[0]
    if check.op == "Assert":
        check.set_input(0, builder.value("LogicalOr", operand, builder.value("LogicalNot", is_applied)))
    else:
        check.set_input(0, builder.value("Select", is_applied, operand, builder.value("ZerosLike", operand)))


def _zero_what_is_not_finite(use: Use) -> None:
    builder, value = Builder.beside(use.node), use.value
    finite = builder.value("Select", builder.value("IsFinite", value), value, builder.value("ZerosLike", value))
    use.node.set_input(use.position, finite)
