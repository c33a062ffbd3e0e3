"""Assign each update to its training step, and find which updates can wait for that step's flag."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from mprewrite.analysis.training.roles import VariableRole
from mprewrite.analysis.training.steps import Step, Training
from mprewrite.ir.calls import callees
from mprewrite.ir.frames import topological_order
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ir.reachability import closure


@dataclass
class StepWrites:
    """A graph's updates, as writes or as calls that write, each with the steps that it belongs to."""

    waiting: dict[Node, list[Step]] = field(default_factory=dict)
    early: dict[Node, list[Step]] = field(default_factory=dict)  # The gradients wait for these, so they cannot wait.


class SkipPlan:
    """Decides what a skipped step does with each write of a model.

    `by_graph` lists each graph's updates with their steps. `held` are the writes that a skipped step omits. `undone`
    are the writes of temporary changes whose change and undo lie in different steps, and which therefore always run.
    """

    def __init__(self, training: Training, flags: Mapping[Step, Value]) -> None:
        self._training, self._flags = training, flags
        self._step_graphs = {step.graph for step in training.steps}
        self.held = {write for write in training.writes if training.roles.of_write(write) is VariableRole.UPDATE}
        self.undone: dict[Node, bool] = {}  # True if the write saves a term that is added and later subtracted.
        self.by_graph = self._assign()
        self._free_split_changes()
        if self.undone:
            self.held -= self.undone.keys()
            self.by_graph = self._assign()

    def updates_under(self, node: Node) -> list[Node]:
        """Return the held writes that the node is or calls, except those that belong only to a nested step."""
        graphs = closure(callees(node), lambda graph: [f for other in graph for f in callees(other)])
        inner = self._training.flow.with_callees(graph for graph in graphs if graph in self._step_graphs)
        fed = {write for step in self._flags if step.graph is node.graph for write in step.fed_writes} if inner else ()
        writes = (other for graph in graphs for other in graph if graph not in inner or other in fed)
        return [write for write in (node, *writes) if write in self.held]

    def _assign(self) -> dict[Graph, StepWrites]:
        result = {}
        for step_graph in dict.fromkeys(step.graph for step in self._flags):
            before_flag = {
                step: step.before([flag.node]) for step, flag in self._flags.items() if step.graph is step_graph
            }
            writers = {
                node: found for node in self._training.writers_in(step_graph) if (found := self.updates_under(node))
            }
            sort = _at_top_level if step_graph.is_top_level else _in_function
            result[step_graph] = writes = StepWrites()
            for node, steps in sort(writers, before_flag, self._training):
                if waited_for := [step for step in steps if node not in before_flag[step]]:
                    writes.waiting[node] = waited_for
                else:
                    writes.early[node] = steps
        return result

    def _free_split_changes(self) -> None:
        """Let a temporary change and its undo both run, unless one step can skip both."""
        steps_of: dict[Node, set[Step]] = defaultdict(set)
        for writes in self.by_graph.values() if self._training.temporary_changes else ():
            for node, steps in (writes.waiting | writes.early).items():
                for write in self.updates_under(node):
                    steps_of[write].update(steps)
        together = [pair for pair in self._training.temporary_changes if steps_of[pair.change] & steps_of[pair.undo]]
        settled = {write for pair in together for write in (pair.change, pair.undo)}
        for pair in self._training.temporary_changes:
            is_update_too = any(pair.undo in step.fed_writes for step in steps_of[pair.undo] - steps_of[pair.change])
            if pair.undo not in settled and not is_update_too:
                self.undone |= dict.fromkeys((pair.undo, pair.change) if pair.subtracts else (pair.undo,), False)
                self.undone |= dict.fromkeys(pair.stashing, pair.subtracts)


BeforeFlag = Mapping[Step, Mapping[Node, None]]


