"""Editing a training step, whose control edges and order of nodes both carry meaning."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import takewhile

from mprewrite.ir.graph import Node, Value
from mprewrite.passes.context import Context
from mprewrite.passes.simplify.editor import Editor


class StepEditor(Editor):
    """Keeps nodes in the order of the user's code, by which the analyses tell backward passes and counters apart."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._places: dict[Node, tuple[float, ...]] = {
            node: (place,) for graph in self.graphs for place, node in enumerate(graph.nodes.values())
        }

    def place_at(self, old: Iterable[Node]) -> list[Node]:
        """Put the nodes that were added since the last call where the last of these stands. Return them."""
        last = max(old, key=self._place_of)
        added = list(takewhile(lambda node: node not in self._places, reversed(last.graph.nodes.values())))
        self._places |= {node: (*self._place_of(last), -age) for age, node in enumerate(added)}
        return added

    def _place_of(self, node: Node) -> tuple[float, ...]:
        return self._places.get(node, (math.inf,))

    def replace_ordered(self, old: Value, new: Value) -> None:
        """Do as `replace` does, and let what waited for the old node wait for the new. The old one waits no longer."""
        for user in list(old.node.control_users):
            user.drop_control(old.node)
            user.add_control(new.node)
        for before in list(old.node.controls):
            old.node.drop_control(before)
        self.replace(old, new)

    def discard_ordered(self, nodes: Iterable[Node]) -> None:
        """Do as `discard` does, even to nodes that wait for others. The caller has kept whatever order matters."""
        self._discard(nodes, lambda node: True)

    def finish(self) -> None:
        super().finish()
        for graph in dict.fromkeys(node.graph for node in self._places):
            graph.nodes = dict(sorted(graph.nodes.items(), key=lambda item: self._place_of(item[1])))
