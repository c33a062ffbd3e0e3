"""Layers that can be written in many ways. Each takes a `Speller`, which picks one of the ways at random."""

import math
import random
from functools import reduce

import numpy as np
import tensorflow as tf

from support.graphs import normal

SHAPE = (3, 2, 4, 24)  # Batch, heads, positions and features.
WIDTH = SHAPE[-1]


class Speller:
    """Arithmetic in a seeded choice of equal spellings. With no seed, it is the first of each."""

    def __init__(self, seed=None, drops_axes=True):
        self.drops_axes = drops_axes  # Whether a mean may lose its axis, and get it back later.
        self._random = None if seed is None else random.Random(seed)

    def choice(self, *spellings):
        return (self._random.choice(spellings) if self._random else spellings[0])()

    def either(self, *spellings):
        result = self.choice(*spellings)
        return tf.identity(result) if self._random and self._random.random() < 0.1 else result

    def _shuffled(self, operands):
        return self._random.sample(operands, len(operands)) if self._random else operands

    def sum(self, *terms):
        return reduce(lambda a, b: self.either(lambda: a + b), self._shuffled(terms))

    def product(self, *factors):
        """Multiply in any order. A Python number may become a divisor."""
        first, *rest = self._shuffled(factors)
        if isinstance(first, float):
            first, rest = rest[0], [first, *rest[1:]]
        return reduce(self._times, rest, first)

    def _times(self, a, b):
        divided = [lambda: a / (1 / b)] if isinstance(b, float) else []
        return self.either(lambda: a * b, lambda: b * a, *divided)

    def difference(self, a, b):
        return self.either(lambda: a - b, lambda: a + (-b), lambda: -(b - a))

    def square(self, a):
        return self.either(lambda: tf.square(a), lambda: a * a, lambda: a**2)

    def cube(self, a):
        return self.either(lambda: a**3, lambda: a * a * a, lambda: tf.square(a) * a)

    def over_root(self, a, b):
        return self.either(
            lambda: a * tf.math.rsqrt(b),
            lambda: a / tf.sqrt(b),
            lambda: a * (1 / tf.sqrt(b)),
            lambda: tf.math.reciprocal(tf.sqrt(b)) * a,
            lambda: a * b**-0.5,
            lambda: a / b**0.5,
        )

    def mean(self, a):
        dropping = [lambda: tf.reduce_mean(a, -1)[..., None], lambda: tf.expand_dims(tf.reduce_mean(a, 3), 3)]
        return self.either(
            lambda: tf.reduce_mean(a, -1, True),
            lambda: self.product(tf.reduce_sum(a, 3, True), 1 / WIDTH),
            *(dropping if self.drops_axes else []),
        )

    def gate(self, x, curve):
        """Return x * (1 + curve) / 2."""
        return self.either(
            lambda: self.product(0.5, x, self.sum(curve, 1.0)),
            lambda: self.product(x, self.sum(self.product(0.5, curve), 0.5)),
            lambda: self.product(0.5, self.sum(x, self.product(x, curve))),
        )


def vector(seed, around=0.0):
    return tf.constant(around + normal(WIDTH, seed=seed, scale=0.2))


def dense(x, seed):
    return tf.matmul(x, normal(WIDTH, WIDTH, seed=seed, scale=WIDTH**-0.5))


def layer_norm(s, x, gain=None, offset=None):
    mean = s.mean(x)
    centred = s.difference(x, mean)
    variance = s.either(
        lambda: s.mean(s.square(centred)),
        lambda: s.mean(tf.math.squared_difference(x, tf.stop_gradient(mean))),
        lambda: tf.nn.moments(x, [-1], keepdims=True)[1],
        lambda: s.difference(s.mean(s.square(x)), s.square(mean)),
        lambda: tf.maximum(s.mean(s.square(x)) - s.square(mean), 0.0),
    )
    spread = s.sum(variance, 1e-3)
    gain, offset = (vector(1, around=1), vector(2)) if gain is None else (gain, offset)

    def with_one_factor():
        factor = s.over_root(gain, spread)
        return s.sum(s.product(x, factor), s.difference(offset, s.product(mean, factor)))

    return s.either(
        lambda: s.sum(s.product(s.over_root(centred, spread), gain), offset),
        lambda: s.sum(s.product(centred, s.over_root(gain, spread)), offset),
        lambda: s.sum(s.over_root(s.product(centred, gain), spread), offset),
        with_one_factor,
    )


