"""Train in float32, rewritten, live, and under Keras' own mixed precision. Usage: python training.py SCRATCH_DIR

Prints the accuracies of docs/training.md, and draws its plot into SCRATCH_DIR.
"""

import sys
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from digits import cnn, digits, transformer

import mprewrite

SEEDS, EPOCHS, BATCH = (0, 1, 2), 40, 50
TRAIN, TEST = digits()
VARIANTS = ("float32", "mprewrite, saved", "mprewrite, live", "Keras mixed_float16")


def make_trainer(build, seed, policy="float32", is_scaled=False):
    keras.utils.set_random_seed(seed)
    weights = build().get_weights()  # Drawn in float32, so that every variant starts alike.
    keras.mixed_precision.set_global_policy(policy)
    module = tf.Module()
    module.model = model = build()
    keras.mixed_precision.set_global_policy("float32")
    model.set_weights(weights)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, EPOCHS * len(TRAIN[0]) // BATCH))
    module.optimizer = optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if is_scaled else optimizer
    optimizer.build(model.trainable_variables)

    def train(image, label):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(label, model(image)))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
        return loss

    specs = [tf.TensorSpec([None, 8, 8, 1]), tf.TensorSpec([None], tf.int32)]
    module.train, module.predict = tf.function(train, specs), tf.function(lambda image: model(image), specs[:1])
    return module


def live(trainer):
    trainer.train = mprewrite.function(trainer.train)
    return trainer


def saved(trainer, folder):
    tf.saved_model.save(trainer, str(folder))
    return folder


def rewritten(folder, name):
    mprewrite.rewrite(folder, folder.with_name(name), mprewrite.Options(overwrite=True, verify=False))
    return tf.saved_model.load(str(folder.with_name(name)))


def learn(trainer, seed):
    """The mean loss of each epoch, and the final test accuracy."""
    random = np.random.default_rng(seed)
    epochs = (random.permutation(len(TRAIN[0])).reshape(-1, BATCH) for _ in range(EPOCHS))
    losses = [np.mean([trainer.train(TRAIN[0][rows], TRAIN[1][rows]) for rows in epoch]) for epoch in epochs]
    return losses, 100 * np.mean(trainer.predict(TEST[0]).numpy().argmax(1) == TEST[1])


def main(scratch):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for build, panel in zip((cnn, transformer), panels, strict=True):
        results = {variant: [] for variant in VARIANTS}
        for seed in SEEDS:
            trainers = (
                make_trainer(build, seed),
                rewritten(saved(make_trainer(build, seed), scratch / "float32"), "ours"),
                live(make_trainer(build, seed)),
                make_trainer(build, seed, "mixed_float16", is_scaled=True),
            )
            for variant, trainer in zip(VARIANTS, trainers, strict=True):
                results[variant].append(learn(trainer, seed))
        for (variant, runs), style in zip(results.items(), ("-", "--", "-.", ":"), strict=True):
            losses, accuracies = zip(*runs, strict=True)
            print(f"| {build.__name__} | {variant} | {np.mean(accuracies):.2f} | {np.round(accuracies, 2)} |")
            panel.semilogy(range(1, EPOCHS + 1), np.mean(losses, axis=0), style, label=variant)
        panel.set(title=build.__name__, xlabel="epoch", ylabel="training loss")
    panels[0].legend()
    figure.savefig(scratch / "training.png", dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
