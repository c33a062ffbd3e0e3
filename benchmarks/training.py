"""Train in float32, rewritten, live, and under Keras' own mixed precision. Usage: python training.py SCRATCH_DIR

Prints the tables of docs/training.md, and draws its plot into SCRATCH_DIR.
"""

import sys
import time
from functools import partial
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from alternation import take_turns
from digits import cnn, digits, transformer

import mprewrite

SEEDS, EPOCHS, BATCH, FIRST_CALLS = (0, 1, 2), 40, 50, 5
TURNS, STEPS_PER_TURN = 150, 10
TRAIN, TEST = digits()
VARIANTS = ("float32", "mprewrite, saved", "mprewrite, live", "Keras mixed_float16")
BATCH_OF_IMAGES = [tf.constant(array[:BATCH]) for array in TRAIN]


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


def live(trainer, **options):
    trainer.train = mprewrite.function(trainer.train, mprewrite.Options(**options))
    return trainer


def saved(trainer, folder):
    tf.saved_model.save(trainer, str(folder))
    return folder


def rewritten(folder, name, **options):
    mprewrite.rewrite(folder, folder.with_name(name), mprewrite.Options(overwrite=True, verify=False, **options))
    return tf.saved_model.load(str(folder.with_name(name)))


def learn(trainer, seed):
    """The mean loss of each epoch, and the final test accuracy."""
    random = np.random.default_rng(seed)
    epochs = (random.permutation(len(TRAIN[0])).reshape(-1, BATCH) for _ in range(EPOCHS))
    losses = [np.mean([trainer.train(TRAIN[0][rows], TRAIN[1][rows]) for rows in epoch]) for epoch in epochs]
    return losses, 100 * np.mean(trainer.predict(TEST[0]).numpy().argmax(1) == TEST[1])


def step_seconds(trainer, steps=1):
    start = time.perf_counter()
    for _ in range(steps):
        trainer.train(*BATCH_OF_IMAGES).numpy()
    return (time.perf_counter() - start) / steps


def print_step_times(build, scratch):
    """Print the median milliseconds of a step, taken in alternation."""
    single = saved(make_trainer(build, 0), scratch / "float32")
    trainers = {
        "float32": make_trainer(build, 0),
        "saved": rewritten(single, "ours"),
        "saved, unscaled": rewritten(single, "unscaled", loss_scale="none"),
        "live": live(make_trainer(build, 0)),
        "live, unscaled": live(make_trainer(build, 0), loss_scale="none"),
        "Keras": make_trainer(build, 0, "mixed_float16", is_scaled=True),
        "Keras, unscaled": make_trainer(build, 0, "mixed_float16"),
    }
    # Several steps a turn, or the caches would favour whichever follows a graph like its own.
    turns = {name: partial(step_seconds, trainer, STEPS_PER_TURN) for name, trainer in trainers.items()}
    seconds = take_turns(turns, TURNS)
    print(f"{build.__name__}, ms per step:", *(f"{n} {1000 * np.median(s[5:]):.2f};" for n, s in seconds.items()))


def print_first_calls(build):
    """Print the median seconds of a new model's first step, which traces it."""
    contenders = {
        "tf.function": lambda: step_seconds(make_trainer(build, 0)),
        "live": lambda: step_seconds(live(make_trainer(build, 0))),
    }
    seconds = take_turns(contenders, FIRST_CALLS)
    print(f"{build.__name__}, s for the first call:", *(f"{n} {np.median(s):.2f};" for n, s in seconds.items()))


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
        print_step_times(build, scratch)
        print_first_calls(build)
    panels[0].legend()
    figure.savefig(scratch / "training.png", dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
