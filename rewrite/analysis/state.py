"""What one call of a model can leave behind for the next: variables, random generators and lookup tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Node

_TABLES = -1  # They are not told apart.
_TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove", "LookupTableImport")


class State:
    """Finds the changing state that ops read and write. Each piece has a number, as variables may share a name."""

    def __init__(self, flow: Flow, use: VariableUse) -> None:
        self._read: dict[Node, set[int]] = defaultdict(set)
        self._written: dict[Node, set[int]] = defaultdict(set)
        for number, (variable, accesses) in enumerate(use.of.items()):
            draws = [] if variable.dtype in FLOATS else accesses.escapes  # A generator's ops take its handle.
            for access in (*accesses.writes, *draws):
                self._written[access.node].add(number)
            for access in accesses.reads if accesses.writes else ():
                self._read[access.node].add(number)
        for node in flow.live_nodes:
            if node.op.startswith("LookupTable"):
                (self._written if node.op.startswith(_TABLE_WRITES) else self._read)[node].add(_TABLES)

    @property
    def can_change(self) -> bool:
        return bool(self._written)

    def read_by(self, nodes: Collection[Node]) -> frozenset[int]:
        return _pieces(self._read, nodes)

    def written_by(self, nodes: Collection[Node]) -> frozenset[int]:
        return _pieces(self._written, nodes)


def _pieces(by_node: Mapping[Node, set[int]], nodes: Collection[Node]) -> frozenset[int]:
    return frozenset(number for node in nodes for number in by_node.get(node, ()))
