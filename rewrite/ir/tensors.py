"""Reading the numbers that a Const holds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from mprewrite.errors import ModelError
from mprewrite.ir.dtypes import RESOURCE, Array
from mprewrite.ir.graph import Node, Shape, Value, shape_of

_ELEMENT_LISTS = [
    f"{kind}_val" for kind in ("float", "half", "double", "int", "int64", "uint32", "uint64", "bool", "string")
]


def stored_elements(node: Node) -> Array:
    """A Const's elements as the file holds them: one element stands for a tensor that repeats it."""
    tensor = node.attr("value").tensor
    listed = sum(len(getattr(tensor, name)) for name in _ELEMENT_LISTS)
    listed += (len(tensor.scomplex_val) + len(tensor.dcomplex_val)) // 2
    if not tensor.tensor_content and listed < math.prod(dim.size for dim in tensor.tensor_shape.dim):
        short = type(tensor)()
        short.CopyFrom(tensor)
        short.tensor_shape.CopyFrom(tf.TensorShape([max(listed, 1)]).as_proto())
        return _decode(node, short)
    return _decode(node, tensor).ravel()


def constant_array(node: Node) -> Array:
    return _decode(node, node.attr("value").tensor)


def _decode(node: Node, tensor: Any) -> Array:
    try:
        return np.asarray(tf.make_ndarray(tensor))
    except (ValueError, TypeError, KeyError, MemoryError) as error:
        raise ModelError(f"The constant {node.name} is damaged ({error}); export the model again.") from error


def stated_shape(value: Value) -> Shape | None:
    """Return the shape that the file states for a tensor, or for the tensor or variable that it is a copy of."""
    while value.shape is None and value.node.op in ("Cast", "Identity", "ReadVariableOp"):
        value = value.node.inputs[0]
    if value.dtype != RESOURCE:
        return value.shape
    return shape_of(value.node.attr("shape").shape) if value.node.op == "VarHandleOp" else None
