"""Small models that a careless conversion ruins, and their harmless look-alikes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from support.graphs import dense, error, normal, v1

X = normal(4, 8)
ROWS = {"x": normal(256, 8)}
WITH_ZERO_ROW = {"x": X * np.float32([[0], [1], [1], [1]])}
MASKED = {"x": X, "mask": np.float32([[0] * 8, [1] * 8, [1] * 4 + [0] * 4, [1] * 8])}
LONG_SEQUENCE = {"x": np.abs(normal(1, 70_000, 8))}
FAR_FROM_ZERO = {"x": normal(16, 8, scale=0.1) + 20}
CENTRES = normal(8, 6, scale=0.1) + 20
WAVE = np.fft.irfft(np.fft.rfft(normal(4, 128)) * np.where(np.arange(65) < 20, 1, 1e-4)).astype(np.float32)
PHASES = np.arange(128)[:, None] * np.arange(1, 64) * 2 * np.pi / 128
COSINES, SINES = np.float32([np.cos(PHASES), np.sin(PHASES)])
BANDS = np.float32(np.repeat(np.eye(21), 3, axis=0))
GRID = np.float32(np.arange(300) * 13.0)


@dataclass(frozen=True)
class Case:
    """`kept` matmuls must stay float32, the others must be half, and `distance` must stay below `limit`."""

    build: Callable
    inputs: dict = field(default_factory=lambda: {"x": X})
    kept: int = 0
    distance: Callable = error
    limit: float = 5e-3
    open_axes: int = 1  # How many leading dimensions of each input the signature leaves unknown.

    @property
    def specs(self):
        return {
            name: tf.TensorSpec((None,) * self.open_axes + array.shape[self.open_axes :], array.dtype, name)
            for name, array in self.inputs.items()
        }


def spread_error(expected, actual):
    return (np.abs(expected - actual).max(0) / expected.std(0)).max()


def margin_error(expected, actual):
    """The relative error of how far each score is from the limit, which is the round number above them all."""
    limit = np.ceil(expected.max() * 2) / 2
    return np.abs((limit - actual) / (limit - expected) - 1).max()


def absolute_error(expected, actual):
    return np.abs(np.float64(expected) - actual).max()


def share_unequal(expected, actual):
    return np.mean(expected != actual) if expected.shape == actual.shape else 1.0


def layer_norm(h, epsilon):
    mean, variance = tf.nn.moments(h, [-1], keepdims=True)
    return tf.nn.batch_normalization(h, mean, variance, None, normal(8), epsilon)


def mean_of_squares_norm(h):
    mean = tf.reduce_mean(h, -1, True)
    return (h - mean) * tf.math.rsqrt(tf.reduce_mean(tf.square(h), -1, True) - tf.square(mean) + 1e-5)


def overflows_in_the_middle(x):
    for i, scale in enumerate([1, 1, 1, 1, 1, 300, 3000, 1e-3, 1e-3, 1], 1):
        x = dense(x, name=f"m{i}", scale=scale, seed=i)
    return x


def confident(x):
    return tf.sigmoid(dense(x, 64, scale=0.3) + 8)


def features(x, seed=0):
    return tf.nn.relu(dense(x, seed=seed)) + 1


def length(x):
    return tf.cast(tf.shape(x)[1], tf.float32)


def gram(x):
    flat = tf.reshape(features(x), [tf.shape(x)[0], -1, 8])
    return tf.matmul(flat, flat, transpose_a=True) / length(x)


def linear_attention(x):
    keys, values = features(x), features(x, 1)
    summary = tf.einsum("btk,btv->bkv", keys, values)
    return tf.einsum("btk,bkv->btv", keys[:, :4], summary) / length(x)


def attention(x, weigh=tf.nn.softmax):
    def heads(seed):
        split = tf.reshape(dense(x, 16, seed=seed), [tf.shape(x)[0], tf.shape(x)[1], 2, -1])
        return tf.transpose(split, [0, 2, 1, 3])

    return tf.matmul(weigh(tf.matmul(heads(0), heads(1), transpose_b=True) / 3), heads(2))


def carried_score(x, combine, decode=lambda scores: scores - tf.reduce_max(scores, -1, True)):
    moves = normal(8, 8)
    emissions = tf.transpose(dense(x) + 3, [1, 0, 2])
    scores = tf.scan(lambda score, emitted: emitted + combine(score[:, :, None] + moves, 1), emissions)
    return decode(scores[-1])


def squared_distances(points, centres=CENTRES):
    lengths = tf.reduce_sum(tf.square(points), 1, True)
    return lengths - tf.matmul(points, centres) * 2 + (centres**2).sum(0)


def pairwise_distances(x):
    h = dense(x, scale=0.1) + 10
    lengths = tf.reduce_sum(tf.square(h), 1, True)
    products = tf.matmul(h[:8], h[8:], transpose_b=True)
    return tf.sqrt(tf.maximum(lengths[:8] + tf.transpose(lengths[8:]) - products * 2, 0.0))


def local_deviation(x):
    def blur(image):
        return tf.nn.conv2d(image, np.full((3, 3, 1, 1), 1 / 9, np.float32), 1, "VALID")

    return tf.sqrt(blur(tf.square(x)) - tf.square(blur(x)) + 1e-4)


def power_spectrum(x):
    return tf.square(tf.matmul(x, COSINES)) + tf.square(tf.matmul(x, SINES))


def gain_control(power):
    return power / (tf.reduce_mean(power, 0) + 1e-12)


def log_power_of_frames(x, reduce):
    """The logarithm of a statistic of a power spectrum, which has the axes example, frame and bin."""
    return tf.math.log(reduce(power_spectrum(x[:, None] * np.linspace(1, 2, 32, dtype="f")[:, None])) + 1e-12)


def restored(x):
    """A network whose activation is spelled with a magnitude, which makes its outputs look like a spectrum's."""
    for seed, width in enumerate((16, 16, x.shape[-1])):
        x = dense(x, width, seed=seed)
        x = 0.6 * x + 0.4 * tf.abs(x)
    return x


