"""Random channels-first networks whose slices, pads and reshapes work at any size."""

import numpy as np
import tensorflow as tf

from support.channels_first import batch_norm, conv
from support.graphs import normal

CHANNELS = 4
SMALLEST_SIDE = 14  # No chain of steps then leaves an axis too short for the next.


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def weight(random, *shape):
    return normal(*shape, seed=int(random.integers(3)), scale=shape[0] ** -0.5)  # Few seeds, so some are shared.


def with_channels(x, count):
    """State the size that TensorFlow cannot infer behind bounds that are computed."""
    return tf.ensure_shape(x, [None, count, None, None])


def convolution(x, random):
    padding = pick(random, "SAME", "VALID", [[0, 0], [0, 0], [1, 0], [2, 1]])
    size = 1 if padding == "VALID" else pick(random, 1, 2, 3)
    kernel = weight(random, size * size * x.shape[1], CHANNELS).reshape(size, size, -1, CHANNELS)
    x = tf.nn.conv2d(x, kernel, 1, padding, "NCHW")
    return pick(random, tf.nn.relu, tf.tanh, tf.identity, batch_norm)(x)


def arithmetic(x, random):
    shape = pick(random, [x.shape[1], 1, 1], [1, 1, 1], [x.shape[3] or 1], [x.shape[2] or 1, 1])
    other = pick(random, 1 + weight(random, *shape) / 4, x, x[..., :1], tf.reduce_mean(x, [2, 3], keepdims=True))
    return pick(random, tf.add, tf.subtract, tf.maximum, lambda a, b: a * tf.tanh(b), tf.multiply)(x, other)


def pad(x, random):
    mode = pick(random, "CONSTANT", "CONSTANT", "REFLECT", "SYMMETRIC")
    last = pick(random, 1, 0, tf.shape(x)[3] % 2, -tf.shape(x)[2] % 2)
    margins = [[0, 0], [0, pick(random, 0, 0, 1)], [pick(random, 0, 1), pick(random, 0, 1)], [pick(random, 0, 1), last]]
    return with_channels(tf.pad(x, margins, mode, pick(random, 0.0, 0.5)), x.shape[1] + margins[1][1])


def reshape(x, random):
    batch, channels, height, width = tf.shape(x)[0], x.shape[1], tf.shape(x)[2], tf.shape(x)[3]
    kernel = weight(random, channels, channels)
    match int(random.integers(5)):
        case 0:
            return tf.reshape(x, [batch, channels, width, height])
        case 1:
            return tf.transpose(tf.tensordot(tf.transpose(x, [0, 2, 3, 1]), kernel, 1), [0, 3, 1, 2])
        case 2:
            tokens = tf.tensordot(tf.transpose(tf.reshape(x, [batch, channels, -1]), [0, 2, 1]), kernel, 1)
            heads = tf.transpose(tf.reshape(tokens, [batch, height * width, 1, channels]), [0, 2, 3, 1])
            return tf.reshape(heads, [-1, channels, height, width])
        case 3:
            rows = tf.reshape(tf.transpose(x, [0, 2, 3, 1]), [-1, channels]) @ kernel
            return tf.transpose(tf.reshape(rows, [batch, height, -1, channels]), [0, 3, 2, 1])
    return tf.reshape(tf.reverse(tf.reshape(x, [batch * channels, -1]), [1]), [batch, channels, height, width])


def rearrangement(x, random):
    axis = pick(random, 2, 3, -1)
    match int(random.integers(6)):
        case 0:
            return tf.concat([x, x[:, ::-1]], pick(random, 1, axis))
        case 1:
            return tf.tile(x, [1, 1, 2, 1])
        case 2:
            return tf.roll(x, pick(random, -1, 2), axis)
        case 3:
            return tf.nn.softmax(x, pick(random, 1, axis))
        case 4:
            return pick(random, tf.nn.max_pool2d, tf.nn.avg_pool2d)(x, pick(random, 2, 3), 1, "SAME", "NCHW")
    return tf.transpose(x, [0, 1, 3, 2])


def shrinking(x, random):
    """About halve the sides, at most."""
    s_, whole, channels = np.s_, np.s_[:], x.shape[1]
    half = -(-tf.shape(x)[2] // 2)
    cuts = s_[:, ::2, 1::2, ::-1, ::-2, -2::-2, 1:, :-1, 1:-1, -1:0:-1, -99:99:2, 99:-99:-1, :half, -half:, half::-1]
    rows, columns = pick(random, *cuts), pick(random, *cuts)
    match int(random.integers(7)):
        case 0:
            return x[..., rows, columns]
        case 1:
            kept = pick(random, whole, s_[::-1], s_[1:] if channels > 2 else whole)
            return with_channels(x[:, kept, rows], len(range(channels)[kept]))
        case 2:
            return x[:, None, ..., columns][::-1, -1]
        case 3:
            return x[..., None][:, :, rows, ..., 0]
        case 4:
            return with_channels(tf.slice(x, [0, 0, half // 2, 1], [-1] * 4), channels)
        case 5:
            return conv(x, CHANNELS, pick(random, 1, 2, 3), strides=2)
    return pick(random, tf.nn.max_pool2d, tf.nn.avg_pool2d)(x, 2, 2, pick(random, "SAME", "VALID"), "NCHW")


def ending(x, random):
    batch = tf.shape(x)[0]
    return pick(
        random,
        lambda: x,
        lambda: x[:, -1, ::2],
        lambda: x[..., 0, None, :],
        lambda: tf.reshape(x, [batch, -1]),
        lambda: tf.reduce_max(x, pick(random, [2, 3], [1], [-1, 1]), keepdims=pick(random, True, False)),
    )()


def random_network(seed, x):
    """Return the result of a few random steps on an image."""
    random = np.random.default_rng(seed)
    steps = [convolution, shrinking, shrinking, pad, reshape]
    steps += [pick(random, convolution, convolution, arithmetic, pad, reshape, rearrangement) for _ in range(4)]
    x = convolution(x, random)
    for i in random.permutation(len(steps)):
        x = steps[i](x, random)
    return ending(x, random)
