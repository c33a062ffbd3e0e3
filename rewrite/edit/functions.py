"""Edit functions, and update their call sites to match."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from mprewrite.analysis.implementations import SWAP_ATTRS
from mprewrite.edit.builder import Builder
from mprewrite.ir.calls import callees, first_argument
from mprewrite.ir.dtypes import BOOL, RESOURCE
from mprewrite.ir.from_proto import parameter_proto
from mprewrite.ir.graph import ARGUMENT, RESULT, Graph, Node, Parameter, Program, Value
from mprewrite.ir.tensorflow_internals import FunctionDef, OpDef
from mprewrite.ops import BATCHING_CALLS, BRANCHES, LOOPS

_STATEFUL_FORM = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessIf": "If",
    "StatelessCase": "Case",
    "StatelessWhile": "While",
}

_OWN_OUTPUTS = "_num_original_outputs"  # On a loop: how many of its outputs are not kept for its gradient.
_LINKS_TO_OTHER_FUNCTIONS = (*SWAP_ATTRS, "_implements")


def new_function(program: Program, stem: str, like: FunctionDef | None = None) -> Graph:
    """Add a function without nodes, under an unused name. `like` gives its attributes and signature."""
    function = FunctionDef() if like is None else deepcopy(like)
    number = len(program.functions)
    while f"{stem}_{number}" in program.functions:
        number += 1
    # The object loader takes a trailing number for a unique id, and replaces it.
    function.signature.name = f"{stem}_{number}"
    graph = program.functions[function.signature.name] = Graph(program, function, origin=function.signature.name)
    return graph


def add_argument(graph: Graph, name: str, dtype: int) -> Value:
    argument = graph.adopt(parameter_proto(ARGUMENT, re.sub(r"\W", "_", name).lower(), dtype))
    graph.arguments.append(argument)
    graph.parameters[argument] = Parameter(OpDef.ArgDef())
    if dtype == RESOURCE and graph.function is not None:
        graph.function.signature.is_stateful = True
    return argument.output


def add_result(graph: Graph, value: Value) -> None:
    result = Node(graph, parameter_proto(RESULT, f"mprewrite_result_{len(graph.results)}", value.dtype))
    result.add_input(value)
    graph.results.append(result)
    graph.parameters[result] = Parameter(OpDef.ArgDef())


def always_run(node: Node) -> None:
    """Make a function run the node even if no result needs it."""
    graph = node.graph
    if graph.function is not None and node not in graph.effects:
        graph.effects[node] = graph.unique_name(f"{node.name}/effect")
        graph.function.signature.is_stateful = True


def make_stateful(call: Node) -> None:
    if call.op in _STATEFUL_FORM:
        call.op = _STATEFUL_FORM[call.op]
        call.refresh()
    call.drop_attr("is_stateless")
    call.drop_attr("_read_only_resource_inputs")


def extend_call(call: Node, value: Value) -> None:
    """Pass one more input, for which every callee has been given an argument."""
    call.add_input(value)
    if call.op in LOOPS:
        _extend_outputs(call, "T", value.dtype)
    else:
        call.proto.attr["Tcaptured" if call.op in BATCHING_CALLS else "Tin"].list.type.append(value.dtype)
        call.refresh()
    if value.dtype == RESOURCE:
        make_stateful(call)


def _extend_outputs(call: Node, attr: str, dtype: int) -> Value:
    call.proto.attr[attr].list.type.append(dtype)
    for name in ("output_shapes", "_output_shapes"):
        if name in call.proto.attr and len(call.attr(name).list.shape) == len(call.outputs):
            call.proto.attr[name].list.shape.add(unknown_rank=True)
    call.proto.ClearField("experimental_type")
    call.refresh()
    return call.outputs[-1]


def pass_into(call: Node, value: Value, name: str) -> dict[Graph, Value]:
    """Pass `value` to the call's functions, which must have no other caller. Return its argument in each."""
    functions = callees(call)
    inside = {function: add_argument(function, name, value.dtype) for function in functions}
    if call.op in LOOPS:
        add_result(functions[-1], inside[functions[-1]])
    extend_call(call, value)
    return inside


def return_flag(call: Node, flag: Value) -> Value:
    """Return a callee's flag to its caller: true unless it was false in some iteration or in the branch taken."""
    function = flag.node.graph
    if call.op in LOOPS:
        start = Builder.beside(call).constant(True, BOOL)
        so_far = pass_into(call, start, "mprewrite_flag")[function]
        function.results[-1].set_input(0, Builder(function).value("LogicalAnd", so_far, flag))
        return call.outputs[-1]
    for branch in callees(call) if call.op in BRANCHES else [function]:
        add_result(branch, flag if branch is function else Builder(branch).constant(True, BOOL))
    return _extend_outputs(call, "Tout", BOOL)


