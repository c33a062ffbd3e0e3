"""Running one op in NumPy on a tensor of any size that holds only a few different numbers.

A graph states its sizes in its constants, so it cannot be run on smaller tensors. Instead each axis is cut into three
stretches, and a tensor is constant along each. A sum weighs a stretch by its length, so the results are exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import Shape

_STRETCHES = 3
_MOST_INTEGERS = 64  # Integers are sizes and axes, and are held in full.
_TOLERANCE = 1e-4  # Covers constants that people write to five digits.
_NOISE, _PLAIN = 3e-7, 1e-3  # A term between these shares of a sum is real, and yet within the tolerance.


class Sample(NamedTuple):
    """A tensor of `shape`. Unless it holds integers, `array` has one element for each stretch."""

    array: Array
    shape: Shape

    @property
    def is_integer(self) -> bool:
        return self.array.dtype.kind == "i"

    @property
    def largest(self) -> float:
        return float(np.abs(self.array).max())

    def is_lost_in(self, total: Sample) -> bool:
        """Return whether this term is too small for a comparison to notice, although it is not zero."""
        return _NOISE * total.largest < self.largest < _PLAIN * total.largest

    def equals(self, other: Sample) -> bool:
        """Return whether both hold the same numbers, other than zeros alone. Axes of size 1 do not count."""
        if _long_axes(self.shape) != _long_axes(other.shape) or self.array.size != other.array.size:
            return False
        return bool(np.abs(self.array.ravel() - other.array.ravel()).max() < _TOLERANCE * self.largest)


def random_sample(shape: Shape, generator: np.random.Generator) -> Sample:
    return Sample(generator.normal(0.5, 1.5, _compact(shape)), shape)


def sample_of(elements: Any, shape: Shape | None = None) -> Sample:
    """Return a constant as a sample. With a shape, one element stands for all. Raise ValueError if it is too varied."""
    array = np.asarray(elements)
    shape = array.shape if shape is None else shape
    if array.dtype.kind in "iu" and math.prod(shape) <= _MOST_INTEGERS:
        return Sample(np.resize(array.astype(np.int64), shape), shape)
    if array.dtype.kind != "f" or not array.size or (shape != _compact(shape) and (array != array.flat[0]).any()):
        raise ValueError("The constant has too many different numbers.")
    return Sample(np.resize(array.astype(np.float64), _compact(shape)), shape)


def run_op(op: str, operands: Sequence[Sample], keep_dims: bool = False) -> Sample:
    """Return the result of an op that needs no other attribute. Raise ValueError if samples cannot express it."""
    if op in _ELEMENTWISE:
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        return Sample(np.asarray(_ELEMENTWISE[op](*(each.array for each in operands))), shape)
    if op in ("Sum", "Mean"):
        return _reduced(*operands, is_mean=op == "Mean", keep_dims=keep_dims)
    if op in _MOVES:
        return _MOVES[op](*operands)
    if op in _ON_INTEGERS and all(each.is_integer for each in operands):
        return sample_of(np.asarray(_ON_INTEGERS[op](*(each.array for each in operands)), np.int64))
    raise ValueError(f"{op} has no rule.")


def reshaped(sample: Sample, sizes: Sequence[int]) -> Sample:
    """Return a sample with axes of size 1 added or dropped. One of the sizes may be -1."""
    missing = math.prod(sample.shape) // max(-math.prod(sizes), 1)
    shape = tuple(missing if size < 0 else int(size) for size in sizes)
    if sample.is_integer:
        return sample_of(sample.array.reshape(shape))
    if _long_axes(shape) != _long_axes(sample.shape):
        raise ValueError("The reshape mixes axes.")
    return Sample(sample.array.reshape(_compact(shape)), shape)


def broadcast_axes(first: Sample, second: Sample) -> list[Sample]:
    """Return, for each of two shapes, the axes along which it is repeated to meet the other."""
    shapes = first.array.tolist(), second.array.tolist()
    rank = max(map(len, shapes))
    return [sample_of(np.flatnonzero(np.equal([1] * (rank - len(shape)) + shape, 1))) for shape in shapes]


def _compact(shape: Shape) -> Shape:
    return tuple(min(size, _STRETCHES) for size in shape)


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _reduced(data: Sample, axes: Sample, *, is_mean: bool, keep_dims: bool) -> Sample:
    if data.is_integer:
        raise ValueError("Integers are not summed.")
    array, shape = data.array, list(data.shape)
    for axis in axes.array.ravel().tolist():
        size = shape[axis]
        lengths = [size // 3, size // 4, size - size // 3 - size // 4] if size > _STRETCHES else [1] * size
        total = np.swapaxes(array, axis, -1) @ np.array(lengths, np.float64)[:, None]
        array, shape[axis] = np.swapaxes(total, axis, -1) / (size if is_mean else 1), 1
    kept = Sample(array, tuple(shape))
    return kept if keep_dims else reshaped(kept, np.delete(np.array(shape, int), axes.array.ravel()).tolist())


def _repeated(data: Sample, sizes: Array) -> Sample:
    shape = np.broadcast_shapes(data.shape, tuple(sizes.tolist()))
    if data.is_integer:
        return sample_of(np.broadcast_to(data.array, shape))
    return Sample(np.broadcast_to(data.array, _compact(shape)), shape)


def _stitched(*parts: Array) -> Array:
    indices, data = (np.concatenate(half, axis=None) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]))
    result = np.zeros(indices.max() + 1, np.int64)
    result[indices] = data
    return result


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Identity": np.asarray,
    "StopGradient": np.asarray,
    "ZerosLike": np.zeros_like,
    "Neg": np.negative,
    "Add": np.add,
    "AddV2": np.add,
    "AddN": lambda *terms: reduce(np.add, terms),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "MulNoNan": np.multiply,
    "RealDiv": np.divide,
    "DivNoNan": np.divide,
    "Reciprocal": lambda x: 1 / x,
    "Square": np.square,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: x**-0.5,
    "Exp": np.exp,
    "Erf": np.vectorize(math.erf),
    "Erfc": np.vectorize(math.erfc),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "ReciprocalGrad": lambda y, gradient: -gradient * y**2,
    "SqrtGrad": lambda y, gradient: gradient / (2 * y),
    "RsqrtGrad": lambda y, gradient: -0.5 * gradient * y**3,
    "TanhGrad": lambda y, gradient: gradient * (1 - y**2),
    "SigmoidGrad": lambda y, gradient: gradient * y * (1 - y),
    "Maximum": np.maximum,
    "GreaterEqual": np.greater_equal,
    "Select": np.where,
    "SelectV2": np.where,
}
_MOVES: dict[str, Callable[..., Sample]] = {
    "Shape": lambda data: sample_of(np.array(data.shape, np.int64)),
    "Size": lambda data: sample_of(math.prod(data.shape)),
    "Rank": lambda data: sample_of(len(data.shape)),
    "Reshape": lambda data, sizes: reshaped(data, sizes.array.tolist()),
    "BroadcastTo": lambda data, sizes: _repeated(data, sizes.array),
    "Fill": lambda sizes, data: _repeated(data, sizes.array),
    "Tile": lambda data, multiples: _repeated(data, multiples.array * data.shape),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "FloorMod": np.mod,
    "FloorDiv": np.floor_divide,
    "Prod": lambda data, axes: np.prod(data, tuple(axes.ravel())),
    "GatherV2": np.take,
    "Range": np.arange,
    "DynamicStitch": _stitched,
}
