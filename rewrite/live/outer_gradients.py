"""The gradients of a call that takes a training step, and so has none."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from mprewrite.ir.tensorflow_internals import content_of


def failing_gradients(call: Any, message: str) -> list[Any]:
    """Return gradients that raise when they are computed. An eager tape builds them even if nobody asks for them.

    They are NaN, for XLA cannot raise.
    """

    def gradient(value: Any) -> Any:
        content = content_of(value)
        dtype = tf.as_dtype(content[0]) if content else value.dtype
        return tf.fill(() if content else tf.shape(value), tf.constant(math.nan, dtype)) if dtype.is_floating else None

    with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[message])]):
        return [gradient(value) for value in call.inputs]
