"""Training small networks beside their respelled form, with everything else left as it is."""

import math
from collections import Counter

import keras
import numpy as np
import tensorflow as tf

from support import idioms
from support.graphs import findings, normal
from support.idioms import SHAPE, WIDTH
from support.live import mixed, values

RESPELLING_ALONE = {"skip": ["insert-casts", "store-weights"], "dtype": "bfloat16"}
GAIN, OFFSET = 1 + normal(WIDTH, seed=5, scale=0.2), normal(WIDTH, seed=6, scale=0.2)


def fused(report):
    """Return how many layers and updates of each kind the report says were respelled."""
    return Counter({each.subject: int(each.detail.split()[0]) for each in findings(report, "fused")})


def batch_norm(s, x, gain, offset):
    axes = [0, 1, 2]
    mean, variance = s.choice(
        lambda: tf.nn.moments(x, axes),
        lambda: tf.nn.moments(x, axes, keepdims=True),
        lambda: keras.ops.moments(x, axes),
        lambda: (mean := tf.reduce_mean(x, axes), tf.reduce_mean(s.square(x - mean), axes)),
    )
    return s.either(
        lambda: tf.nn.batch_normalization(x, mean, variance, offset, gain, 1e-3),
        lambda: s.sum(s.product(s.over_root(s.difference(x, mean), variance + 1e-3), gain), offset),
    )


def swish(s, x, *_):
    return s.either(lambda: tf.nn.silu(x), lambda: s.product(x, tf.sigmoid(x)), lambda: x * tf.sigmoid(1.702 * x))


# Each kind with its spellings, which take a Speller, the input, a gain and an offset.
LAYERS = {
    "batch norm": [batch_norm],
    "layer norm": [idioms.layer_norm],
    "RMS norm": [lambda s, x, gain, _: idioms.rms_norm(s, x, gain)],
    "GELU": [lambda s, x, *_: idioms.exact_gelu(s, x), lambda s, x, *_: idioms.tanh_gelu(s, x)],
    "swish": [swish],
}


class Block(tf.Module):
    """A layer between two matmuls, which plain gradient descent trains."""

    def __init__(self, layer):
        self.layer = layer
        self.first, self.last = (tf.Variable(normal(WIDTH, WIDTH, seed=n, scale=WIDTH**-0.5)) for n in (1, 2))
        self.gain, self.offset = tf.Variable(GAIN), tf.Variable(OFFSET)
        self.weights = [self.first, self.gain, self.offset, self.last]

    def loss(self, x):
        y = self.layer(x @ self.first, self.gain, self.offset) @ self.last
        return tf.reduce_mean(tf.square(y - tf.sin(3 * x)))

    def step(self, x):
        with tf.GradientTape() as tape:
            loss = self.loss(x)
        for weight, gradient in zip(self.weights, tape.gradient(loss, self.weights), strict=True):
            if gradient is not None:
                weight.assign_sub(gradient)
        return loss


def assert_updates_agree(start, expected, actual, tolerance=2e-4):
    """Check each variable's change. One that should be nothing, such as a bias ahead of a batch norm, is noise."""
    changes = [np.float64(after) - before for before, after in zip(start, expected, strict=True)]
    floor = 1e-3 * max(np.linalg.norm(change) / math.sqrt(change.size) for change in changes)
    assert floor > 0
    for i, (change, wanted, got) in enumerate(zip(changes, expected, actual, strict=True)):
        rounding = 3e-7 * np.linalg.norm(np.float64(wanted))
        allowed = tolerance * (np.linalg.norm(change) + floor * math.sqrt(change.size)) + rounding
        assert np.linalg.norm(np.float64(got) - wanted) <= allowed, f"variable {i}"


def respelled(make, *batch, signature=None, steps=2, options=RESPELLING_ALONE, tolerance=2e-4):
    """Train what `make` returns, a step and its variables, with and without mprewrite. Return what was fused."""
    results = []
    for wrap in (lambda function: function, lambda function: mixed(function, **options)):
        step, variables = make()
        start, function = values(variables), wrap(tf.function(step, signature, autograph=False))
        for _ in range(steps):
            function(*batch)
        results.append(values(variables))
    assert_updates_agree(start, *results, tolerance)
    return fused(function.report)


def respelled_block(make_layer, free_axes=0, block=Block, **settings):
    def make():
        built = block(make_layer())
        return built.step, built.weights

    signature = [tf.TensorSpec([None] * free_axes + list(SHAPE[free_axes:]))]
    return respelled(make, normal(*SHAPE, seed=3), signature=signature, **settings)


def respelled_keras(library, layers, shape, optimizer=None, signature=None, **settings):
    """Do as `respelled` does for a Keras model of these layers between two dense ones."""
    x = normal(*shape, seed=3)

    def make():
        library.utils.set_random_seed(0)
        dense = library.layers.Dense
        model = library.Sequential([library.Input(shape[1:]), dense(shape[-1]), *layers(), dense(shape[-1])])
        model.compile(optimizer() if optimizer else library.optimizers.SGD(0.5), "mse")
        model.optimizer.build(model.trainable_weights)
        return lambda x: model.train_step((x, tf.sin(3 * x))), [*model.weights, *model.optimizer.variables]

    return respelled(make, x, signature=signature and [tf.TensorSpec(signature)], **settings)