def decibels(ratio):
    return 10 * tf.math.log(ratio) / np.float32(np.log(10))


def energy(x, axis=-1):
    return tf.reduce_sum(tf.square(x), axis, keepdims=True)


def scale_invariant_sdr(estimate, reference):
    target = tf.reduce_sum(estimate * reference, -1, keepdims=True) / energy(reference) * reference
    return decibels(energy(target) / energy(estimate - target))


def cosines():
    return tf.cos(tf.range(128.0)[:, None] * tf.range(1.0, 64.0) * (2 * np.pi / 128))


def sampled(x):
    """Linear interpolation in a table, at a fixed grid plus predicted offsets."""
    places = tf.minimum(tf.maximum(dense(x, 300, scale=0.3) + GRID, 0.0), 3998.0)
    left = tf.floor(places)
    table, fraction = tf.sin(np.arange(4000, dtype=np.float32)), places - left
    index = tf.cast(left, tf.int32)
    return tf.gather(table, index) * (1 - fraction) + tf.gather(table, index + 1) * fraction


def suppressed(x):
    corners = tf.reshape(dense(x[:1], 600, scale=0.01), [300, 2]) + 9000 + GRID[:, None] / 13
    boxes = tf.concat([corners, corners + 2], 1)
    return tf.image.non_max_suppression(boxes, -GRID, 300, 0.1)


def exponential_average(x, shift):
    weights = tf.exp(shift(dense(x) + 12))
    return tf.matmul(weights, normal(8, 8)) / tf.reduce_sum(weights, 1, True)


