"""What must never be run: ops that reach the network, Python, queues, iterators or foreign files."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

from mprewrite import ops
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variables.use import VariableUse, is_write
from mprewrite.ir.graph import Node, Value
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Tag
from mprewrite.runtime.worker import CannotRun

# An op that keeps state is refused unless it is known to keep it in memory.
_CONTAINED = ops.tagged(Tag.IN_MEMORY)
_CONTAINED_KINDS = re.compile(
    r"Random|Rng|TruncatedNormal|CandidateSampler$|^Stateful(Uniform|StandardNormal)|^SampleDistorted"
    r"|HashTable|^LookupTable|^Cudnn|^TensorArray|^BoostedTrees"
)
# These reach outside although TensorFlow calls some of them stateless.
_OUTWARD = re.compile(
    r"File|PyFunc|Dataset|Iterator|Queue|Reader|Rpc|^Debug(?!Gradient)|^ImmutableConst|^Abort|^Save|^Restore|^Load"
    r"|Checkpoint|Vocab|Send|Recv|Collective|Nccl|Remote|Host|XlaCustomCall|TPU"
)
# A compiled module only computes, unless it talks to the host or calls code of its own.
_OUTWARD_IN_MODULE = re.compile(rb"(infeed|outfeed|send|recv)_v\d|hlo\.(infeed|outfeed|send|recv)")
_OUTWARD_CALL = re.compile(rb"(?i)(tf|[cg]pu_|python_?|host_?)callback|__gpu\$|triton|mosaic|ptx")
_BYTECODE = b"ML\xefR"
_ASSET_READERS = {"ReadFile": 0, "InitializeTableFromTextFile": 1, "InitializeTableFromTextFileV2": 1}


def refuse_unsafe(nodes: Iterable[Node], flow: Flow, use: VariableUse, assets: Container[str]) -> None:
    """Raise CannotRun if a node is a custom op, or may touch anything but the model and its assets."""
    for node in nodes:
        if node.op in node.graph.program.functions:
            continue
        if node.op in _ASSET_READERS and _is_asset(node.inputs[_ASSET_READERS[node.op]], flow, use, assets):
            continue
        if node.op == "PrintV2" and b"file:" not in node.attr("output_stream").s:
            continue
        if not node.is_registered:
            raise CannotRun(f"it needs the custom op {node.op}")
        is_contained = node.op in _CONTAINED or is_write(node) or _CONTAINED_KINDS.search(node.op)
        is_outward = _OUTWARD.search(node.op) or (node.op == "XlaCallModule" and _reaches_out(node.attr("module").s))
        if is_outward or (node.is_stateful and not is_contained):
            raise CannotRun(f"it reaches {node.op} ({node.origin}), which may touch something outside the model")


def _reaches_out(module: bytes) -> bool:
    may_hide_names = not module.startswith(_BYTECODE) and b"\\" in module
    calls_out = b"custom_call" in module and _OUTWARD_CALL.search(module)
    return bool(may_hide_names or calls_out or _OUTWARD_IN_MODULE.search(module))


def _is_asset(path: Value, flow: Flow, use: VariableUse, assets: Container[str]) -> bool:
    def origins(value: Value) -> list[Value]:
        node = value.node
        if node.graph.is_top_level and value.name in assets:
            return []
        variables = use.variables_at.get(node.inputs[0] if node.op == "ReadVariableOp" else value, [])
        if variables and not any(use.of[variable].writes or variable.key for variable in variables):
            return [load.node.inputs[1] for variable in variables for load in use.of[variable].loads]
        return (
            [edge.value for edge in flow.sources(value)] if value in flow.crossed_from or node.op == "Identity" else []
        )

    leaves = [value for value in closure([path], origins) if not origins(value)]
    return all(value.node.graph.is_top_level and value.name in assets for value in leaves)
