"""How much arithmetic a GPU does for a model, op by op, and how much of it is in half."""

from __future__ import annotations

import re
from collections.abc import Iterator

from mprewrite import ops
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.implementations import alternatives, prefers_gpu
from mprewrite.analysis.multiply_adds import MultiplyAdds
from mprewrite.analysis.variables.use import VariableUse, is_write
from mprewrite.ir.calls import callees, reachable_functions, referenced_functions
from mprewrite.ir.dtypes import FLOATS, HALVES
from mprewrite.ir.graph import Graph, Node
from mprewrite.ir.reachability import closure
from mprewrite.ops import BRANCHES

_HEAVY_IN_MODULE = re.compile(rb"dot_general|dot_v\d|hlo\.dot|convolution")  # Bytecode spells op names as text too.
_COMPUTES_NOTHING = ops.MOVEMENT | ops.SHAPE_READERS | ops.STORED | ops.PLACEHOLDERS | ops.CALLERS | {"Cast"}


def computes(node: Node) -> bool:
    """Return whether the node does more than store, move or cast tensors."""
    return not (node.op in _COMPUTES_NOTHING or node.op.startswith(("Save", "Restore")) or is_write(node))


def is_heavy(node: Node) -> bool:
    """Whether it multiplies float matrices or convolves, by itself or within something that we cannot look into."""
    if node.op not in ops.HALF_BY_DEFAULT and node.op not in ops.SEALED_MATMULS:
        return False
    if node.op == "XlaCallModule":
        return bool(_HEAVY_IN_MODULE.search(node.attr("module").s))
    return any(value.dtype in FLOATS for value in (*node.inputs, *node.outputs))


def is_half(node: Node) -> bool:
    """Whether a heavy op multiplies in half. A module's operands say nothing of what happens inside it."""
    dtypes = [value.dtype for value in (*node.inputs, *node.outputs) if value.dtype in FLOATS]
    return node.op != "XlaCallModule" and dtypes[0] in HALVES


def hides_layers(node: Node) -> bool:
    """Return whether a dataset op's function, where no pass goes, multiplies matrices and reads variables."""
    if "Dataset" not in node.op:
        return False
    held = {inner.op for function in reachable_functions(referenced_functions(node)) for inner in function}
    return bool(held & ops.MATMULS and held & ops.RESOURCE_READS)


def gpu_path(flow: Flow) -> dict[Graph, None]:
    """The graphs that a GPU runs once TensorFlow has chosen among implementations, without input pipelines."""
    others = alternatives(flow.model)

    def entered(graph: Graph) -> Iterator[Graph]:
        for node in graph if graph.program.functions else ():
            for function in _taken_on_gpu(node):
                yield next(filter(prefers_gpu, (function, *others.get(function, ()))), function)

    return closure(filter(flow.is_public, flow.model.graphs()), entered)


def _taken_on_gpu(node: Node) -> list[Graph]:
    if "Dataset" in node.op and not hides_layers(node):
        return []
    if node.op not in BRANCHES or not (branches := callees(node)):
        return referenced_functions(node)
    selector = node.inputs[0].node
    if selector.op == "DeviceIndex":  # The last branch serves every device that is not named.
        devices = list(selector.attr("device_names").list.s)
        return branches[devices.index(b"GPU") if b"GPU" in devices else -1 :][:1]
    # Keras falls back from cuDNN only for masks that are not right-padded.
    return [branch for branch in branches if any(inner.op.startswith("CudnnRNN") for inner in branch)] or branches


class Work:
    """The heavy ops that a GPU runs for a model, and how the arithmetic divides among them."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._graphs = flow, gpu_path(flow)
        self.heavy = [node for graph in self._graphs for node in graph if is_heavy(node)]

    def shares(self) -> dict[Node, float]:
        """Each heavy op's part of all multiply-adds, by estimate."""
        multiply_adds = MultiplyAdds(self._flow, VariableUse(self._flow), self._graphs)
        amounts = {node: multiply_adds.of(node) for node in self.heavy}
        total = sum(amounts.values())
        return {node: amount / total for node, amount in amounts.items()}

    def half_share(self) -> float:
        """Return the share of all multiply-adds that is done in half, from 0 to 1."""
        half = list(filter(is_half, self.heavy))
        if len(half) in (0, len(self.heavy)):
            return float(bool(half))
        return sum(map(self.shares().__getitem__, half))

    def out_of_reach(self) -> list[Node]:
        """The heavy ops that are not half, and that no pass can make so."""
        live = self._flow.live_graphs
        return [n for n in self.heavy if not is_half(n) and (n.op in ops.SEALED_MATMULS or n.graph not in live)]