def stop_passing(arguments: Iterable[Node], sites: Mapping[Graph, Sequence[Node]]) -> None:
    """Take the arguments' inputs from every call, and their results from every loop's body.

    The arguments must include their counterparts in the other functions of a loop or a branch. Once nothing reads
    them or a loop's outputs for them, `remove_arguments` finishes the job.
    """
    for call, positions in _passed_at(arguments, sites).items():
        call.set_inputs(value for i, value in enumerate(call.inputs) if i not in positions)
        for position in positions if call.op in LOOPS else ():
            callees(call)[-1].results[position].set_inputs([])


def remove_arguments(arguments: Sequence[Node], sites: Mapping[Graph, Sequence[Node]]) -> None:
    """Remove arguments after `stop_passing`, with what saved methods capture for them."""
    for call, positions in _passed_at(arguments, sites).items():
        for position in sorted(positions, reverse=True):
            port = call.input_ports[position]
            del call.proto.attr[port.attr].list.type[port.position]
            if call.op in LOOPS:
                _remove_loop_output(call, position)
        call.drop_attr("_read_only_resource_inputs")
        call.refresh()
    for argument in arguments:
        graph = argument.graph
        position = graph.arguments.index(argument)
        concrete = graph.program.meta.object_graph_def.concrete_functions
        if graph.name in concrete and position >= len(graph.arguments) - len(concrete[graph.name].bound_inputs):
            del concrete[graph.name].bound_inputs[position - len(graph.arguments)]
        if position < len(graph.results) and not graph.results[position].inputs:
            del graph.parameters[graph.results.pop(position)]
        del graph.arguments[position], graph.parameters[argument]
        graph.remove([argument])


def _passed_at(arguments: Iterable[Node], sites: Mapping[Graph, Sequence[Node]]) -> dict[Node, set[int]]:
    """Return the positions of each call's inputs that become these arguments."""
    positions: dict[Node, set[int]] = defaultdict(set)
    for argument in arguments:
        index = argument.graph.arguments.index(argument)
        for call in sites.get(argument.graph, ()):
            positions[call].add(index + first_argument(call))
    return positions


def _remove_loop_output(loop: Node, position: int) -> None:
    for name in ("output_shapes", "_output_shapes"):
        if len(loop.attr(name).list.shape) == len(loop.outputs):
            del loop.proto.attr[name].list.shape[position]
    if position < loop.attr(_OWN_OUTPUTS).i:
        loop.proto.attr[_OWN_OUTPUTS].i -= 1
    loop.proto.ClearField("experimental_type")
    del loop.outputs[position]
    for index, value in enumerate(loop.outputs):
        value.index = index


def copy_node(node: Node, graph: Graph) -> Node:
    """Add a copy of the node to `graph`, without edges."""
    proto = deepcopy(node.proto)
    proto.name, proto.op = node.name, node.op
    copy = graph.adopt(proto)
    copy.origin, copy.origin_op, copy.serial, copy.is_added = node.origin, node.origin_op, node.serial, node.is_added
    copy.input_ports, copy.constant = node.input_ports, node.constant
    copy.outputs = [Value(copy, value.index, value.port) for value in node.outputs]
    return copy


def copy_nodes(nodes: Iterable[Node], graph: Graph, values: dict[Value, Value]) -> dict[Node, Node]:
    """Copy nodes with the edges among them. `values` maps their other inputs, and gains their outputs."""
    copies = {node: copy_node(node, graph) for node in nodes}
    for node, copy in copies.items():
        values.update(zip(node.outputs, copy.outputs, strict=True))
    for node, copy in copies.items():
        copy.set_inputs(values[value] for value in node.inputs)
        copy.add_control(*(copies[before] for before in node.controls if before in copies))
    return copies


def clone_function(graph: Graph, kept_links: Container[str] = ()) -> Graph:
    """Add a copy under a new name. Of the attributes that link it to other functions, it keeps only `kept_links`."""
    clone = new_function(graph.program, re.sub(r"_\d+$", "", graph.name), graph.function)
    clone.origin = graph.origin
    for name in _LINKS_TO_OTHER_FUNCTIONS:
        if clone.function is not None and name in clone.function.attr and name not in kept_links:
            del clone.function.attr[name]
    values: dict[Value, Value] = {}
    copies = copy_nodes(graph.nodes.values(), clone, values)
    for result in graph.results:
        copies[result] = Node(clone, parameter_proto(RESULT, result.name, result.type_of("T")))
        copies[result].serial = result.serial
        copies[result].add_input(values[result.inputs[0]])
    clone.arguments = [copies[argument] for argument in graph.arguments]
    clone.results = [copies[result] for result in graph.results]
    clone.effects = {copies[node]: label for node, label in graph.effects.items()}
    clone.parameters = {copies[node]: replace(parameter) for node, parameter in graph.parameters.items()}
    return clone
