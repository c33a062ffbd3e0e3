"""What is known of constants and stored weights without running anything."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mprewrite import ops
from mprewrite.analysis.flow import Flow
from mprewrite.ir.dtypes import FLOATS, Array, HalfFormat, numpy_dtype
from mprewrite.ir.graph import Node, Value
from mprewrite.ir.tensors import stored_elements
from mprewrite.ops.schema import Math

_CARRIERS = ops.computing(Math.COPY, Math.CAST)
_CHUNK = 2**20
_MOST_LOSS = 0.005  # Ten times the rounding error of a normal half.


def source_of(value: Value, flow: Flow) -> Value:
    """The tensor that `value` merely copies, casts or spreads."""
    for _ in range(1000):  # Bounded, because a loop variable can be its own source.
        node = value.node
        if value in flow.crossed_from:
            # A loop passes an invariant on to itself.
            outer = [use.value for use in flow.crossed_from[value] if use.value is not value]
            if len(outer) != 1:
                break
            value = outer[0]
        elif node.op in _CARRIERS:
            value = node.inputs[value.index if node.op == "IdentityN" else node.op == "Fill"]
        else:
            break
    return value


def uniform_value(value: Value, flow: Flow) -> float | None:
    """The number that every element of `value` holds, if the graph says so."""
    node = source_of(value, flow).node
    if node.op in ("ZerosLike", "OnesLike"):
        return float(node.op == "OnesLike")
    if node.op != "Const" or math.prod(node.output.shape or ()) == 0:
        return None
    elements = stored_elements(node)
    if elements.dtype == object or elements.dtype.kind == "c" or elements[0] != elements[-1]:
        return None
    return float(elements[0]) if (elements == elements[0]).all() else None


def is_weight(node: Node) -> bool:
    """Whether it is a Const that holds more than one float."""
    if node.op != "Const" or node.output.dtype not in FLOATS:
        return False
    tensor = node.attr("value").tensor
    is_listed = len(tensor.float_val) + len(tensor.half_val) + len(tensor.double_val) > 1
    return is_listed or (not tensor.float_val and math.prod(node.output.shape or ()) > 1)


@dataclass(frozen=True)
class Spread:
    """Statistics of a tensor's finite elements."""

    extreme: float  # The element of largest magnitude, with its sign.
    gain: float  # What a matmul with it does to the size of its other operand, roughly.
    vanishes: bool  # Whether rounding to half loses a real share of its norm.
    span: float = 0.0  # From its least element to its greatest.


def spread_of(array: Array, half: HalfFormat) -> Spread:
    flat = array.ravel()
    extreme = squares = span = 0.0
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        low, high = float(chunk.min()), float(chunk.max())
        if not math.isfinite(high - low):
            chunk = chunk[np.isfinite(chunk)]
            low, high = float(chunk.min(initial=0)), float(chunk.max(initial=0))
        peak, span = max(-low, high), max(span, high - low)
        extreme = max(extreme, low, high, key=abs)
        if peak:
            squares += float(np.square(chunk / peak).sum()) * peak * peak
    vanishes = False
    if 0 < math.sqrt(squares / max(flat.size, 1)) < half.smallest_normal:
        sample = flat[:_CHUNK].astype(np.float64)
        sample = sample[np.isfinite(sample)]
        lost = np.linalg.norm(sample - sample.astype(numpy_dtype(half.dtype)).astype(np.float64))
        vanishes = flat.size == 1 or bool(lost > _MOST_LOSS * np.linalg.norm(sample))
    return Spread(extreme, math.sqrt(squares / max(array.shape[-1:] or (1,))) if flat.size else 0.0, vanishes, span)
