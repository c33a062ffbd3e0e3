"""Where a node lies in v1 control flow: within which loops, and on which side of which branches."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.ops import ENTERS, EXITS, MERGES, NEXT_ITERATIONS, SWITCHES, V1_CONTROL_FLOW


class Loop(NamedTuple):
    frame: bytes
    parallel_iterations: int


class Branch(NamedTuple):
    predicate: Value
    side: int


Context = tuple[Loop | Branch, ...]


class Frames:
    """The contexts of a graph's nodes at the time of asking. A node added later has its inputs' context."""

    def __init__(self, graph: Graph) -> None:
        self._contexts: dict[Node, Context] = {}
        self.has_control_flow = any(node.op in V1_CONTROL_FLOW for node in graph.nodes.values())
        if self.has_control_flow:
            for node in topological_order(graph):
                self._contexts[node] = self._derive(node)

    def of_node(self, node: Node) -> Context:
        if self.has_control_flow and node not in self._contexts:
            self._contexts[node] = self._derive(node)
        return self._contexts.get(node, ())

    def of_value(self, value: Value) -> Context:
        context = self.of_node(value.node)
        if value.node.op in SWITCHES:
            branch = Branch(_predicate(value.node), value.index)
            return context if branch in context else (*context, branch)
        return context

    def in_loop(self, node: Node) -> bool:
        return bool(loops(self.of_node(node)))

    def _derive(self, node: Node) -> Context:
        around = [self.of_value(value) for value in node.inputs if value.node.op not in NEXT_ITERATIONS]
        if node.op in MERGES:
            return common_context(around)
        context = max([*around, *map(self.of_node, node.controls)], key=len, default=())
        if node.op in ENTERS:
            return (*context, Loop(node.attr("frame_name").s, node.attr("parallel_iterations").i))
        if node.op in EXITS:
            return context[: max((i for i, level in enumerate(context) if isinstance(level, Loop)), default=0)]
        return context


def loops(context: Context) -> list[Loop]:
    return [level for level in context if isinstance(level, Loop)]


def common_context(contexts: list[Context]) -> Context:
    shortest = min(contexts, key=len, default=())
    for depth, level in enumerate(shortest):
        if any(context[depth] != level for context in contexts):
            return shortest[:depth]
    return shortest


def _predicate(switch: Node) -> Value:
    predicate = switch.inputs[1]
    while predicate.node.op == "Identity":
        predicate = predicate.node.inputs[0]
    return predicate


def topological_order(graph: Graph) -> list[Node]:
    """Producers before consumers, ignoring the back edges of loops. Nodes on a true cycle are left out."""
    waiting = {node: sum(before.op not in NEXT_ITERATIONS for before in node.predecessors()) for node in graph}
    ready = deque(node for node, count in waiting.items() if count == 0)
    order = []
    while ready:
        order.append(node := ready.popleft())
        if node.op not in NEXT_ITERATIONS:
            for after in node.successors():
                waiting[after] -= 1
                if waiting[after] == 0:
                    ready.append(after)
    return order
