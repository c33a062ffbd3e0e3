"""Reading patterns off a model, and putting cheaper ops in their place without changing what a name means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from mprewrite import ops
from mprewrite.analysis.flow import Flow, is_composite
from mprewrite.analysis.implementations import is_swappable
from mprewrite.analysis.shapes import Shapes
from mprewrite.analysis.training.scaled_region import has_backward_scope
from mprewrite.analysis.variables.use import is_write
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.edit.fetch_adapters import make_fetch_only
from mprewrite.edit.retyping import hand_over_name, is_fetch_adapter, withdraw_name
from mprewrite.ir.dtypes import FLOAT32, Array
from mprewrite.ir.frames import Frames, topological_order
from mprewrite.ir.graph import ARGUMENT, RESULT, SCOPE, Graph, Node, Use, Value
from mprewrite.ir.reachability import closure
from mprewrite.passes.context import Context
from mprewrite.passes.selection import user_choices

ADDS = frozenset({"Add", "AddV2"})
COPIES = frozenset({"Identity", "Snapshot"})


class Editor:
    """Says which nodes may be rewritten, and does the bookkeeping when one is.

    A rewrite builds new nodes beside the old ones and calls `replace`. Old nodes that lose their last reader go,
    unless users may fetch them by name: those stay as they are, `retired`, and only such a fetch runs them.
    """

    def __init__(self, context: Context) -> None:
        self.context, self.model = context, context.model
        self.shapes = Shapes(self.model)
        self.edits = 0
        self.retired: set[Node] = set()
        self._settled_at = 0
        self._choices = user_choices(self.model, context.options)
        self._fed = {value.node for program in self.model.programs for value in program.fed_values()}
        self._fed.update(node for program in self.model.programs for node in program.main if _is_feedable_scalar(node))
        self._captured = {node for program in self.model.programs for node in program.captured_nodes()}
        self._named = self.model.named_nodes() | self._captured
        self._frames = cache(Frames)
        self._orders: dict[Graph, tuple[int, list[Node]]] = {}  # Each holds until the next edit.
        flow = self.flow
        # What a runtime or converter may swap for another implementation takes its weights as they were.
        fixed = flow.with_callees(graph for graph in flow.live_graphs if is_swappable(graph) or is_composite(graph))
        self.graphs = [graph for graph in flow.live_graphs if graph not in fixed]

    @property
    def flow(self) -> Flow:
        return self.context.analyses.flow

    def settle(self) -> None:
        """Bring the analyses up to date. Between two calls, they describe the model as it was at the first."""
        if self.edits != self._settled_at:
            self.context.drop_analyses()
            self._settled_at = self.edits

    def finish(self) -> None:
        """Make the retired nodes fetch-only. No edit may follow."""
        for program in self.model.programs:
            make_fetch_only(program.main, self.retired)

    def nodes(self, kinds: Iterable[str]) -> Iterator[Node]:
        """Yield the float32 nodes of these op types that may be rewritten, producers first."""
        wanted = frozenset(kinds)
        for graph in self.graphs:
            if any(node.op in wanted for node in graph.nodes.values()):
                for node in self._in_order(graph, wanted):
                    is_there = graph.nodes.get(node.name) is node and node not in self.retired
                    if is_there and node.output.dtype == FLOAT32 and self.is_plain(node):
                        yield node

    def _in_order(self, graph: Graph, kinds: frozenset[str]) -> list[Node]:
        if self._orders.get(graph, (None,))[0] != self.edits:
            self._orders[graph] = self.edits, topological_order(graph)
        return [node for node in self._orders[graph][1] if node.op in kinds]

    def is_fed(self, node: Node) -> bool:
        return node in self._fed

    def is_kept(self, node: Node) -> bool:
        """Return whether the user asked for the node to stay float32."""
        return node in self._choices and not self._choices[node][0]

    def is_selected(self, node: Node) -> bool:
        """Return whether one of the user's patterns chooses the node's dtype."""
        return node in self._choices

    def is_plain(self, node: Node) -> bool:
        """Return whether the node may be replaced: it is not fed, ordered, conditional or selected by the user."""
        if node in self._fed or node.controls or node.control_users or is_fetch_adapter(node):
            return False
        # A matmul outlives its rewrite, so the user's wish for half still finds it.
        is_selected = self.is_kept(node) if node.op in ops.MATMULS else self.is_selected(node)
        return not is_selected and self.is_unconditional(node)

    def is_unconditional(self, node: Node) -> bool:
        """Return whether the node lies outside v1 loops and branches, where a new constant could not reach it."""
        return not self._frames(node.graph).of_node(node)

    def producer(self, value: Value, *kinds: str) -> Node | None:
        """Return the plain node of one of these op types that computes `value`, looking through copies."""
        node = self.source(value).node
        return node if node.op in kinds and self.is_plain(node) else None

    def source(self, value: Value) -> Value:
        """Return the tensor of the same graph that `value` copies, or `value` itself."""
        while value.node.op in COPIES and self.is_plain(value.node) and not value.node.inputs[0].port.is_ref:
            value = value.node.inputs[0]
        return value

    def readers(self, value: Value) -> list[Use]:
        """Return the uses that a run depends on and that see the tensor's elements, not just its shape."""
        return [use for use in self._live_uses(value) if use.node.op not in ops.SHAPE_READERS]

    def _live_uses(self, value: Value) -> list[Use]:
        return [use for use in value.uses if use.node not in self.retired]

    def sole_reader(self, value: Value) -> Use | None:
        """Return the one use of a tensor, if it is by a plain node and nothing else can see the tensor."""
        readers = self.readers(value)
        if len(readers) != 1 or value.node in self._named or not self.is_plain(readers[0].node):
            return None
        return readers[0]

    def is_named(self, node: Node) -> bool:
        return node in self._named

    def replace(self, old: Value, new: Value) -> None:
        """Give everything that reads `old` the equal tensor `new` instead."""
        self.edits += 1
        node = old.node
        if new.shape is None and len(new.node.outputs) == 1:
            state_shape(new, old.shape)
        is_end = node.is_public and (node in self._named or not self._live_uses(old))
        if node not in self._captured:
            old.replace_uses(new, lambda use: use.node is not new.node)
        if is_end or node in self._captured:
            self._answer_to_name(old, new)
        else:
            self.discard([node])
            if new.node.origin.startswith(f"{SCOPE}/") and node in self.retired:
                new.node.origin = node.origin  # Reports go on using the name that the user knows.

    def _answer_to_name(self, old: Value, new: Value) -> None:
        """Make a fetch of the old tensor's name run the new ops."""
        node = old.node
        if node.is_public and len(node.outputs) > 1:
            name = node.name
            hand_over_name(node, "simplified", lambda builder, v: new if v is old else _side_result(builder, v))
            if node in self._named:
                self._named ^= {node, node.graph.nodes[name]}
            self.discard([node])
            return
        inputs = [value.node for value in node.inputs]
        node.proto.attr["T"].type = new.dtype
        self.change_op(node, "Identity", [new], keep=("T",))
        self.discard(inputs)

    def set_input(self, node: Node, position: int, value: Value) -> None:
        """Give a node another operand, and discard the ops that only the old one needed."""
        self.edits += 1
        old = node.inputs[position]
        node.set_input(position, value)
        self.discard([old.node])

    def change_op(self, node: Node, op: str, inputs: list[Value], keep: Iterable[str]) -> None:
        """Turn a node into another op with the same result. It keeps its name, its edges and these attributes."""
        self.edits += 1
        node.set_inputs(inputs)
        node.become(op, keep)

    def mark(self, node: Node, attr: str) -> None:
        """Set a boolean attribute that later passes read."""
        self.edits += 1
        node.proto.attr[attr].b = True

    def change_meaning(self, value: Value, restore: Callable[[Builder, Value], Value]) -> None:
        """Prepare a tensor for holding other numbers. `restore` computes the old ones, for fetches by name."""
        self.edits += 1
        node, name = value.node, value.node.name
        withdraw_name(node, "simplified")
        if not node.is_public and not any(use.node in self.retired for use in value.uses):
            return
        before, idle = set(value.uses), [use for use in value.uses if use.node in self.retired]
        if node.is_public:
            hand_over_name(node, "simplified", restore)
            old = node.graph.nodes[name].output
        else:
            old = restore(Builder.beside(node), value)
        self.retired.update(closure((use.node for use in value.uses if use not in before), Node.successors))
        for use in idle:
            use.node.set_input(use.position, old)

    def discard(self, nodes: Iterable[Node]) -> None:
        """Remove or retire each of the nodes that no run needs any longer, and then what fed it."""
        self._discard(nodes, lambda node: not node.controls)

    def _discard(self, nodes: Iterable[Node], may_go: Callable[[Node], bool]) -> None:
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node.graph.nodes.get(node.name) is not node or not (may_go(node) and self._is_idle(node)):
                continue
            before = [value.node for value in node.inputs] + [each for each in node.controls if not each.is_stateful]
            if not node.is_public and not any(value.uses for value in node.outputs):
                node.graph.remove([node])
            elif node in self.retired:
                continue
            self.retired.add(node)
            waiting += before

    def is_disposable(self, node: Node) -> bool:
        """Return whether the node is run for its results alone, and no signature or saved gradient names those."""
        if node.op in (ARGUMENT, RESULT, "Placeholder") or node in self._named or node.op in ops.CALLERS:
            return False
        is_target = not node.outputs and node.graph.is_top_level and not has_backward_scope(node)
        return not (is_target or is_write(node)) and (not node.is_stateful or node.op in ops.RESOURCE_READS)

    def _is_idle(self, node: Node) -> bool:
        if not self.is_disposable(node) or any(map(self._live_uses, node.outputs)):
            return False
        is_awaited = any(user not in self.retired for user in node.control_users)
        return not is_awaited or (node.op in ops.RESOURCE_READS and not node.is_public)


