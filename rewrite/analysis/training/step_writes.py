"""Which writes belong to which training step, and which of them can wait for its flag."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from mprewrite import ops
from mprewrite.analysis.training.steps import Step, Training
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure

_INPUT_OPS = re.compile("IteratorGetNext|QueueDequeue|ReaderRead|PyFunc|Unstage")  # Each begins a family of op names.


@dataclass
class StepWrites:
    """A graph's writes, split into those that wait for a step's flag and those that cannot."""

    waiting: dict[Node, list[Step]] = field(default_factory=lambda: defaultdict(list))  # Writes, or calls that write.
    early: list[Node] = field(default_factory=list)  # These run with a step but cannot wait for it.


def step_writes(home: Graph, flags: Mapping[Step, Value], training: Training) -> StepWrites:
    """Assign the writes in `home` to its steps. `flags` holds those steps, in the order in which they run."""
    writers = training.writers_in(home)
    ahead = {step: step.ahead_of([flag.node]) for step, flag in flags.items()}
    fed = {step: [training.in_home(node, home) for node in step.fed_writes] for step in flags}
    if home.is_top_level:
        return _at_top_level({node: training.writes.get(node, []) for node in writers}, ahead, fed)
    return _in_function(writers, ahead, fed)


def _data_predecessors(node: Node) -> list[Node]:
    return [value.node for value in node.inputs if not value.port.is_ref and value.node.op != "_Arg"]


def _in_function(writers: list[Node], ahead: dict[Step, dict[Node, None]], fed: dict[Step, list[Node]]) -> StepWrites:
    """Assign every write of a function to a step; where one step follows another, to the one that it serves."""
    result, steps = StepWrites(), list(fed)
    behind = {step: step.behind(fed[step]) for step in steps}
    inputs = {
        step: closure([node for node in writers if node in behind[step]], _data_predecessors) for step in steps[1:]
    }
    for node in writers:
        possible = [step for step in steps if node not in ahead[step]]
        if len(possible) > 1:
            followed = [step for step in possible if node in behind[step]]
            # A step counter follows no gradient, but what it reads does feed its own step's updates.
            sources = [source for source in closure([node], Node.predecessors) if source.op in ops.RESOURCE_READS]
            served = [step for step in possible[1:] if any(source in inputs[step] for source in sources)]
            possible = followed or served or possible[:1]
        if possible:
            result.waiting[node].append(possible[-1])
        else:
            result.early.append(node)
    return result


def _at_top_level(
    writers: dict[Node, list[Variable]], ahead: dict[Step, dict[Node, None]], fed: dict[Step, list[Node]]
) -> StepWrites:
    """Assign to each step the writes downstream of its gradients, and the unfed writes that are grouped with them.

    A grouped write to a trained variable belongs to the step even if fed, as sparse weight decay is by its indices.
    """
    result = StepWrites()
    graph = next(iter(writers)).graph
    inputs = [node for node in graph if node.op in ("Placeholder", "PlaceholderV2") or _INPUT_OPS.match(node.op)]
    needs_input = closure(inputs, Node.successors)
    behind = {step: step.behind(fed[step]) for step in fed}
    grouped = {step: step.ahead_of(behind[step]) for step in fed}
    after_matmul = closure([node for node in graph if node.op in ops.MATMULS], Node.successors)
    trained = {variable for step in fed for node in behind[step] for variable in writers.get(node, [])}
    for node, written in writers.items():
        steps = [step for step in fed if node in behind[step] and node not in ahead[step]]
        companions = [step for step in fed if node in grouped[step]]
        if not steps and companions and (node not in needs_input or trained.intersection(written)):
            # Waiting for a step that its group does not always run would demand that step's feeds.
            groups = [user for user in closure([node], Node.successors) if any(user in behind[s] for s in fed)]
            steps = [s for s in companions if node not in ahead[s] and all(group in behind[s] for group in groups)]
        if steps:
            result.waiting[node] = steps
        elif node in needs_input and (companions or node in after_matmul):
            result.early.append(node)
    return result
