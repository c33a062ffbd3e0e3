"""A check that repeats a skipped step must give it the random numbers that float32 had."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from support.graphs import normal
from support.saved import convert, save_module


def stateful_dropout():
    return None, lambda x: tf.nn.dropout(x, 0.5)


def noise_in_a_loop():
    return None, lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, tf.nn.dropout(x, 0.2)), (0, x))[1]


def keras_dropout():
    layer = keras.layers.Dropout(0.5, seed=0)
    return layer.seed_generator.state.value, lambda x: layer(x, training=True)


def generator_noise():
    generator = tf.random.Generator.from_seed(0)
    return generator, lambda x: x * generator.normal(tf.shape(x))


def save_step(folder, make_noise):
    """Its summed loss overflows at the default scale, and again on each batch that is larger than those before."""
    state, noise = make_noise()

    def step(module, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(noise(x @ module.first) @ module.second))
        weights = [module.first, module.second]
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(1e-3 * gradient)
        return loss

    return save_module(folder, step, first=normal(8, 16), second=normal(16, 8, seed=1), state=state)


def growing_batches(count):
    """They differ in rows, and so in how many numbers they draw. The later ones need a lower scale."""
    return [{"x": normal(4 + i % 2, 8, seed=i) * np.float32(0.75 if i > count // 2 else 0.25)} for i in range(count)]


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("noise", [stateful_dropout, noise_in_a_loop, keras_dropout, generator_noise])
def test_a_random_step_that_is_skipped_at_first_stays_half(tmp_path, noise):
    model, samples = save_step(tmp_path, noise), growing_batches(6)
    out, report = convert(model, verify=True, samples=samples)
    assert (report.verdict, report.half_matmuls) == ("verified", report.matmuls)
    trainer = tf.saved_model.load(str(out))
    trainer.serve(samples[0]["x"])
    assert trainer.mprewrite.skipped_steps == 1
    assert mprewrite.compare(model, out, mprewrite.Options(samples=samples)).passed


@pytest.mark.slow
def test_streamed_samples_keep_their_draws_after_a_late_skip(tmp_path):
    report = convert(save_step(tmp_path, stateful_dropout), verify=True, samples=growing_batches(80))[1]
    assert (report.verdict, report.half_matmuls) == ("verified", report.matmuls)


@pytest.mark.slow
def test_a_batch_that_no_scale_cures_leaves_the_later_ones_comparable(tmp_path):
    model, samples = save_step(tmp_path, stateful_dropout), growing_batches(4)
    samples[1]["x"] *= 100
    out, _ = convert(model, min_scale=1)
    trainer = tf.saved_model.load(str(out))
    for _ in range(20):
        trainer.serve(samples[1]["x"])
    assert trainer.mprewrite.skipped_steps == 20
    assert mprewrite.compare(model, out, mprewrite.Options(samples=samples)).outputs[0].error < 0.01


@pytest.mark.slow
def test_another_dropout_rate_still_differs(tmp_path):
    (tmp_path / "other").mkdir()
    other, _ = convert(save_step(tmp_path / "other", lambda: (None, lambda x: tf.nn.dropout(x, 0.25))))
    options = mprewrite.Options(samples=growing_batches(2))
    assert not mprewrite.compare(save_step(tmp_path, stateful_dropout), other, options).passed
