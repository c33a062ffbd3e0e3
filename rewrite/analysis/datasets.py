"""Telling loops over a dataset, whose bodies are part of the model, from the input pipelines that feed them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mprewrite import ops
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variables.use import is_write
from mprewrite.ir.calls import reachable_functions, referenced_functions
from mprewrite.ir.dtypes import VARIANT
from mprewrite.ir.graph import Graph, Node, Value

REDUCE, SCAN, TAKE_WHILE = "ReduceDataset", "ScanDataset", "TakeWhileDataset"
_FIRST_PRODUCER_WITH_OPTIONS = 716  # TensorFlow 2.5. Earlier ones have no OptionsDataset, and add no prefetch.


@dataclass(frozen=True, eq=False)
class Stage:
    """One dataset op of a loop. Its function takes the state, then an element, then the captured tensors."""

    node: Node
    function: Graph
    state: list[Value]
    captured: list[Value]

    @property
    def element(self) -> list[Node]:
        """The arguments that hold the parts of an element."""
        arguments = self.function.arguments
        return arguments[len(self.state) : len(arguments) - len(self.captured)]


def dataset_loop(node: Node) -> list[Stage]:
    """Return the stages of the loop that ends in this node, first to last, if it multiplies matrices or writes.

    AutoGraph spells `for batch in dataset` as a scan that holds the body, a take-while if the loop may break, and a
    reduce. Its scan may use any device, whereas a scan that only preprocesses stays on the dataset's.
    """
    if node.op != REDUCE:
        return []
    chain = [node]
    while (source := chain[0].inputs[0]).node.op in (SCAN, TAKE_WHILE) and len(source.uses) == 1:
        if source.node.attr("use_default_device").b:
            break
        chain.insert(0, source.node)
    while chain[0].op == TAKE_WHILE:
        del chain[0]
    stages = [stage for each in chain if (stage := _stage(each))]
    if len(stages) < len(chain) or not _elements_fit(stages):
        return []
    body = _nodes_under(stage.function for stage in stages)
    return stages if any(inner.op in ops.HALF_BY_DEFAULT or is_write(inner) for inner in body) else []


def _stage(node: Node) -> Stage | None:
    functions = referenced_functions(node)
    state, captured = (
        [use.value for use in node.reads() if use.port.argument == name]
        for name in ("initial_state", "other_arguments")
    )
    return Stage(node, functions[0], state, captured) if functions else None


def _elements_fit(stages: list[Stage]) -> bool:
    """Return whether each function takes and returns as many tensors as its op and the next one expect."""
    count = len(stages[0].element)
    for stage in stages:
        results, state = len(stage.function.results), len(stage.state)
        if count < 1 or len(stage.function.arguments) != state + count + len(stage.captured):
            return False
        if stage.node.op == SCAN:
            count = results - state
        elif results != (len(stage.node.outputs) if stage.node.op == REDUCE else 1) or state > results:
            return False
    return len(stages[-1].state) == len(stages[-1].node.outputs)


def _nodes_under(functions: Iterable[Graph]) -> Iterator[Node]:
    return (node for function in reachable_functions(functions) for node in function)


def may_read_ahead(stages: list[Stage], flow: Flow) -> bool:
    """Return whether TensorFlow may prefetch the loop's elements, as it does by itself for an iterator.

    It adds no prefetch ahead of a scan, so there a pipeline that uses variables sees each step's update.
    """
    first = stages[0].node
    if first.op != SCAN or first.graph.program.meta.graph_def.versions.producer < _FIRST_PRODUCER_WITH_OPTIONS:
        return True
    pipeline = flow.upstream(first.inputs[:1], lambda use: use.value.dtype == VARIANT)
    functions = (f for value in pipeline if is_pipeline_op(value.node) for f in referenced_functions(value.node))
    return not any(node.op in ops.RESOURCE_READS or is_write(node) for node in _nodes_under(functions))


def is_pipeline_op(node: Node) -> bool:
    """Return whether the node is a dataset op that runs a function, as `map` and `filter` do."""
    return "Dataset" in node.op and bool(referenced_functions(node))
