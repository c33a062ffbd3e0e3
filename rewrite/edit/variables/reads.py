"""Make an op that reads a variable take its elements from a tensor instead."""

from __future__ import annotations

from mprewrite.edit.builder import Builder
from mprewrite.ir.dtypes import INT32
from mprewrite.ir.graph import Node, Value


def read_from(content: Value, read: Node) -> None:
    """Turn a read, a lookup or a VariableShape into the op that does the same to `content`. It keeps its name."""
    attrs = read.proto.attr
    if read.op == "ResourceGather":
        axis = Builder.beside(read).constant(read.attr("batch_dims").i, INT32)
        attrs["Tparams"].type, attrs["Taxis"].type = content.dtype, INT32
        read.set_inputs([content, read.inputs[1], axis])
        read.become("GatherV2", keep=("Tparams", "Tindices", "Taxis", "batch_dims"))
        return
    read.set_input(0, content)
    if read.op == "ResourceGatherNd":
        attrs["Tparams"].type = content.dtype
        read.become("GatherNd", keep=("Tparams", "Tindices"))
    else:
        attrs["T"].type = content.dtype
        read.become("Shape" if read.op == "VariableShape" else "Identity", keep=("T", "out_type"))
