"""Find a model's training steps: their backward passes, the graphs that hold them, and what they update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations

from networkx.utils import UnionFind

from mprewrite import ops
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.training.backward_passes import BackwardPass, backward_passes, in_build_order
from mprewrite.analysis.training.own_scaler import OwnScaler, find_own_scaler
from mprewrite.analysis.training.roles import VariableRoles
from mprewrite.analysis.training.scaled_region import ScaledRegion, looks_backward, tainted_by
from mprewrite.analysis.training.temporary_changes import TemporaryChange, TemporaryChanges
from mprewrite.analysis.training.updates import Updates
from mprewrite.analysis.training.zeros import is_zero
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import VARIANT
from mprewrite.ir.frames import ControlFlowNesting, Frames, common_nesting, loops
from mprewrite.ir.graph import Graph, Node, Use, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure
from mprewrite.ops import CALLERS, LOOPS, NEXT_ITERATIONS


@dataclass(eq=False)
class Step:
    """Backward passes whose updates are applied, or skipped, together."""

    graph: Graph  # The innermost graph that holds, or calls, both the backward passes and the updates.
    region: ScaledRegion
    fed_writes: list[Node]
    variables: list[Variable]
    nesting: ControlFlowNesting  # The v1 loops and branches that hold the whole step.
    back_edges: set[Node]  # The NextIteration nodes of those loops, which lead to the next step.
    head: list[Value] = field(default_factory=list)  # The gradients before the first backward matmul.
    finished: list[Value] = field(default_factory=list)  # The gradients to test, where they leave the region.
    own_scaler: OwnScaler | None = None
    obstacle: str = ""  # Why it cannot be scaled, if it cannot.

    @property
    def name(self) -> str:
        start = self.region.initial_gradients[0].node.origin
        return start if self.graph.is_top_level else f"{self.graph.origin}: {start}"

    def before(self, nodes: Iterable[Node]) -> dict[Node, None]:
        """Return the nodes and all that must run before them within one step."""
        return closure(nodes, lambda node: [other for other in node.predecessors() if other not in self.back_edges])

    def after(self, nodes: Iterable[Node]) -> dict[Node, None]:
        """Return the nodes and all that waits for them within one step."""
        return closure(nodes, lambda node: [other for other in node.successors() if other not in self.back_edges])


class Training:
    """A model's training steps, and the backward passes that end in updates but cannot be scaled."""

    def __init__(self, flow: Flow, use: VariableUse) -> None:
        self.flow, self.use = flow, use
        self.writes = use.live_writes()
        self.passes, forward = backward_passes(flow, self.writes) if self.writes else ([], [])
        self.updates = Updates(flow, self.use, self.writes, [*(each.region for each in self.passes), *forward])
        self.steps = list(self._steps())
        not_from_ones = self._not_from_ones(forward) if self.writes else []
        is_fed_back = forward and self.updates.take_outside_gradients()
        exported = [region.initial_gradients[0] for region in forward] if is_fed_back else []
        # For each reason why a backward pass cannot become a step: the first node of one such pass, and the reason.
        self.unscalable_passes = [(value.node, "it does not begin with ones") for value in not_from_ones[:1]]
        self.unscalable_passes += [
            (start.node, "its gradients leave the graph on their way to the update") for start in exported[:1]
        ]
        self.unscalable_gradients = tainted_by([*not_from_ones, *exported], flow)

    @property
    def trains(self) -> bool:
        return bool(self.steps or self.unscalable_passes)

    @cached_property
    def gradients(self) -> dict[Value, None]:
        """Every tensor that is computed from a backward pass that ends in updates."""
        return {value: None for step in self.steps for value in step.region.tainted} | self.unscalable_gradients

    @cached_property
    def roles(self) -> VariableRoles:
        backward = {value: None for step in self.steps for value in step.region.values}
        backward |= {value: None for value in self.unscalable_gradients if looks_backward(value.node)}
        return VariableRoles(self.updates.influence, self.gradients, backward, self.updates.from_slots, self._order)

    @cached_property
    def temporary_changes(self) -> list[TemporaryChange]:
        return TemporaryChanges(self.flow, self.use, self.writes, self._order).pairs

    @cached_property
    def _order(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(in_build_order(self.flow))}

    def writers_in(self, graph: Graph) -> list[Node]:
        """Return the graph's writes, and its calls under which something is written."""
        writing = self.flow.with_callers(node.graph for node in self.writes)
        return [node for node in graph if node in self.writes or any(f in writing for f in callees(node))]

    def out_of_reach(self, step: Step, graph: Graph) -> dict[Node, None]:
        """Return the nodes of one of the step's graphs that its flag must not wait for.

        They follow a write that its gradients do not follow, or at the top level need another feed or effect.
        """
        needed = step.before(value.node for value in step.region.values if value.node.graph is graph)
        barriers = self.writers_in(graph)
        if graph.is_top_level:
            reads = ops.STORED | ops.RESOURCE_READS
            barriers += [n for n in graph if n.op in ops.PLACEHOLDERS or (n.is_stateful and n.op not in reads)]
        return step.after(node for node in barriers if node not in needed)

    def site_in(self, node: Node, outer: Graph) -> Node:
        """Return the node itself if it lies in `outer`, or else the call in `outer` under which it runs."""
        return next(iter(self.path_from(outer, node.graph)), node)

    def path_from(self, outer: Graph, graph: Graph) -> list[Node]:
        """Return the calls that lead from `outer` down to `graph`."""
        path: list[Node] = []
        while graph is not outer:
            below = self.flow.with_callees([outer])
            path.insert(0, next(site for site in self.flow.sites[graph] if site.graph in below))
            graph = path[0].graph
        return path

    def _common_graph(self, backward: BackwardPass) -> Graph | None:
        """Return the innermost graph that holds, or calls, both a backward pass and its updates."""
        graphs = dict.fromkeys([backward.initial_gradient.node.graph, *(node.graph for node in backward.fed_writes)])
        callers = [self.flow.with_callers([graph]) for graph in graphs]
        common = [graph for graph in callers[0] if all(graph in others for others in callers)]
        return min(common, key=lambda graph: len(self.flow.with_callees([graph])), default=None)

    def _without_outer_metrics(self, backward: BackwardPass) -> BackwardPass:
        """Leave out the scalars that a step's callers write from its results, such as a sum of gradient norms."""
        tensors = [node for node in backward.fed_writes if any(v.shape != () for v in self.writes[node])]
        has_both = 0 < len(tensors) < len(backward.fed_writes)
        graph = self._common_graph(replace(backward, fed_writes=tensors)) if has_both else None
        if graph is None:
            return backward
        below = self.flow.with_callees([graph])
        outer = [node for node in backward.fed_writes if node.graph not in below]
        if any(self.updates.feeds_a_pass(variable) for node in outer for variable in self.writes[node]):
            return backward
        return replace(backward, fed_writes=[node for node in backward.fed_writes if node not in outer])

    def _steps(self) -> Iterator[Step]:
        by_graph: dict[Graph, list[BackwardPass]] = {}
        for backward in map(self._without_outer_metrics, self.passes):
            graph = self._common_graph(backward) or backward.initial_gradient.node.graph.program.main
            by_graph.setdefault(graph, []).append(backward)
        for graph, passes in by_graph.items():
            yield from (self._step(graph, group) for group in self._groups(graph, passes))

    def _step(self, graph: Graph, passes: list[BackwardPass]) -> Step:
        flow, frames = self.flow, Frames(graph)
        starts = [backward.initial_gradient for backward in passes]
        region = ScaledRegion(starts, flow, flow.with_callers([graph]), self.updates.from_slots)
        fed = list(dict.fromkeys(node for backward in passes for node in backward.fed_writes))
        ends = [node for node in (*(start.node for start in starts), *fed) if node.graph in flow.with_callees([graph])]
        nesting = common_nesting([frames.of_node(self.site_in(node, graph)) for node in ends])
        back_edges = {n for n in graph if n.op in NEXT_ITERATIONS and set(loops(frames.of_node(n))) <= set(nesting)}
        variables = list(dict.fromkeys(variable for node in fed for variable in self.writes[node]))
        step = Step(graph, region, fed, variables, nesting, back_edges)
        matmuls = [value for value in region.values if value.node.op in ops.MATMULS]
        late = flow.downstream(matmuls, lambda use: use.value in region.values)
        step.head = [value for value in region.values if value not in late]
        step.finished = self._finished(step)
        step.own_scaler = find_own_scaler(region, step.head, flow, self.use)
        step.obstacle = self._obstacle(step)
        return step

    def _finished(self, step: Step) -> list[Value]:
        """Return the gradients to test for overflow: those that leave the region toward an update.

        One that is only fetched does not count. One that picks elements or a branch does, because the model's own
        `where(is_finite(g), g, 0)` would hide an overflow.
        """
        flow, writes = self.flow, set(step.fed_writes)
        operands = (use.value for node in step.fed_writes for use in node.reads() if carries_numbers(use))
        needed = flow.upstream(operands, lambda use: use.node.op not in ops.SHAPE_READERS)
        feeding = (use for use in step.region.exits() if use.node in writes or needed.keys() & flow.targets(use))
        return list(dict.fromkeys(use.value for use in feeding))

    def _groups(self, graph: Graph, passes: list[BackwardPass]) -> list[list[BackwardPass]]:
        """Group backward passes into steps.

        Passes that feed one write are one step. In a function so are those that wait for the same updates, unless
        they are independent. So is a pass that perturbs the weights, with those that run before that is undone.
        """
        same: UnionFind[object] = UnionFind()
        for i, backward in enumerate(passes):
            same.union(i, *backward.fed_writes)
        below = self.flow.with_callees([graph])
        stages = [0] * len(passes)
        if len(passes) > 1:
            updates = {self.site_in(n, graph) for other in passes for n in other.fed_writes if n.graph in below}
            ahead = []
            in_stage: dict[frozenset[Node], list[int]] = defaultdict(list)
            for i, backward in enumerate(passes):
                ends = [self.site_in(v.node, graph) for v in backward.region.values if v.node.graph in below]
                ahead.append(closure(ends, Node.predecessors).keys() - ends)
                if not graph.is_top_level:
                    stages[i] = len(earlier := frozenset(updates & ahead[i]))
                    in_stage[earlier].append(i)
            for members in (members for members in in_stage.values() if len(members) > 1):
                for i, j in self._dependent(graph, {i: passes[i] for i in members}):
                    same.union(i, j)
            for pair in self.temporary_changes:
                if pair.change.graph in below and pair.undo.graph in below:
                    change, undo = self.site_in(pair.change, graph), self.site_in(pair.undo, graph)
                    perturbing = [i for i, each in enumerate(passes) if each.region.tainted.keys() & pair.terms]
                    perturbed = [i for i, nodes in enumerate(ahead) if change in nodes and undo not in nodes]
                    if perturbing and perturbed:
                        same.union(*perturbing, *perturbed)
        groups: dict[object, list[BackwardPass]] = {}
        for i in sorted(range(len(passes)), key=stages.__getitem__):
            groups.setdefault(same[i], []).append(passes[i])
        return list(groups.values())

    def _dependent(self, graph: Graph, passes: dict[int, BackwardPass]) -> Iterator[tuple[int, int]]:
        """Yield the pairs of passes that share gradients, weights or optimizer state, or whose updates are ordered."""
        below = self.flow.with_callees([graph])
        state = {i: self.updates.state_of(each.fed_writes) for i, each in passes.items()}
        sites = {i: [self.site_in(n, graph) for n in each.fed_writes if n.graph in below] for i, each in passes.items()}
        later = {i: closure(nodes, Node.successors) for i, nodes in sites.items()}
        reduced_on = {
            i: {value.node.device for value in each.region.values if value.node.op in ops.COLLECTIVES}
            for i, each in passes.items()
        }
        for i, j in permutations(passes, 2):
            # No edge shows that the replicas of one process share their gradients.
            are_replicas = reduced_on[i] and reduced_on[j] - reduced_on[i]
            shared = (
                (state[i], state[j]),
                (later[i], sites[j]),
                (passes[i].region.values, passes[j].region.tainted),
            )
            if are_replicas or any(not ours.keys().isdisjoint(theirs) for ours, theirs in shared):
                yield i, j

    def _obstacle(self, step: Step) -> str:
        """Return why the step cannot be scaled, or "" if it can."""
        if any(variable in self.use.fed_variables for variable in step.variables):
            return "its variables are inputs of the graph, so nothing would initialize a scale; use mprewrite.function"
        region, step_graph = step.region, step.graph
        below = self.flow.with_callees([step_graph])
        edges: list[Use] = [*region.exits(), *region.entries()]
        graphs = dict.fromkeys(node.graph for node in (*(value.node for value in region.values), *step.fed_writes))
        if any(graph not in below for graph in graphs):
            return "its gradients and its updates lie in functions that nothing calls together"
        for site in [site for graph in graphs if graph is not step_graph for site in self.path_from(step_graph, graph)]:
            if site.op not in CALLERS:
                return f"it passes through {site.name}, which calls a function by its bare name"
        for use in edges:
            if use.value.dtype == VARIANT or use.port.argument == "flow_in":
                return f"{use.node.name} mixes gradients with other values in a tensor list or array"
        checked = step.before(self.site_in(value.node, step_graph) for value in step.finished)
        frames = Frames(step_graph)
        for write in step.fed_writes:
            # Any other early write is undone on a skipped step. One bad iteration must not undo a whole loop.
            node, sites = self.site_in(write, step_graph), self.path_from(step_graph, write.graph)
            if node in checked and (frames.of_node(node) != step.nesting or any(s.op in LOOPS for s in sites)):
                return f"{write.name} is applied before the gradients are complete"
        return ""

    def _not_from_ones(self, forward: list[ScaledRegion]) -> list[Value]:
        """Return the gradients that reach an update but do not start from ones: from a fed tensor, for example."""
        known: set[Value] = set()
        for region in (*forward, *(step.region for step in self.steps)):
            known.update(region.tainted, region.prerequisites())
        trained = [node for node, written in self.writes.items() if any(v.trainable is not False for v in written)]
        updates = self.flow.upstream(use.value for node in self.writes for use in node.reads() if carries_numbers(use))
        starts = [
            value
            for value in updates
            if value not in known and value.node.op not in ops.MOVEMENT and value.node.inputs
            if looks_backward(value.node) and any(map(carries_numbers, value.node.reads()))
            if not is_zero(value, self.flow)
        ]
        return starts if trained else []
