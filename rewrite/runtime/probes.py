"""Plausible inputs, made from an endpoint's dtypes and shapes alone."""

from __future__ import annotations

import math

import numpy as np

from mprewrite.analysis import ops
from mprewrite.analysis.endpoints import Endpoint, Input
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variable_use import VariableUse
from mprewrite.ir.builder import constant_array
from mprewrite.ir.dtypes import BOOL, FLOATS, STRING, WIDE_INTEGERS, Array, dtype_name, numpy_dtype
from mprewrite.ir.graph import Shape, Use, Value
from mprewrite.ir.reachability import closure
from mprewrite.runtime.encodings import made_up_string
from mprewrite.runtime.jobs import Batch
from mprewrite.runtime.worker import CannotRun

_MOST_IDS, _IDS_TRIED, _MOST_BATCHES = 1000, 256, 8
# Batch size, other unknown sizes and the bound on integers. A later guess serves if the model refuses an earlier one.
_GUESSES = ((2, 32, _MOST_IDS), (1, 224, 2), (1, 1, 1))
_MOST_ELEMENTS = 2**26
_WEIGHTED = ("MatMul", "BatchMatMulV2", "Conv2D", "DepthwiseConv2dNative")
_COPIES = ("Identity", "Cast", "ReadVariableOp")


def probe_batches(endpoint: Endpoint, flow: Flow, use: VariableUse) -> list[Batch]:
    main = flow.model.programs[endpoint.program].main
    random = np.random.default_rng(0)
    batches: list[Batch] = []
    for batch_size, other_size, bound in _GUESSES if endpoint.inputs else _GUESSES[:1]:
        batch = {}
        for name, given in endpoint.inputs.items():
            value = main.find(given.tensor)
            stated = given.shape if given.shape is not None or value is None else _shape_from_use(value, use)
            stated = (1,) if stated is None and batches else stated
            shape = tuple(size if size >= 0 else other_size if i else batch_size for i, size in enumerate(stated or ()))
            if math.prod(shape) > _MOST_ELEMENTS:
                break
            if given.dtype == STRING:
                content = made_up_string(value, flow, other_size, random) if value and bound > 1 else b""
                batch[name] = np.full(shape, np.array(content, object), object)
                continue
            rows = _table_rows(value, flow, use) if value and given.dtype not in FLOATS else None
            batch[name] = _make(name, given, shape, min(bound, rows or 2), random)
        else:
            batches.append(batch)
    if not batches:
        raise CannotRun("its inputs are too large to make up")
    return batches


def other_ids(endpoint: Endpoint, sample: Batch, flow: Flow, use: VariableUse) -> list[Batch]:
    """The sample with made-up table indices. One special token that the samples lack can reach 100 times further."""
    main, random = flow.model.programs[endpoint.program].main, np.random.default_rng(0)
    values = {name: main.find(given.tensor) for name, given in endpoint.inputs.items() if given.dtype in WIDE_INTEGERS}
    bounds = {name: rows for name, value in values.items() if value and (rows := _table_rows(value, flow, use))}
    count = max((sample[name].size for name in bounds), default=0)

    def ids(name: str) -> Array:
        return _make(name, endpoint.inputs[name], sample[name].shape, min(_MOST_IDS, bounds[name]), random)

    batches = min(math.ceil(_IDS_TRIED / count), _MOST_BATCHES) if count else 0
    return [sample | {name: ids(name) for name in bounds} for _ in range(batches)]


def _make(name: str, given: Input, shape: Shape, bound: int, random: np.random.Generator) -> Array:
    if dtype_name(given.dtype) in ("resource", "variant", "unknown"):
        raise CannotRun(f"no value can be made up for its input {name}")
    dtype = numpy_dtype(given.dtype)
    if shape and (given.dtype == BOOL or "mask" in name.lower()):
        mask = np.ones(shape)
        mask[-1:, ..., shape[-1] - shape[-1] // 8 :] = 0 if len(shape) > 1 else 1
        return mask.astype(dtype)
    if given.dtype in FLOATS or np.dtype(dtype).kind == "c":
        return np.asarray(random.uniform(1e-3, 1 - 1e-3, shape)).astype(dtype)
    if not shape:
        return np.asarray(given.dtype != BOOL, dtype)
    if dtype == np.uint8 and bound > 1 and len(shape) > 2:
        return random.integers(0, 256, shape, dtype)
    # As in text, low ids are the most frequent. They hold the special tokens, which give the largest activations.
    return np.floor((bound + 1) ** random.uniform(0, 1, shape) - 1).astype(dtype)


def _known_shape(value: Value, use: VariableUse) -> Shape | None:
    while value.shape is None and value not in use.variables_at and value.node.op in _COPIES:
        value = value.node.inputs[0]
    variables = use.variables_at.get(value)
    return variables[0].shape if variables else value.shape


def _table_rows(value: Value, flow: Flow, use: VariableUse) -> int | None:
    """The size of the smallest table that these integers index."""

    def keeps_index(edge: Use) -> bool:
        return edge in flow.crossed_to or edge.node.op in ops.VIEWS | {"Cast", "StridedSlice", "SelectV2"}

    lookups = [edge.node for v in flow.downstream([value], keeps_index) for edge in v.uses if edge.position == 1]
    shapes = [_known_shape(node.inputs[0], use) for node in lookups if node.op in ops.LOOKUPS]
    return min((shape[0] for shape in shapes if shape and shape[0] > 0), default=None)


def _shape_from_use(value: Value, use: VariableUse) -> Shape | None:
    """An input of unknown rank must still fit the weight that it meets."""
    copies = closure([value], lambda v: [node.output for node, _ in v.uses if node.op in _COPIES])
    for node, position in (edge for copy in copies for edge in copy.uses):
        if position != 0 or not (node.op in _WEIGHTED or node.op == "Reshape"):
            continue
        other = node.inputs[1]
        if node.op == "Reshape" and other.node.op == "Const":
            return tuple(constant_array(other.node).ravel().tolist())
        if node.op == "Reshape" and other.node.op == "Pack":
            return tuple(int(constant_array(v.node)) if v.node.op == "Const" else -1 for v in other.node.inputs)
        if node.op in _WEIGHTED and len(weight := _known_shape(other, use) or ()) >= 2:
            is_transposed = node.attr("transpose_b").b or node.attr("adj_y").b
            return (*[-1] * (len(weight) - 1), weight[-1 if is_transposed else -2])
    return None