def divided_by(factor: Array) -> Callable[[Builder, Value], Value]:
    """Return what restores a tensor that was multiplied by `factor`."""
    return lambda builder, value: builder.value("RealDiv", value, builder.constant(factor, FLOAT32))


def other_input(use: Use) -> Value:
    """Return the second operand of the binary op that `use` enters."""
    return use.node.inputs[1 - use.position]


def either_way(node: Node) -> Iterator[tuple[Value, Value]]:
    """Yield the operands of a commutative op in both orders."""
    yield node.inputs[0], node.inputs[1]
    yield node.inputs[1], node.inputs[0]


def _side_result(builder: Builder, value: Value) -> Value:
    """Return a replaced node's extra output. For a batch norm it is a stored statistic, so the norm need not run."""
    if not value.node.op.startswith("FusedBatchNorm"):
        return value
    mean, variance = value.node.inputs[3:]
    return (mean, variance)[(value.index - 1) % 2] if value.index < 5 else builder.constant(0, FLOAT32)


def _is_feedable_scalar(node: Node) -> bool:
    """Return whether it is a scalar constant that users may feed: one with a name of its own.

    TensorFlow names a number that was written inline after the op that takes it, as in "mul/y". That op's gradient
    may read it too.
    """
    if node.op != "Const" or not node.is_public or node.output.shape != ():
        return False
    readers = (use.node for use in node.output.uses if not has_backward_scope(use.node))
    return any(reader.origin != node.origin.rpartition("/")[0] for reader in readers)
