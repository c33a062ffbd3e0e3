"""Running on a CPU a model that was planned for a GPU, with the rounding that a GPU would give.

A GPU's kernels read half, sum in float32 and round once. So such an op is run in float32 between casts, and one that
takes channels first is run between transposes.

    y = Conv2D(x, w)    half, NCHW
    y = Cast(Transpose(Conv2D(Transpose(Cast(x)), Cast(w))))
"""

from __future__ import annotations

from mprewrite import ops
from mprewrite.analysis.analyses import Analyses
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import copy_node
from mprewrite.ir.cloning import clone_model
from mprewrite.ir.data_formats import set_channels_last, takes_channels_first
from mprewrite.ir.dtypes import FLOAT32, FLOATS, HALF_FORMATS, INT32
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import Node, Value
from mprewrite.targets.kernel_faults import cpu_fault
from mprewrite.targets.target import Target, has_only_gpu_kernel

_TARGETS = {half.dtype: Target(half, "gpu") for half in HALF_FORMATS.values()}


def emulating_gpu(given: Analyses) -> Analyses:
    """Return a model that a CPU runs as a GPU would run this one, which stays as it is."""
    if not any(map(_needs_emulation, given.model.nodes())):
        return given
    model = clone_model(given.model)
    for graph in model.graphs():
        frames = Frames(graph)
        for node in filter(_needs_emulation, graph):
            builder = Builder.beside(node)
            _emulate(node, builder.within(node.inputs[0]) if frames.has_control_flow else builder)
    return Analyses(model)


def _needs_emulation(node: Node) -> bool:
    return len(node.outputs) == 1 and node.is_registered and (_rounds_otherwise(node) or _needs_transposes(node))


def _rounds_otherwise(node: Node) -> bool:
    """Return whether the node is half, and a CPU would refuse it or might sum it in half."""
    target = _TARGETS.get(node.output.dtype)
    if target is None or not target.may_need_gpu(node):
        return False
    is_summed = node.op in ops.MATMULS or target.averages_in_float32(node)
    is_gpu_only = node.op in ops.HALF_CAPABLE and has_only_gpu_kernel(node.op, target.half)
    return is_summed or is_gpu_only or bool(cpu_fault(node, target.half))


def _needs_transposes(node: Node) -> bool:
    is_spatial = any(word in node.op for word in ("Conv", "Pool", "Space"))
    return is_spatial and takes_channels_first(node)


def _emulate(node: Node, builder: Builder) -> None:
    """Do the node's work in a copy, and leave the node to pass the result on under its old name."""
    dtype, copy = node.output.dtype, copy_node(node, node.graph)
    copy.drop_attr("_output_shapes")
    copy.set_inputs(node.inputs)
    copy.add_control(*node.controls)
    if _rounds_otherwise(node):
        for slot in (slot for slot in copy.slots() if slot.dtype in _TARGETS):
            copy.set_type(slot.attr, FLOAT32, slot.position)
        copy.set_inputs(builder.cast(use.value, use.dtype) for use in copy.reads())
    result = builder.cast(_run_channels_last(copy, builder) if _needs_transposes(node) else copy.output, dtype)
    node.proto.attr["T"].type = dtype
    node.become("Identity", keep=("T",))
    node.set_inputs([result])


def _run_channels_last(node: Node, builder: Builder) -> Value:
    """Switch the node to channels-last, and return its result in the old order."""
    rank = len(node.attr("strides").list.i) or len(node.attr("data_format").s)
    order = builder.constant([0, *range(2, rank), 1], INT32)
    set_channels_last(node, rank)
    for use in node.reads():
        # Besides filters and images, these ops read only lists with a number for each axis, or a height and a width.
        if not use.port.argument.startswith("filter") and use.value.shape != (2,):
            moved = builder.value("Transpose" if use.dtype in FLOATS else "Gather", use.value, order)
            node.set_input(use.position, moved)
    if "Filter" in node.op:
        return node.output
    return builder.value("Transpose", node.output, builder.constant([0, rank - 1, *range(1, rank - 1)], INT32))
