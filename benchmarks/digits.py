"""The UCI handwritten digits, and two small networks for them."""

import keras
import numpy as np
from sklearn.datasets import load_digits

TRAINING_IMAGES = 1200


def digits():
    """(training images, labels), (test images, labels), in a fixed shuffle."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images, labels = (data.images[order, :, :, None] / 16).astype(np.float32), data.target[order].astype(np.int32)
    return (images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES]), (images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:])


def cnn():
    image = keras.Input((8, 8, 1), name="image")
    x = keras.layers.Conv2D(16, 3, padding="same", activation="relu", name="conv1")(image)
    x = keras.layers.Conv2D(32, 3, padding="same", activation="relu", name="conv2")(x)
    x = keras.layers.Flatten()(keras.layers.MaxPooling2D()(x))
    x = keras.layers.Dense(96, activation="relu", name="hidden")(x)
    x = keras.layers.Dense(10, name="logits")(x)
    return keras.Model(image, keras.layers.Softmax(dtype="float32")(x), name="digits")


def transformer():
    """Each row of the image is a token; a bias for each row tells their positions apart."""
    image = keras.Input((8, 8, 1), name="image")
    rows = keras.layers.Reshape((8, 8))(image)
    x = keras.layers.EinsumDense("btd,de->bte", (8, 32), bias_axes="te", bias_initializer="random_normal")(rows)
    for _ in range(2):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 8)(x, x))
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(32)(keras.layers.Dense(64, activation="gelu")(x)))
    x = keras.layers.Dense(10)(keras.layers.Flatten()(x))
    return keras.Model(image, keras.layers.Softmax(dtype="float32")(x), name="transformer")
