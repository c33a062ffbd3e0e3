"""Small models that a careless conversion ruins."""

import numpy as np
import tensorflow as tf

from support.graphs import dense, normal

X = normal(4, 8)


WITH_ZERO_ROW = {"x": X * np.float32([[0], [1], [1], [1]])}


MASKED = {"x": X, "mask": np.float32([[0] * 8, [1] * 8, [1] * 4 + [0] * 4, [1] * 8])}


def layer_norm(h, epsilon):
    mean, variance = tf.nn.moments(h, [-1], keepdims=True)
    return tf.nn.batch_normalization(h, mean, variance, None, normal(8), epsilon)


HAZARDS = {
    "fully masked row": (lambda x, mask: dense(tf.nn.softmax(dense(x) + (1 - mask) * -3.4e38)), MASKED),
    "mask within range": (lambda x, mask: dense(tf.nn.softmax(dense(x) + (1 - mask) * -1e4)), MASKED),
    "selected mask": (lambda x, mask: dense(tf.nn.softmax(tf.where(mask > 0, dense(x), -1e9))), MASKED),
    "huge constant times zero": (lambda x, mask: dense(x) + mask * 0 * -1e5, MASKED),
    "layer norm of large values": (lambda x: dense(layer_norm(dense(x, scale=300), 1e-12)), WITH_ZERO_ROW),
    "layer norm with a zero bias": (
        lambda x: dense(layer_norm(dense(x) + np.zeros(8, np.float32), 1e-12)),
        WITH_ZERO_ROW,
    ),
    "l2 normalize": (lambda x: dense(tf.nn.l2_normalize(dense(x, scale=300), 1)), WITH_ZERO_ROW),
    "guarded division": (lambda x: dense((h := tf.nn.relu(dense(x))) / (tf.abs(h) + 1e-12)), WITH_ZERO_ROW),
    "sum of exponentials": (lambda x: dense((e := tf.exp(dense(x) + 12)) / tf.reduce_sum(e, 1, True)), None),
    "square by multiplying": (lambda x: tf.reduce_mean((h := dense(x, scale=300)) * h, 1), None),
    "log of a sigmoid": (lambda x: tf.math.log(tf.sigmoid(dense(x) - 25)), None),
    "clipped probability": (
        lambda x: tf.math.log(1 - tf.clip_by_value(tf.sigmoid(dense(x) + 25), 1e-6, 1 - 1e-6)),
        None,
    ),
    "log of a saturated tanh": (lambda x: tf.math.log(1 - tf.tanh(dense(x) + 2) ** 2 + 1e-6), None),
    "large average pool": (
        lambda x: tf.nn.avg_pool(tf.nn.conv2d(x, normal(1, 1, 2, 2) + 30, 1, "SAME"), 64, 1, "VALID"),
        {"x": np.ones((1, 64, 64, 2), np.float32)},
    ),
    "raw input": (lambda x: dense((x - 1e6) / 1e3), {"x": X * 1e3 + 1e6}),
    "mean over many": (
        lambda x: dense(tf.reduce_sum(dense(x), 0, True) / tf.cast(tf.shape(x)[0], tf.float32)),
        {"x": np.ones((70000, 8), np.float32)},
    ),
    "float size": (
        lambda x: tf.tile(dense(x), [1, tf.cast(tf.cast(tf.size(x) + 2019, tf.float32) * 0.4, tf.int32)]),
        None,
    ),
}


def overflows_in_the_middle(x):
    for i, scale in enumerate([1, 1, 1, 1, 1, 300, 3000, 1e-3, 1e-3, 1], 1):
        x = dense(x, name=f"m{i}", scale=scale, seed=i)
    return x