def _in_function(
    writers: dict[Node, list[Node]], before_flag: BeforeFlag, training: Training
) -> Iterator[tuple[Node, list[Step]]]:
    """Assign every update of a function to exactly one of its steps."""
    steps = list(before_flag)
    if len(steps) == 1:
        yield from ((node, steps) for node in writers)
        return
    position_of = _step_positions(writers, steps, training)
    latest: dict[Node, int] = {}  # The last step that a node waits for. An update cannot belong to an earlier one.
    for node in topological_order(steps[0].graph):
        latest[node] = max((latest[before] for before in node.predecessors()), default=0)
        if node in writers:
            index = max(latest[node], position_of[node])
            latest[node] = latest[node] if node in before_flag[steps[index]] else index
            yield node, [steps[index]]


def _step_positions(writers: dict[Node, list[Node]], steps: list[Step], training: Training) -> dict[Node, int]:
    """Return for each update the position of its step: by its gradients, its variables, or its place in the code."""
    place = {node: i for i, node in enumerate(steps[0].graph)}
    ready = [max((place[training.site_in(v.node, step.graph)] for v in step.finished), default=0) for step in steps]
    fed = [set(step.fed_writes) for step in steps]
    updated = [[place[node] for node, writes in writers.items() if not each.isdisjoint(writes)] for each in fed]
    related = [training.roles.updated_with(step.variables) for step in steps]
    position_of, counters = {}, []
    for node, writes in writers.items():
        variables = [variable for write in writes for variable in training.writes[write]]
        possible = [i for i, each in enumerate(fed) if not each.isdisjoint(writes)]
        possible = possible or [i for i, each in enumerate(related) if not each.keys().isdisjoint(variables)]
        if not possible:
            counters.append(node)
        possible = possible or list(range(len(steps)))
        earlier = [(at, i) for i in possible for at in (ready[i], *updated[i]) if at <= place[node]]
        position_of[node] = max(earlier)[1] if earlier else possible[0]
    if len(counters) == len(steps):  # One each, whether they come before, between or after the updates.
        in_order = sorted(range(len(steps)), key=lambda i: min(updated[i], default=ready[i]))
        position_of.update(zip(counters, in_order, strict=True))
    return position_of


def _at_top_level(
    writers: dict[Node, list[Node]], before_flag: BeforeFlag, training: Training
) -> Iterator[tuple[Node, list[Step]]]:
    """Assign each step the updates downstream of its gradients, and those that are grouped with them."""
    after = {step: step.after(training.site_in(node, step.graph) for node in step.fed_writes) for step in before_flag}
    grouped = {step: step.before(after[step]) for step in before_flag}
    for node in writers:
        steps = [step for step in before_flag if node in after[step]]
        if not steps and (companions := [step for step in before_flag if node in grouped[step]]):
            # Wait only for steps that all of its groups run: waiting for another would require that step's feeds.
            groups = [user for user in closure([node], Node.successors) if any(user in after[s] for s in before_flag)]
            steps = [step for step in companions if all(group in after[step] for group in groups)]
            steps = steps or [step for step in companions if node in before_flag[step]][:1]
        if steps:
            yield node, steps


class StepCallers:
    """The graphs that hold or call a training step (`graphs`), and the callers' own writes (`writers`)."""

    def __init__(self, training: Training, step_graphs: Iterable[Graph]) -> None:
        self._step_graphs = dict.fromkeys(step_graphs)
        self.graphs = training.flow.with_callers(self._step_graphs)
        self.writers: dict[Graph, list[Node]] = {}  # Writes, and calls that write but hold no step.
        for graph in [graph for graph in self.graphs if not graph.is_top_level and graph not in self._step_graphs]:
            calls = self.calls_in(graph)
            if found := [node for node in training.writers_in(graph) if node not in calls]:
                self.writers[graph] = found

    def calls_in(self, graph: Graph) -> list[Node]:
        """Return the graph's calls that lead to a step."""
        return [] if graph in self._step_graphs else [n for n in graph if any(f in self.graphs for f in callees(n))]
