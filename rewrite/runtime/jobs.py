"""Packing the part of a model that some endpoints need into a job for the worker."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from mprewrite.analysis.endpoints import Endpoint
from mprewrite.analysis.flow import Flow, executed
from mprewrite.analysis.variable_use import VariableUse
from mprewrite.formats import protobufs
from mprewrite.ir.calls import referenced_functions
from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import Node
from mprewrite.ir.lowering import lower_part
from mprewrite.ir.model import Model, Program
from mprewrite.ir.signatures import registered_signature
from mprewrite.ir.tensorflow_internals import AssetFileDef, GraphDef
from mprewrite.runtime.safety import refuse_unsafe
from mprewrite.runtime.sessions import Job, Run, Stored
from mprewrite.runtime.worker import CannotRun

Batch = dict[str, Array]

_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


def initializers(program: Program) -> list[Node]:
    meta = program.meta
    signature = meta.signature_def.get("__saved_model_init_op")
    lists = [[info.name for info in signature.outputs.values()]] if signature else []
    lists += [list(meta.collection_def[key].node_list.value) for key in _INIT_COLLECTIONS if key in meta.collection_def]
    names = next(filter(None, lists), ["init_all_tables"])
    return [node for name in names if (node := program.main.nodes.get(name.partition(":")[0]))]


def assets(program: Program, folder: Path | None) -> dict[str, str]:
    """Each asset's tensor and path. A name that leads out of the folder is no asset."""
    listed = list(program.meta.asset_file_def)
    if "saved_model_assets" in program.meta.collection_def:
        packed = program.meta.collection_def["saved_model_assets"].any_list.value
        listed += [AssetFileDef.FromString(item.value) for item in packed]
    return {
        value.name: str(folder / "assets" / asset.filename)
        for asset in listed
        if folder and not Path(asset.filename).is_absolute() and ".." not in Path(asset.filename).parts
        if (value := program.main.find(asset.tensor_info.name))
    }


class JobMaker:
    def __init__(self, model: Model, folder: Path | None) -> None:
        self._model, self._folder = model, folder
        self._flow = Flow(model)
        self._use = VariableUse(self._flow)

    def check(self, endpoint: Endpoint) -> None:
        """Raise CannotRun unless the endpoint, and all that sets it up, is safe to run."""
        self._gather(self._model.programs[endpoint.program], [endpoint], {})

    def _gather(
        self, program: Program, endpoints: list[Endpoint], drawn: Mapping[str, Array]
    ) -> tuple[dict[Node, None], dict[str, Stored]]:
        paths = assets(program, self._folder)
        nodes = {node: None for endpoint in endpoints for node in endpoint.nodes(program)}
        nodes.update(executed(initializers(program)))
        variables: dict[str, Stored] = {}
        checkpoint, count = self._model.checkpoint, -1
        while count < len(nodes):  # An initializer may read further variables.
            count = len(nodes)
            for variable in self._model.variables:
                handles = [node for node in variable.handles if node.graph is program.main]
                if not any(node in nodes for node in handles):
                    continue
                nodes.update(dict.fromkeys(handles))
                stored = variables[handles[0].name] = Stored(
                    [node.name for node in handles], value=drawn.get(handles[0].name)
                )
                if checkpoint and variable.key in checkpoint.added:
                    stored.value = checkpoint.added[variable.key]
                elif checkpoint and variable.key:
                    stored.key, stored.slice_spec = variable.key, variable.slice_spec
                    stored.stored_dtype = checkpoint.stored[variable.key][0]
                elif stored.value is None:
                    loads = [load.node for load in self._use.of[variable].loads if load.node.graph is program.main]
                    if not loads:
                        raise CannotRun(f"the variable {variable.name} has neither a stored value nor an initializer")
                    stored.initializers = [loads[0].name]
                    nodes.update(executed(loads[:1]))
        refuse_unsafe(nodes, self._flow, self._use, paths)
        position = {name: i for i, name in enumerate(program.main.nodes)}
        return nodes, dict(sorted(variables.items(), key=lambda item: position[item[0]]))

    def job(self, runs: Iterable[tuple[Endpoint, Batch]], drawn: Mapping[str, Array], exact: bool = False) -> Job:
        """All the endpoints belong to one meta graph. `exact` keeps XLA compilation and stated shapes, for timing."""
        runs = list(runs)
        endpoints = list(dict.fromkeys(endpoint for endpoint, _ in runs))
        program = self._model.programs[endpoints[0].program]
        nodes, variables = self._gather(program, endpoints, drawn)
        paths = assets(program, self._folder)
        fed = [value for e in endpoints for given in e.inputs.values() if (value := program.main.find(given.tensor))]
        # What lies behind a fed tensor never runs, but it has to be there.
        present = executed([*nodes, *(value.node for value in fed)])
        graph = lower_part(program, present, {f for node in present for f in referenced_functions(node)})
        _make_repeatable(graph, keeps_xla=exact)
        checkpoint = self._model.checkpoint
        return Job(
            protobufs.serialize(graph),
            str(checkpoint.prefix) if checkpoint else "",
            variables,
            [node.name for node in initializers(program)],
            {tensor: path for tensor, path in paths.items() if program.main.nodes[tensor.partition(":")[0]] in present},
            [
                Run(
                    {endpoint.inputs[name].tensor: array for name, array in batch.items()},
                    endpoint.outputs,
                    endpoint.targets,
                    [name for name in endpoint.updated if name in variables],
                )
                for endpoint, batch in runs
            ],
        )


def _make_repeatable(graph: GraphDef, keeps_xla: bool) -> None:
    """Seeds make dropout the same in both models. XLA would ignore them, and cannot compile taps."""
    for function in [] if keeps_xla else graph.library.function:
        if "_XlaMustCompile" in function.attr:
            del function.attr["_XlaMustCompile"]
    for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def)):
        if node.device and not node.name.startswith("mprewrite/tap"):
            node.device = ""
        # Shapes that TensorFlow 1 recorded, as for a batch norm's gradient, can fail today's inference.
        for name in ("_class",) if keeps_xla else ("_class", "_XlaMustCompile", "_output_shapes"):
            if name in node.attr:
                del node.attr[name]
        if (signature := registered_signature(node.op)) and "seed2" in signature.defaults:
            node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(node.name.encode())