def rms_norm(s, x, gain=None):
    spread, gain = s.sum(s.mean(s.square(x)), 1e-3), vector(1, around=1) if gain is None else gain
    dropping = [lambda: x * tf.math.rsqrt(tf.reduce_mean(s.square(x), -1) + 1e-3)[:, :, :, None] * gain]
    return s.either(
        lambda: s.product(s.over_root(x, spread), gain),
        lambda: s.product(x, s.over_root(gain, spread)),
        *(dropping if s.drops_axes else []),
        lambda: s.over_root(s.product(x, gain), spread),
    )


def exact_gelu(s, x):
    root = math.sqrt(0.5)
    return s.either(
        lambda: s.gate(x, tf.math.erf(s.product(x, root))),
        lambda: s.gate(x, -tf.math.erf(s.product(x, -root))),
        lambda: s.product(0.5, x, tf.math.erfc(s.product(-x, root))),
    )


def tanh_gelu(s, x):
    slope, cubic = math.sqrt(2 / math.pi), 0.044715
    inner = s.either(
        lambda: s.product(slope, s.sum(x, s.product(cubic, s.cube(x)))),
        lambda: s.product(slope, x, s.sum(s.product(cubic, s.square(x)), 1.0)),
        lambda: s.sum(s.product(slope, x), s.product(slope * cubic, s.cube(x))),
    )
    return s.either(lambda: s.gate(x, tf.tanh(inner)), lambda: s.product(x, tf.sigmoid(s.product(2.0, inner))))


def batch_norm(s, x):
    gain, offset, mean, variance = vector(1, around=1), vector(2), vector(3), vector(4, around=1.5)
    return s.either(
        lambda: tf.compat.v1.nn.fused_batch_norm(x, gain, offset, mean, variance, 1e-3, is_training=False)[0],
        lambda: tf.nn.batch_normalization(x, mean, variance, offset, gain, 1e-3),
        lambda: s.sum(s.product(s.over_root(s.difference(x, mean), variance + 1e-3), gain), offset),
    )


def attention(s, x):
    keys, values = dense(x, 1), dense(x, 2)
    product = s.either(
        lambda: tf.matmul(x, keys, transpose_b=True), lambda: tf.matmul(x, tf.transpose(keys, [0, 1, 3, 2]))
    )
    scores, dropped = s.product(product, 0.25), tf.constant(1 - np.tri(SHAPE[2], dtype=np.float32))
    masked = s.either(lambda: s.sum(scores, dropped * -1e9), lambda: scores - 1e9 * dropped)
    return tf.matmul(tf.nn.softmax(masked), values)


def _mean(x):
    return tf.reduce_mean(x, -1, True)


IDIOMS = {
    "layer norm": layer_norm,
    "rms norm": rms_norm,
    "exact gelu": exact_gelu,
    "tanh gelu": tanh_gelu,
    "batch norm": batch_norm,
    "attention": attention,
}
LOOK_ALIKES = {
    "mean of another axis": lambda x: (x - tf.reduce_mean(x, 2, True)) * tf.math.rsqrt(_mean((x - _mean(x)) ** 2) + 1),
    "centred by the mean square": lambda x: (x - _mean(x)) * tf.math.rsqrt(_mean(x**2) + 1e-3),
    "epsilon outside the root": lambda x: (x - _mean(x)) / (tf.sqrt(_mean((x - _mean(x)) ** 2)) + 0.1),
    "times the deviation": lambda x: (x - _mean(x)) * tf.sqrt(_mean((x - _mean(x)) ** 2) + 1e-3),
    "means in reverse": lambda x: x * tf.math.rsqrt(tf.reduce_mean(x**2, -1) + 1e-3)[:, :, ::-1, None],
    "half the mean": lambda x: (x - 0.5 * _mean(x)) * tf.math.rsqrt(_mean((x - _mean(x)) ** 2) + 1e-3),
    "mirrored gelu": lambda x: 0.5 * x * tf.math.erfc(x * 0.70710678),
    "gelu with another offset": lambda x: 0.5 * x * (1.1 + tf.tanh(0.79788456 * (x + 0.044715 * x**3))),
    "gelu with another cubic": lambda x: 0.5 * x * (1 + tf.tanh(0.79788456 * (x + 0.1 * x**3))),
    "gelu with a square": lambda x: 0.5 * x * (1 + tf.tanh(0.79788456 * (x + 0.044715 * x**2))),
    "quick gelu": lambda x: x * tf.sigmoid(1.702 * x),
}
