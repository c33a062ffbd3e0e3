"""Packing the part of a model that some endpoints need into a job for the worker."""

from __future__ import annotations

import enum
import re
import zlib
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import Path

from mprewrite import ops
from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.compiled import compiled_entries
from mprewrite.analysis.endpoints import Endpoint
from mprewrite.analysis.flow import executed
from mprewrite.analysis.implementations import FAMILY, alternatives
from mprewrite.errors import CannotRun
from mprewrite.formats import protobufs
from mprewrite.ir.calls import reachable_functions, referenced_functions
from mprewrite.ir.dtypes import FLOATS, Array, Batch
from mprewrite.ir.graph import XLA_ATTR, Graph, Node, Program
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure
from mprewrite.ir.signatures import registered_signature
from mprewrite.ir.tensorflow_internals import GraphDef
from mprewrite.ir.to_proto import to_graph_def
from mprewrite.runtime.safety import refuse_unsafe, stub_outward
from mprewrite.runtime.sessions import Job, Run, Stored

_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
_DROPPED_FOR_TAPS = ("_output_shapes", "config_proto")  # A call's own config would turn Grappler back on.
_LOOP_STARTS = ops.LOOPS | ops.ENTERS
_CLUSTER_PART = re.compile(r"/(job|replica|task):[^/]*")
_MOST_RUN_APART = 8  # Each new set of fetches costs a session a pass over the whole graph.


class Mode(enum.Enum):
    """How a job's graph is run."""

    TAPPED = "op by op, as taps need"
    SERVED = "as the default loader runs it, but repeatably"
    TIMED = "as the default loader runs it"


def initializers(program: Program) -> list[Node]:
    """Return the nodes that a loader runs once after restoring, such as table initializers."""
    meta = program.meta
    signature = meta.signature_def.get("__saved_model_init_op")
    lists = [[info.name for info in signature.outputs.values()]] if signature else []
    lists += [list(meta.collection_def[key].node_list.value) for key in _INIT_COLLECTIONS if key in meta.collection_def]
    names = next(filter(None, lists), ["init_all_tables"])
    return [node for name in names if (node := program.main.nodes.get(name.partition(":")[0]))]


def assets(program: Program, folder: Path | None) -> dict[str, str]:
    """Each asset's tensor and path."""
    return {tensor: str(folder / "assets" / name) for tensor, name in program.assets().items() if folder}


def mergeable(needed: Mapping[Endpoint, Collection[Node]], program: Program) -> set[Endpoint]:
    """Return the endpoints that may share one call of a session, if there are so many that it pays."""

    def is_independent(endpoint: Endpoint) -> bool:
        if endpoint.targets or endpoint.writes or any(_takes_seeds(node.op) for node in needed[endpoint]):
            return False
        return all(node.op == "Placeholder" for node in _fed(endpoint, program))

    return set(filter(is_independent, needed)) if len(needed) > _MOST_RUN_APART else set()


def _fed(endpoint: Endpoint, program: Program) -> list[Node]:
    return [value.node for given in endpoint.inputs.values() if (value := program.main.find(given.tensor))]


