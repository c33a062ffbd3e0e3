"""How the ops that call functions line up their inputs and outputs with arguments and results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from mprewrite.ir.graph import Graph, Node, Use, Value
from mprewrite.ir.reachability import closure
from mprewrite.ops import BRANCHES, CALLERS, LOOPS


def function_references(node: Node) -> Iterator[Any]:
    """The NameAttrLists by which any op names functions. Their names may be edited."""
    for name in node.signature.function_attrs if node.signature else list(node.proto.attr):
        attr = node.attr(name)
        yield from [attr.func] if attr.HasField("func") else attr.list.func


def referenced_functions(node: Node) -> list[Graph]:
    """Return every function that the node names, whether or not it is understood as a call."""
    functions = node.graph.program.functions
    names = [node.op, *(reference.name for reference in function_references(node))]
    return [functions[name] for name in names if name in functions]


def reachable_functions(starts: Iterable[Graph]) -> dict[Graph, None]:
    """The starts, and every function that they name, however deep."""
    return closure(starts, lambda graph: [function for node in graph for function in referenced_functions(node)])


def callees(node: Node) -> list[Graph]:
    """The functions that a node calls in a way that is understood; a loop's body comes last."""
    functions = node.graph.program.functions
    if node.op not in CALLERS:
        return [functions[node.op]] if node.op in functions else []
    if node.op in LOOPS:
        names = [node.attr("cond").func.name, node.attr("body").func.name]
    else:
        names = [reference.name for reference in function_references(node)]
    return [functions[name] for name in names] if all(name in functions for name in names) else []


def first_argument(node: Node) -> int:
    """The position of the input that becomes argument 0: a branch takes its selector first."""
    return 1 if node.op in BRANCHES else 0


def crossings(node: Node) -> Iterator[tuple[Use, Value]]:
    """Each place where a tensor passes unchanged into a callee, out of it, or round a loop."""
    functions = callees(node)
    passed = list(node.reads())[first_argument(node) :]
    if node.op in LOOPS and functions:
        for sources in (passed, [Use(result, 0) for result in functions[-1].results]):
            yield from zip(sources, node.outputs, strict=False)
            for function in functions:
                yield from zip(sources, (argument.output for argument in function.arguments), strict=False)
        return
    for function in functions:
        yield from zip(passed, (argument.output for argument in function.arguments), strict=False)
        yield from zip((Use(result, 0) for result in function.results), node.outputs, strict=False)
