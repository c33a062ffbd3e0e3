"""Train the digits CNN and write it to fixtures/digits, with held-out images as samples."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from digits import cnn, digits

FOLDER = Path(__file__).parents[1] / "fixtures" / "digits"

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    train, test = digits()
    model = cnn()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(*train, epochs=30, verbose=0)
    print("test accuracy", model.evaluate(*test, verbose=0)[1])
    archive = keras.export.ExportArchive()
    archive.track(model)
    spec = tf.TensorSpec([None, 8, 8, 1], name="image")
    archive.add_endpoint("serving_default", lambda image: {"probabilities": model(image)}, input_signature=[spec])
    archive.write_out(str(FOLDER / "model"), verbose=False)
    np.savez_compressed(FOLDER / "samples.npz", image=test[0][:128])