class JobMaker:
    """Packs jobs for one model, and refuses what is unsafe to run."""

    def __init__(self, analyses: Analyses) -> None:
        self._model = model = analyses.model
        self._flow, self._use = analyses.flow, analyses.use
        self._variable_of = {handle: variable for variable in model.variables for handle in variable.handles}
        self._assets = {program: assets(program, model.folder) for program in model.programs}
        self._set_up = {program: executed(initializers(program)) for program in model.programs}

    def check(self, endpoint: Endpoint) -> None:
        """Raise CannotRun unless the endpoint, and all that sets it up, is safe to run."""
        program = self._model.programs[endpoint.program]
        self._gather(program, endpoint.nodes(program), {})

    def _gather(
        self, program: Program, wanted: Iterable[Node], drawn: Mapping[str, Array]
    ) -> tuple[dict[Node, None], dict[str, Stored]]:
        """The wanted nodes with all that sets them up, and the variables among them."""
        variables: dict[str, Stored] = {}

        def needs(node: Node) -> Iterable[Node]:
            variable = self._variable_of.get(node)
            handles = [handle for handle in variable.handles if handle.graph is program.main] if variable else []
            if variable is None or not handles or handles[0].name in variables:
                return []
            stored = variables[handles[0].name] = self._stored(variable, handles, drawn.get(handles[0].name))
            return [*handles, *executed(program.main.nodes[name] for name in stored.initializers)]

        nodes = closure([*wanted, *self._set_up[program]], needs)
        refuse_unsafe(nodes, self._flow, self._use, self._assets[program])
        return nodes, variables

    def _stored(self, variable: Variable, handles: list[Node], drawn: Array | None) -> Stored:
        stored, checkpoint = Stored([node.name for node in handles], value=drawn), self._model.checkpoint
        accesses = self._use.of[variable]
        if checkpoint and variable.key in checkpoint.added:
            stored.value = checkpoint.added[variable.key]
        elif checkpoint and variable.key:
            stored.key, stored.slice_spec = variable.key, variable.slice_spec
            stored.stored_dtype = checkpoint.stored[variable.key][0]
        elif drawn is None:
            loads = [load.node for load in accesses.loads if load.node.graph is handles[0].graph]
            if not loads:
                raise CannotRun(f"the variable {variable.name} has neither a stored value nor an initializer")
            stored.initializers = [loads[0].name]
        stored.is_cursor = variable.dtype not in FLOATS and bool(accesses.writes or accesses.escapes)
        stored.factor = checkpoint.factors.get(variable.key) if checkpoint and variable.key else None
        return stored

    def job(self, runs: Iterable[tuple[Endpoint, Batch]], drawn: Mapping[str, Array], mode: Mode) -> Job:
        """Return a job that runs each endpoint on its batch. All the endpoints must belong to one meta graph."""
        runs = list(runs)
        program = self._model.programs[runs[0][0].program]
        needed = {endpoint: endpoint.nodes(program) for endpoint in dict.fromkeys(endpoint for endpoint, _ in runs)}
        nodes, variables = self._gather(program, (node for each in needed.values() for node in each), drawn)
        # What lies behind a fed tensor never runs, but it has to be there.
        present = executed([*nodes, *(node for each in needed for node in _fed(each, program))])
        graph = to_graph_def(program, present, self._functions(present, mode))
        stub_outward(graph, (node for node in present if node not in nodes))
        _adapt(graph, mode, _uncompiled(present, mode))
        may_merge = mergeable(needed, program)
        checkpoint, paths = self._model.checkpoint, self._assets[program]
        return Job(
            protobufs.serialize(graph),
            str(checkpoint.prefix) if checkpoint else "",
            {name: variables[name] for name in program.main.nodes if name in variables},
            [node.name for node in initializers(program) if node.op != "NoOp" or node.controls],
            {tensor: path for tensor, path in paths.items() if program.main.nodes[tensor.partition(":")[0]] in present},
            [
                Run(
                    {endpoint.inputs[name].tensor: array for name, array in batch.items()},
                    endpoint.outputs,
                    endpoint.targets,
                    [name for name in endpoint.updated if name in variables],
                    may_merge=endpoint in may_merge,
                )
                for endpoint, batch in runs
            ],
            is_optimized=mode is not Mode.TAPPED,
            has_draws=any(_takes_seeds(node.op) or node.op.startswith("IteratorGetNext") for node in nodes),
        )

    def _functions(self, nodes: Iterable[Node], mode: Mode) -> dict[Graph, None]:
        """What the nodes call, and what Grappler may run in its place, which must be as safe."""
        called = {function: None for node in nodes for function in referenced_functions(node)}
        others = {} if mode is Mode.TAPPED else alternatives(self._model)
        if others.keys().isdisjoint(called):
            return called
        functions = closure(called, lambda graph: [*others.get(graph, ()), *reachable_functions([graph])])
        swapped_in = (node for graph in functions if graph not in called for node in graph)
        refuse_unsafe(swapped_in, self._flow, self._use, ())
        return functions


def _uncompiled(nodes: Collection[Node], mode: Mode) -> set[str]:
    """Return the names of the compiled functions that have to run without XLA.

    Taps need every op to run. And XLA ignores a random op's seeds, so no two runs of one could be compared.
    """

    def draws(function: Graph) -> bool:
        return any(_takes_seeds(node.op) for graph in reachable_functions([function]) for node in graph)

    entries = () if mode is Mode.TIMED else compiled_entries(nodes)
    return {function.name for function in entries if mode is Mode.TAPPED or draws(function)}


def _takes_seeds(op: str) -> bool:
    signature = registered_signature(op)
    return signature is not None and "seed2" in signature.defaults


def _adapt(graph: GraphDef, mode: Mode, uncompiled: Container[str]) -> None:
    """Make the graph run in one process, with the same dropout in every model."""
    for function in graph.library.function:
        if XLA_ATTR in function.attr and function.signature.name in uncompiled:
            del function.attr[XLA_ATTR]
        if FAMILY in function.attr:
            # A session would specialize it first and then never swap it, as tf.saved_model.load does.
            function.attr["_nospecialize"].b = True
    for node in graph.node:
        # Shapes that TensorFlow 1 recorded, as for a batch norm's gradient, can fail today's inference.
        if "_output_shapes" in node.attr:
            del node.attr["_output_shapes"]
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    # Iterations that run at once would draw their random numbers in any order.
    runs_loops_in_order = mode is not Mode.TIMED and any(_takes_seeds(node.op) for node in nodes)
    dropped = ["_class", *(_DROPPED_FOR_TAPS if mode is Mode.TAPPED else ())]
    for node in nodes:
        if runs_loops_in_order and node.op in _LOOP_STARTS:
            node.attr["parallel_iterations"].i = 1
        if node.device:
            node.device = _CLUSTER_PART.sub("", node.device)
        for name in dropped:
            if name in node.attr:
                del node.attr[name]
        if XLA_ATTR in node.attr and (node.attr["f"].func.name if "f" in node.attr else node.op) in uncompiled:
            del node.attr[XLA_ATTR]
        if _takes_seeds(node.op):
            node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(node.name.encode())
