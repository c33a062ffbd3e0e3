"""The networks that the training benchmarks step, each with an optimizer and a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

import mprewrite

CLASSES, WORDS = 10, 1000
VARIANTS = ("float32", "keras", "mprewrite")


class Trainer(NamedTuple):
    features: Callable[[Any], Any]  # From the input to what the classifier reads.
    shape: tuple[int, ...]  # Of a batch.
    optimizer: Callable[[], Any]
    takes_words: bool = False


def unit(x, width, size, stride=1):
    return layers.BatchNormalization()(layers.Conv2D(width, size, stride, "same", use_bias=False)(x))


def convnet(x):
    for width, stride in ((32, 1), (32, 1), (64, 2), (64, 1), (128, 2)):
        x = layers.ReLU()(unit(x, width, 3, stride))
    return layers.GlobalAveragePooling2D()(x)


def resnet(x):
    relu = keras.ops.relu
    x = relu(unit(x, 64, 3))
    for _ in range(2):
        x = relu(x + unit(relu(unit(relu(unit(x, 16, 1)), 16, 3)), 64, 1))
    return layers.GlobalAveragePooling2D()(x)


def attending(x, norm, width):
    normed = norm()(x)
    return x + layers.MultiHeadAttention(4, width // 4)(normed, normed)


def transformer(words):
    x = layers.Embedding(WORDS, 128)(words)
    for _ in range(2):
        x = attending(x, layers.LayerNormalization, 128)
        x = x + layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization()(x)))
    return layers.GlobalAveragePooling1D()(x)


def mlp(x):
    return layers.Dense(1024, "relu")(layers.Dense(1024, "relu")(x))


def llama(words):
    """RMS norms and gated SiLUs."""
    x = layers.Embedding(WORDS, 96)(words)
    for _ in range(3):
        x = attending(x, layers.RMSNormalization, 96)
        normed = layers.RMSNormalization()(x)
        gate, up = (layers.Dense(256, each, use_bias=False)(normed) for each in ("silu", None))
        x = x + layers.Dense(96, use_bias=False)(gate * up)
    return layers.GlobalAveragePooling1D()(x)


def waveform(x):
    """One-dimensional convolutions with batch norms and SiLUs."""
    for width in (32, 48, 64, 64):
        x = layers.BatchNormalization()(layers.Conv1D(width, 5, 2, "same", use_bias=False)(x))
        x = layers.Activation("silu")(x)
    return layers.GlobalAveragePooling1D()(x)


def tabular(x):
    """Dense layers with batch norms and GELUs."""
    for _ in range(4):
        x = layers.Activation("gelu")(layers.BatchNormalization()(layers.Dense(256)(x)))
    return x


TRAINERS = {
    "convnet": Trainer(convnet, (16, 32, 32, 3), optimizers.Adam),
    "resnet": Trainer(resnet, (16, 32, 32, 3), optimizers.Adam),
    "transformer": Trainer(transformer, (16, 64), optimizers.Adam, takes_words=True),
    "mlp": Trainer(mlp, (64, 1024), optimizers.Adam),
    "llama": Trainer(llama, (12, 48), optimizers.AdamW, takes_words=True),
    "waveform": Trainer(waveform, (24, 2048, 2), lambda: optimizers.SGD(0.01, 0.9, nesterov=True)),
    "tabular": Trainer(tabular, (512, 100), lambda: optimizers.RMSprop(1e-4)),
}


def step_of(trainer: Trainer, variant: str, dtype: str) -> tuple[Any, tuple[Any, Any]]:
    """Return a new model's step as a tf.function, and a batch. In float16, Keras adds its LossScaleOptimizer."""
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(f"mixed_{dtype}" if variant == "keras" else "float32")
    random, shape = np.random.default_rng(0), trainer.shape
    batch = random.integers(0, WORDS, shape, np.int32) if trainer.takes_words else random.random(shape, np.float32)
    inputs = keras.Input(shape[1:], dtype=batch.dtype.name)
    model = keras.Model(inputs, layers.Dense(CLASSES, dtype="float32")(trainer.features(inputs)))
    model.compile(trainer.optimizer(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_weights)
    keras.mixed_precision.set_global_policy("float32")
    step = model.train_step
    if variant == "mprewrite":
        step = mprewrite.function(step, mprewrite.Options(dtype=dtype))
    return tf.function(step), (tf.constant(batch), tf.range(len(batch)) % CLASSES)