OUT_OF_RANGE = {
    "fully masked row": Case(lambda x, mask: dense(tf.nn.softmax(dense(x) + (1 - mask) * -3.4e38)), MASKED),
    "mask within range": Case(lambda x, mask: dense(tf.nn.softmax(dense(x) + (1 - mask) * -1e4)), MASKED),
    "selected mask": Case(lambda x, mask: dense(tf.nn.softmax(tf.where(mask > 0, dense(x), -1e9))), MASKED),
    "mask that a relu removes": Case(lambda x, mask: dense(tf.nn.relu(dense(x) + (1 - mask) * -1e9)), MASKED),
    "huge constant times zero": Case(lambda x, mask: dense(x) + mask * 0 * -1e5, MASKED),
    "huge weight": Case(lambda x: dense(dense(dense(x, scale=1e6), scale=1e-6)), kept=2),
    "tiny weight": Case(lambda x: dense(dense(dense(x, scale=1e-8), scale=1e8)), kept=2),
    "layer norm of large values": Case(lambda x: dense(layer_norm(dense(x, scale=300), 1e-12)), WITH_ZERO_ROW),
    "layer norm with a zero bias": Case(
        lambda x: dense(layer_norm(dense(x) + np.zeros(8, np.float32), 1e-12)), WITH_ZERO_ROW
    ),
    "layer norm on an offset": Case(lambda x: dense(layer_norm(dense(x) + 1000, 1e-3))),
    "l2 normalize": Case(lambda x: dense(tf.nn.l2_normalize(dense(x, scale=300), 1)), WITH_ZERO_ROW),
    "guarded division": Case(lambda x: dense((h := tf.nn.relu(dense(x))) / (tf.abs(h) + 1e-12)), WITH_ZERO_ROW),
    "sum of exponentials": Case(lambda x: dense((e := tf.exp(dense(x) + 12)) / tf.reduce_sum(e, 1, True))),
    "exponentials in a matmul": Case(lambda x: exponential_average(x, tf.identity), kept=1),
    "square by multiplying": Case(lambda x: tf.reduce_mean((h := dense(x, scale=300)) * h, 1)),
    "square of a relu": Case(lambda x: tf.reduce_mean((h := dense(x, scale=300)) * tf.nn.relu(h * 0.5), 1)),
    "log of a sigmoid": Case(lambda x: tf.math.log(tf.sigmoid(dense(x) - 25))),
    "clipped probability": Case(lambda x: tf.math.log(1 - tf.clip_by_value(tf.sigmoid(dense(x) + 25), 1e-6, 1 - 1e-6))),
    "log of a saturated tanh": Case(lambda x: tf.math.log(1 - tf.tanh(dense(x) + 2) ** 2 + 1e-6)),
    "raw input": Case(lambda x: dense((x - 1e6) / 1e3), {"x": X * 1e3 + 1e6}),
    "raw input beside a layer": Case(
        lambda x, income: dense(
            (tf.concat([dense(x), income], 1) - np.float32([0] * 8 + [5e4])) / np.float32([1] * 8 + [3e4])
        ),
        {"x": X, "income": np.full((len(X), 1), 9e4, np.float32)},
    ),
}
OUTPUTS = {
    "saturated sigmoid": Case(confident, distance=margin_error, limit=0.02),
    "halved sigmoid": Case(lambda x: confident(x) * 0.5, distance=margin_error, limit=0.02),
    "product of sigmoids": Case(lambda x: confident(x) * confident(-x), distance=margin_error, limit=0.02),
    "sigmoid by a tanh": Case(
        lambda x: tf.tanh(dense(x, 64, scale=0.2) + 4) * 0.5 + 0.5, distance=margin_error, limit=0.02
    ),
    "sigmoid that also feeds a layer": Case(
        lambda x: tf.concat([p := confident(x), tf.sigmoid(dense(p, scale=0.1))], 1), distance=margin_error, limit=0.02
    ),
    "ranked sigmoid": Case(
        lambda x: tf.argmax(tf.sigmoid(x @ (np.eye(8, dtype=np.float32) + 9)) * 0.5, 1),
        {"x": np.eye(8, dtype=np.float32)},
        distance=share_unequal,
    ),
    "stored mean": Case(
        lambda x: dense(x, 2) * np.float32([4, 0.02]) + np.float32([1013, 48.85]), ROWS, distance=spread_error
    ),
    "offset in a bias": Case(
        lambda x: tf.nn.relu(tf.nn.bias_add(dense(x, scale=0.01), np.float32([0] * 7 + [3]) + 0.02)),
        ROWS,
        distance=spread_error,
    ),
    "offset in a batch norm": Case(
        lambda x: v1.nn.fused_batch_norm(dense(x, 1)[:, None, None], [0.1], [90.0], [0.0], [1.0], is_training=False)[0],
        ROWS,
        distance=spread_error,
    ),
    "softsign by hand": Case(
        lambda x: (h := dense(x, 64) + 30) * tf.math.rsqrt(tf.square(h) + 1), distance=margin_error, limit=0.02
    ),
    "offset from a table": Case(
        lambda x, ids: dense(x, 1) + tf.gather(np.float32([[200.1], [200.2]]), ids),
        {**ROWS, "ids": np.arange(256) % 2},
        distance=spread_error,
    ),
    "offset from an input": Case(
        lambda x, last: (dense(x) + last) * 0.5 - 1, {**ROWS, "last": ROWS["x"] * 0 + 900}, distance=spread_error
    ),
    "ids beside scores": Case(
        lambda x, ids: tf.concat([tf.cast(ids, tf.float32) + 2, tf.nn.relu(dense(x, 64))], 1),
        {"x": normal(3, 8), "ids": np.int32([[3001], [4247], [70001]])},
        distance=absolute_error,
    ),
}
LONG_SUMS = {
    "large average pool": Case(
        lambda x: tf.nn.avg_pool(tf.nn.conv2d(x, normal(1, 1, 2, 2) + 30, 1, "SAME"), 64, 1, "VALID"),
        {"x": np.ones((1, 64, 64, 2), np.float32)},
    ),
    "mean over many": Case(lambda x: dense(tf.reduce_sum(dense(x), 1) / length(x)), LONG_SEQUENCE, open_axes=2),
    "gram matrix": Case(lambda x: dense(gram(x)), LONG_SEQUENCE, kept=1, open_axes=2),
    "gram matrix of a fixed size": Case(gram, LONG_SEQUENCE, kept=1),
    "sum by ones": Case(
        lambda x: tf.matmul(tf.ones_like(x[..., :1]), features(x), transpose_a=True), LONG_SEQUENCE, 1, open_axes=2
    ),
    "soft clusters": Case(
        lambda x: tf.matmul(tf.nn.softmax(dense(x, 2)), features(x) * 3, transpose_a=True),
        LONG_SEQUENCE,
        1,
        open_axes=2,
    ),
    "layers on a sum": Case(
        lambda x: dense(tf.tanh(dense(dense(tf.reduce_sum(features(x), 1)), scale=0.5) / length(x))),
        LONG_SEQUENCE,
        kept=2,
        open_axes=2,
    ),
    "linear attention": Case(linear_attention, LONG_SEQUENCE, kept=2, open_axes=2),
    "running sum": Case(
        lambda x: dense(tf.foldl(lambda total, h: total + h, tf.transpose(features(x), [1, 0, 2])) / 3000),
        {"x": normal(1, 3000, 8)},
        open_axes=2,
    ),
    "running sum of a stack": Case(
        lambda x: tf.foldl(lambda total, h: tf.reduce_sum([total, h], 0), tf.transpose(features(x), [1, 0, 2])),
        {"x": normal(1, 3000, 8)},
        open_axes=2,
    ),
    "gram matrix of chosen rows": Case(
        lambda x: tf.matmul(h := tf.boolean_mask(features(x)[0], x[0, :, 0] > 0), h, transpose_a=True),
        LONG_SEQUENCE,
        kept=1,
        open_axes=2,
    ),
    "slot attention": Case(
        lambda x: tf.matmul(tf.nn.softmax(tf.matmul(normal(1, 2, 8), h := features(x) * 3, transpose_b=True), 1), h),
        LONG_SEQUENCE,
        kept=1,
        open_axes=2,
    ),
    "class totals": Case(
        lambda x: tf.matmul(tf.one_hot(tf.argmax(x[..., :2], -1), 2), features(x) * 3, transpose_a=True),
        LONG_SEQUENCE,
        kept=1,
        open_axes=2,
    ),
    "sum within an einsum": Case(
        lambda x: tf.einsum("btd,de->be", features(x), normal(8, 8)), LONG_SEQUENCE, kept=1, open_axes=2
    ),
    "best path": Case(lambda x: carried_score(x, tf.reduce_max), {"x": normal(2, 600, 8)}, open_axes=2),
    "all paths": Case(lambda x: carried_score(x, tf.reduce_logsumexp), {"x": normal(2, 600, 8)}, open_axes=2),
}
DIFFERENCES = {
    "expanded distance": Case(lambda x: tf.sqrt(tf.maximum(squared_distances(x), 0.0)), FAR_FROM_ZERO, kept=1),
    "expanded distance of features": Case(
        lambda x: 1 / (squared_distances(dense(x, scale=0.1) + 20) + 1), {"x": normal(16, 8)}, kept=1
    ),
    "nearest centre": Case(lambda x: tf.argmin(squared_distances(x), 1), FAR_FROM_ZERO, 1, share_unequal),
    "radial basis": Case(lambda x: dense(tf.exp(-squared_distances(x))), FAR_FROM_ZERO, kept=1),
    "angle between two inputs": Case(
        lambda x: tf.acos(tf.matmul(tf.nn.l2_normalize(x[:8], 1), tf.nn.l2_normalize(x[8:], 1), transpose_b=True)),
        {"x": FAR_FROM_ZERO["x"] + normal(16, 8)},
        kept=1,
    ),
    "what a projection leaves": Case(
        lambda x: tf.sqrt(1 - tf.reduce_sum(tf.square(tf.nn.l2_normalize(x, 1) @ np.full((8, 1), 8**-0.5, "f")), 1)),
        {"x": FAR_FROM_ZERO["x"] + normal(16, 8)},
        kept=1,
    ),
    "structural similarity": Case(
        lambda x: tf.image.ssim(x[:1], x[1:], 1.0), {"x": normal(2, 16, 16, 1, scale=0.02) + 0.9}, kept=4
    ),
    "pairwise distances": Case(pairwise_distances, {"x": normal(16, 8)}, kept=1),
    "distance from a cosine": Case(
        lambda x: tf.sqrt(2 - tf.matmul(tf.nn.l2_normalize(x, 1), CENTRES / np.linalg.norm(CENTRES, axis=0)) * 2),
        {"x": FAR_FROM_ZERO["x"] + normal(16, 8)},
        kept=1,
    ),
    "distance of two projections": Case(lambda x: tf.norm(dense(x[:8]) - dense(x[8:]), axis=1), FAR_FROM_ZERO, kept=2),
    "local deviation": Case(local_deviation, {"x": normal(1, 8, 8, 1) + 30}, kept=2),
    "kernel matrix": Case(
        lambda x: dense(tf.linalg.cholesky(tf.matmul(h := x[:, :2], h, transpose_b=True) + 1e-3 * tf.eye(4))), kept=1
    ),
}
SPECTRA = {
    name: Case(build, {"x": WAVE}, kept, absolute_error, limit=0.02)
    for name, build, kept in [
        ("log power", lambda x: tf.math.log(power_spectrum(x) + 1e-12), 2),
        ("log bands", lambda x: dense(tf.math.log(tf.maximum(tf.matmul(power_spectrum(x), BANDS), 1e-12)) / 9), 3),
        ("log magnitude", lambda x: tf.math.log(tf.matmul(tf.sqrt(power_spectrum(x * 0.5)), BANDS) + 1e-9), 3),
        ("log of a squared magnitude", lambda x: tf.math.log(tf.square(tf.sqrt(power_spectrum(x)))), 2),
        ("basis made in the graph", lambda x: tf.math.log(tf.matmul(tf.square(tf.matmul(x, cosines())), BANDS)), 2),
        ("gain control", lambda x: gain_control(power_spectrum(x)), 2),
        ("log of a rectified band", lambda x: tf.math.log(tf.matmul(tf.abs(tf.matmul(x, COSINES)), BANDS)), 2),
        ("mean over time", lambda x: log_power_of_frames(x, lambda power: tf.reduce_mean(power, 1)), 2),
        ("peak over time", lambda x: log_power_of_frames(x, lambda power: tf.reduce_max(power, 1)), 2),
        ("one wide band", lambda x: tf.math.log(tf.reduce_sum(power_spectrum(x)[:, 30:], 1)), 2),
        ("bands as sums", lambda x: tf.math.log(tf.reduce_sum(tf.reshape(power_spectrum(x), [-1, 3, 21]), 2)), 2),
        ("log of mixed powers", lambda x: tf.math.log(tf.matmul((x * 1e-4) ** 2, np.abs(normal(128, 8)))), 1),
    ]
}
COORDINATES = {
    "float size": Case(
        lambda x: tf.tile(dense(x), [1, tf.cast(tf.cast(tf.size(x) + 2019, tf.float32) * 0.4, "int32")])
    ),
    "positions in a sine": Case(
        lambda x: dense(tf.sin(tf.matmul(tf.cast(tf.range(999) * tf.shape(x)[0], tf.float32)[:, None], normal(1, 8)))),
        kept=1,
    ),
    "fed time": Case(lambda x: dense(tf.sin(tf.matmul(x[:, :1] * 3000, normal(1, 8) * 0.3))), kept=1),
    "high frequencies": Case(lambda x: dense(tf.sin(dense(x, scale=200))), kept=1),
    "index": Case(
        lambda x: tf.cast(tf.matmul(tf.one_hot([4001], 4002), tf.range(4002.0)[:, None]), tf.int32),
        kept=1,
        distance=share_unequal,
    ),
    "soft argmax": Case(
        lambda x: tf.round(
            tf.matmul(tf.nn.softmax(x * 0 + [[0] * 7 + [99]]), np.linspace(0, 0.9, 8, dtype="f")[:, None]) * 9999
        ),
        kept=1,
        distance=share_unequal,
    ),
    "turned points": Case(
        lambda x: tf.floor(tf.matmul(x, normal(3, 3)) / 0.05), {"x": normal(99, 3) * 90}, 1, share_unequal, 0.01
    ),
    "grid and offsets": Case(sampled),
    "box suppression": Case(suppressed, distance=share_unequal),
}
LOOK_ALIKES = {
    "attention": Case(attention, {"x": normal(2, 9, 8)}, open_axes=2),
    "attention by hand": Case(
        lambda x: attention(x, lambda s: (e := tf.exp(s - tf.reduce_max(s, -1, True))) / tf.reduce_sum(e, -1, True)),
        {"x": normal(2, 9, 8)},
        open_axes=2,
    ),
    "attention by logarithms": Case(
        lambda x: attention(x, lambda s: tf.exp(s - tf.reduce_logsumexp(s, -1, True))),
        {"x": normal(2, 9, 8)},
        open_axes=2,
    ),
    "contraction over channels": Case(
        lambda x: tf.tensordot(dense(x), dense(x, seed=1), [[2], [2]]), {"x": normal(2, 9, 8)}, open_axes=2
    ),
    "shifted exponentials": Case(
        lambda x: exponential_average(x, lambda scores: scores - tf.reduce_max(scores, 1, True)), limit=0.01
    ),
    "variance as a difference": Case(lambda x: dense(mean_of_squares_norm((h := dense(x)) + dense(h)))),
    "angle to class centres": Case(
        lambda x: tf.acos(tf.matmul(tf.nn.l2_normalize(dense(x), 1), CENTRES / 99)),
    ),
    "chained attentions": Case(
        lambda x: attention(x, lambda s: tf.nn.softmax(s) @ tf.nn.softmax(-s)), {"x": normal(2, 9, 8)}, open_axes=2
    ),
    "log of a learned square": Case(lambda x: tf.math.log(tf.square(dense(tf.nn.relu(dense(x)))) + 1)),
    "root of an average": Case(
        lambda x: tf.sqrt(tf.nn.softmax(tf.matmul(h := tf.sin(dense(x)), h, transpose_b=True)) @ tf.sigmoid(h))
    ),
    "rounded prediction": Case(lambda x: tf.round(dense(tf.nn.relu(dense(x))) * 3), distance=share_unequal, limit=0.05),
    "sampled latent": Case(lambda x: dense(dense(x) + tf.exp(dense(x, seed=1) * 0.5) * X)),
    "gated layer": Case(lambda x: dense(tf.nn.gelu((h := dense(x, 16))[:, :8], approximate=True) * h[:, 8:])),
}
TOTALS = {
    name: Case(build, {"x": normal(4, 6, 20, 32)}, distance=absolute_error, limit=0.05)
    for name, build in {
        "PSNR": lambda x: tf.image.psnr(restored(x), x, 1.0),
        "PSNR of linear layers": lambda x: tf.image.psnr(dense(dense(x), 32), x, 1.0),
        "PSNR of a crop": lambda x: tf.image.psnr(restored(x)[:, 1:-1], x[:, 1:-1], 1.0),
        "log MSE of each channel": lambda x: tf.math.log(tf.reduce_mean((restored(x) - x) ** 2, [1, 2])),
        "log MSE of the batch": lambda x: tf.math.log(tf.reduce_mean(tf.math.squared_difference(restored(x), x))),
        "log of nested means": lambda x: tf.math.log(tf.reduce_mean(tf.reduce_mean(restored(x) ** 2, [2, 3]), 1)),
        "log of a mean magnitude": lambda x: tf.math.log(tf.reduce_mean(tf.abs(restored(x) - x), [1, 2, 3])),
        "log of a norm": lambda x: tf.math.log(tf.math.reduce_euclidean_norm(restored(x), [1, 2, 3])),
        "RMSE in decibels": lambda x: 2 * decibels(tf.sqrt(tf.reduce_mean((x - restored(x)) ** 2, [1, 2, 3]))),
        "SNR of each segment": lambda x: decibels(energy(x) / energy(x - restored(x))),
        "SI-SDR": lambda x: scale_invariant_sdr(restored(x) * 0.3 + x, x),
        "gain": lambda x: decibels(energy(restored(x), [1, 2, 3]) / energy(x, [1, 2, 3])),
    }.items()
}
CASES = OUT_OF_RANGE | OUTPUTS | LONG_SUMS | DIFFERENCES | SPECTRA | TOTALS | COORDINATES | LOOK_ALIKES
