"""The state that loss-scale, finite-check and conditional-apply share for one training step."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache

from mprewrite.analysis.training.losses import losses_of
from mprewrite.analysis.training.risky_updates import RiskyUpdates, risky_updates
from mprewrite.analysis.training.roles import VariableRoles
from mprewrite.analysis.training.steps import Step, Training
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import pass_into, return_flag
from mprewrite.ir.dtypes import BOOL
from mprewrite.ir.frames import Branch, ControlFlowNesting, Frames, Loop, loops
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ir.model import Variable
from mprewrite.ops import ENTERS
from mprewrite.passes.training.next_scale import Signals


@dataclass(eq=False)
class StepState:
    """What the three training passes have added to one step: its variables, its scale and its flag.

    It also passes tensors between the step's level (its graph, inside its v1 loops and branches) and the calls,
    loops and branches within the step.
    """

    step: Step
    training: Training
    variables: dict[str, Variable] = field(default_factory=dict)  # By name: loss_scale, good_steps, skipped_steps.
    scale: Value | None = None
    checked: list[Value] = field(init=False)
    roles: VariableRoles = field(init=False)
    losses: list[Value] = field(init=False)
    risky: RiskyUpdates = field(init=False)
    flag: Value | None = None  # Whether the step is applied. It waits for the signals.
    signals: Signals | None = None
    _passed: dict[tuple[Value, Node], dict[Graph, Value]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.frames = cache(Frames)
        self._carry = cache(lambda value, nesting: _carry_in(value, self._levels(value.node.graph, nesting)))
        step, frames = self.step, self.frames(self.step.graph)
        self.nesting, self.checked = step.nesting, step.finished
        self.roles = self.training.roles  # Computed now, before edits that would mislead the analysis.
        self.losses, self.risky = losses_of(step, self.training), risky_updates(step, self.training)
        inside = [v for v in step.region.values if v.node.graph is step.graph and frames.of_value(v) == self.nesting]
        # Builds what happens once per step, also where the step lies in a v1 loop or branch.
        self.builder = Builder(step.graph).within(inside[0]) if self.nesting and inside else Builder(step.graph)

    def _levels(self, graph: Graph, nesting: ControlFlowNesting) -> ControlFlowNesting:
        return nesting[len(self.nesting) :] if graph is self.step.graph else nesting

    def enter(self, value: Value) -> Value:
        """Pass a tensor from the outermost level of the step's graph into the step's v1 loops and branches."""
        return _carry_in(value, self.nesting)

    def bring(self, value: Value, place: Value | Node) -> Value:
        """Pass a tensor from the step's level to where `place` lies, through calls, loops and branches."""
        node = place.node if isinstance(place, Value) else place
        path = self.training.path_from(self.step.graph, node.graph)
        for call, below in zip(path, [*(site.graph for site in path[1:]), node.graph], strict=False):
            if (value, call) not in self._passed:
                carried = self._carry(value, self.frames(call.graph).of_node(call))
                self._passed[value, call] = pass_into(call, carried, "mprewrite_step_input")
            value = self._passed[value, call][below]
        frames = self.frames(node.graph)
        return self._carry(value, frames.of_value(place) if isinstance(place, Value) else frames.of_node(place))

    def collect(self, flag: Value, nesting: ControlFlowNesting) -> Value:
        """Pass a flag from anywhere within the step out to the step's level."""
        path = self.training.path_from(self.step.graph, flag.node.graph)
        while True:
            graph = flag.node.graph
            flag = _carry_out(flag, self._levels(graph, nesting), self.frames(graph))
            if not path:
                return flag
            call = path.pop()
            flag, nesting = return_flag(call, flag), self.frames(call.graph).of_node(call)


def _is_loop_body(level: Loop | Branch) -> bool:
    return isinstance(level, Branch) and level.predicate.node.op == "LoopCond"


def _enter(builder: Builder, value: Value, loop: Loop, is_constant: bool) -> Value:
    frame = loop.frame.decode()
    return builder.value(
        "Enter", value, frame_name=frame, is_constant=is_constant, parallel_iterations=loop.parallel_iterations
    )


def _carry_in(value: Value, levels: ControlFlowNesting) -> Value:
    """Return `value` passed into the given loops and branches, which are listed outermost first."""
    builder = Builder(value.node.graph)
    for level in levels:
        if isinstance(level, Loop):
            value = _enter(builder, value, level, is_constant=True)
        elif not _is_loop_body(level):
            value = builder.node("Switch", value, level.predicate).outputs[level.side]
    return value


def _carry_out(flag: Value, levels: ControlFlowNesting, frames: Frames) -> Value:
    """Return a flag outside the levels that is true unless `flag` was false in some iteration or taken branch."""
    builder = Builder(flag.node.graph)
    for level in reversed(levels):
        if isinstance(level, Loop):
            flag = _accumulate(builder.graph, flag, level, frames)
        elif not _is_loop_body(level):
            untaken = builder.node("Switch", level.predicate, level.predicate).outputs[1 - level.side]
            flag = builder.value("Merge", [flag, builder.within(untaken).constant(True, BOOL)])
    return flag


def _accumulate(graph: Graph, flag: Value, loop: Loop, frames: Frames) -> Value:
    members = [node for node in graph if node.op in ENTERS or node.op == "LoopCond"]
    members = [node for node in members if not node.is_added and loops(frames.of_node(node))[-1:] == [loop]]
    condition = next(node.output for node in members if node.op == "LoopCond")
    entering = next(node.inputs[0] for node in members if node.op in ENTERS and not node.attr("is_constant").b)
    builder = Builder(graph)
    start = _enter(builder, builder.within(entering).constant(True, BOOL), loop, is_constant=False)
    merge = builder.node("Merge", [start, start])
    finished, running = builder.node("Switch", merge.output, condition).outputs
    merge.set_input(1, builder.value("NextIteration", builder.value("LogicalAnd", running, flag)))
    return builder.value("Exit", finished)
