"""Dtypes as the protobufs number them, and the limits of the two 16-bit formats."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
import tensorflow as tf

Array = npt.NDArray[Any]
Batch = dict[str, Array]  # The values for one run, by input name.

UNKNOWN = 0
FLOAT32: int = tf.float32.as_datatype_enum
FLOAT64: int = tf.float64.as_datatype_enum
FLOAT16: int = tf.float16.as_datatype_enum
BFLOAT16: int = tf.bfloat16.as_datatype_enum
INT32: int = tf.int32.as_datatype_enum
INT64: int = tf.int64.as_datatype_enum
UINT32: int = tf.uint32.as_datatype_enum
BOOL: int = tf.bool.as_datatype_enum
STRING: int = tf.string.as_datatype_enum
RESOURCE: int = tf.resource.as_datatype_enum
VARIANT: int = tf.variant.as_datatype_enum

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
WIDE_INTEGERS = frozenset({INT32, INT64, UINT32, tf.uint64.as_datatype_enum})
BYTES = frozenset({tf.int8.as_datatype_enum, tf.uint8.as_datatype_enum})
INTEGERS = WIDE_INTEGERS | BYTES | {tf.int16.as_datatype_enum, tf.uint16.as_datatype_enum}
COMPLEXES = frozenset({tf.complex64.as_datatype_enum, tf.complex128.as_datatype_enum})
DIFFERENTIABLE = FLOATS | COMPLEXES | {VARIANT}  # A variant may be a list of floats.

_REF_OFFSET = 100


def without_ref(dtype: int) -> int:
    return dtype % _REF_OFFSET


def dtype_name(dtype: int) -> str:
    try:
        return str(tf.as_dtype(dtype).name)
    except (TypeError, KeyError):
        return "unknown"


def numpy_dtype(dtype: int) -> Any:
    return tf.as_dtype(dtype).as_numpy_dtype


def bytes_of(array: Array) -> int:
    """Return the memory that an array takes, with that of its strings."""
    return array.nbytes + (sum(map(sys.getsizeof, array.flat)) if array.dtype == object else 0)


@dataclass(frozen=True)
class HalfFormat:
    """A 16-bit float format and its limits."""

    name: str
    dtype: int
    largest: float
    smallest_normal: float
    fraction_bits: int


HALF_FORMATS = {
    "float16": HalfFormat("float16", FLOAT16, 65504.0, 2.0**-14, 10),
    "bfloat16": HalfFormat("bfloat16", BFLOAT16, 3.3895e38, 2.0**-126, 7),
}
