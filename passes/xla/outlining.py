"""Move a cluster into a function of its own, and call that under XLA."""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import replace

from mprewrite.analysis.compiled import CLUSTER_ATTR, STAND_IN_ATTR
from mprewrite.analysis.shapes import Shapes
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import add_argument, add_result, always_run, copy_node, copy_nodes, new_function
from mprewrite.edit.gradient_guards import without_gradient
from mprewrite.ir.dtypes import FLOATS, RESOURCE
from mprewrite.ir.graph import SCOPE, XLA_ATTR, Graph, Node, Value, shape_proto
from mprewrite.passes.xla.obstacles import is_small_constant


class Outliner:
    """Outlines the clusters of one graph. Only the nodes that are `served` come to read the calls' results."""

    def __init__(self, graph: Graph, served: Collection[Node], ends: Container[Node], shapes: Shapes) -> None:
        self._graph, self._served, self._ends, self._shapes = graph, set(served), ends, shapes
        self._fed = set(graph.program.fed_values())

    def outline(self, clusters: list[list[Node]]) -> None:
        """Replace each cluster by a call. At the top level its nodes stay too, for those who fetch them by name."""
        if not self._graph.is_top_level:
            self._graph.remove([node for node in self._graph if node not in self._served])
        for cluster in clusters:
            self._replace(cluster)

    def _replace(self, cluster: list[Node]) -> None:
        members = set(cluster)

        def is_reader(node: Node) -> bool:
            return node in self._served and node not in members

        outputs = [v for n in cluster for v in n.outputs if n in self._ends or any(is_reader(u.node) for u in v.uses)]
        call = self._call(cluster, outputs)
        call.add_control(*(before for node in cluster for before in node.controls if before not in members))
        results = dict(zip(outputs, map(self._guarded, call.outputs), strict=True))
        for value, result in results.items():
            value.replace_uses(result, lambda use: is_reader(use.node))
        for node in cluster:
            for user in list(filter(is_reader, node.control_users)):
                user.drop_control(node)
                user.add_control(call)
            if node in self._graph.effects:
                always_run(call)
        self._served = self._served - members | {call}
        if self._graph.is_top_level:
            self._leave_stand_ins(cluster, results)
        else:
            self._graph.remove(cluster)

    def _call(self, cluster: list[Node], outputs: list[Value]) -> Node:
        """Add a function with a copy of the cluster, and return a call of it."""
        function = new_function(self._graph.program, f"__inference_{SCOPE}_compiled")
        assert function.function is not None
        members = set(cluster)
        read = dict.fromkeys(value for node in cluster for value in node.inputs if value.node not in members)
        values = {value: copy_node(value.node, function).output for value in read if self._is_embedded(value)}
        passed = [value for value in read if value not in values]
        values |= {value: self._argument(function, value) for value in passed}
        for copy in copy_nodes(cluster, function, values).values():
            if copy.is_stateful:
                always_run(copy)
        for node in function:
            node.proto.device = ""
            node.drop_attr("_class")
        for value in outputs:
            add_result(function, values[value])
        function.function.attr[XLA_ATTR].b = function.function.attr["_noinline"].b = True
        function.function.attr["_input_shapes"].list.SetInParent()
        op = "StatefulPartitionedCall" if function.function.signature.is_stateful else "PartitionedCall"
        builder = Builder(self._graph, f"{SCOPE}/compiled", cluster[0].device)
        call = builder.node(op, passed, Tout=[value.dtype for value in outputs], f=function.name)
        call.proto.attr[XLA_ATTR].b = call.proto.attr[CLUSTER_ATTR].b = True
        call.proto.attr["_output_shapes"].list.shape.extend(shape_proto(self._shapes.of(value)) for value in outputs)
        if handles := [i for i, value in enumerate(passed) if value.dtype == RESOURCE]:
            call.proto.attr["_read_only_resource_inputs"].list.i.extend(handles)
        return call

    def _guarded(self, result: Value) -> Value:
        """Refuse a gradient through a top-level call by name. TensorFlow would fail on it without saying why."""
        return without_gradient(result, result.node) if self._graph.is_top_level and result.dtype in FLOATS else result

    def _is_embedded(self, value: Value) -> bool:
        # A constant's control input may be all that places the cluster in a v1 loop or branch.
        return is_small_constant(value.node) and not value.node.controls and value not in self._fed

    def _argument(self, function: Graph, value: Value) -> Value:
        argument = add_argument(function, f"{SCOPE}_input_{len(function.arguments)}", value.dtype)
        if value.node in self._graph.parameters and value.dtype == RESOURCE:  # A gradient needs the variable's dtype.
            function.parameters[argument.node] = replace(self._graph.parameters[value.node], resource_id=None)
        else:
            shape = () if value.dtype == RESOURCE else self._shapes.of(value)
            function.parameters[argument.node].shape = shape_proto(shape)
        return argument

    def _leave_stand_ins(self, cluster: list[Node], results: dict[Value, Value]) -> None:
        """Mark the top-level nodes that stay, and make the ends among them return the call's results."""
        for node in cluster:
            node.proto.attr[STAND_IN_ATTR].b = True
            if node in self._ends and node.outputs:
                node.set_inputs(results[value] for value in node.outputs)
                node.drop_attr("T")
                if len(node.outputs) == 1:
                    node.proto.attr["T"].type = node.output.dtype
                else:
                    node.proto.attr["T"].list.type.extend(value.dtype for value in node.outputs)
                node.become("Identity" if len(node.outputs) == 1 else "IdentityN", keep=["T"])
