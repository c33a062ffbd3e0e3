"""fuse-training on updates: an op takes the place of arithmetic only where it computes the same formula."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from support.fusing import RESPELLING_ALONE, fused, respelled, respelled_keras
from support.live import stepper
from support.trainers import POISON, Net, X, Y, plain_step

optimizers = keras.optimizers
KERAS = {
    "adam": (optimizers.Adam, {"Adam update": 4}),
    "adam, scheduled and clipped": (
        lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 5), 0.8, 0.9, 1e-3, global_clipnorm=0.1),
        {"Adam update": 4},
    ),
    "adam with a weight average": (lambda: optimizers.Adam(0.1, use_ema=True), {"Adam update": 4}),
    "adam with accumulation": (lambda: optimizers.Adam(0.1, gradient_accumulation_steps=2), {"Adam update": 4}),
    "adamw": (lambda: optimizers.AdamW(0.1, weight_decay=0.5), {"Adam update": 4, "weight decay": 4}),
    "sgd": (lambda: optimizers.SGD(0.1), {"SGD update": 4}),
    "momentum": (lambda: optimizers.SGD(0.1, 0.9), {"momentum update": 4}),
    "nesterov": (lambda: optimizers.SGD(0.1, 0.9, nesterov=True, clipvalue=0.01), {"momentum update": 4}),
    "rmsprop with momentum": (lambda: optimizers.RMSprop(0.01, momentum=0.5, epsilon=1e-3), {"RMSprop update": 4}),
    "rmsprop": (lambda: optimizers.RMSprop(0.01, epsilon=1e-3), {"RMSprop update": 4}),
    "centered rmsprop": (lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True), {"momentum update": 4}),
    "amsgrad": (lambda: optimizers.Adam(0.1, amsgrad=True), {}),
    "a decay that float32 rounds": (lambda: optimizers.Adam(0.1, beta_2=0.999999), {}),
    **{name: (getattr(optimizers, name), {}) for name in ("Nadam", "Adamax", "Lamb", "Lion", "Adagrad", "Adadelta")},
}


@pytest.mark.sweep(quick=8)
@pytest.mark.parametrize("name", KERAS)
def test_keras_optimizers_change_weights_and_slots_as_before(name):
    optimizer, expected = KERAS[name]
    counts = respelled_keras(keras, lambda: [keras.layers.Activation("tanh")], (6, 8), optimizer, steps=4)
    del counts["SGD update" if not expected else ""]  # The last write of any optimizer may be one.
    assert counts == expected


def test_tf_keras_adam():
    assert respelled_keras(tf_keras, list, (6, 8), tf_keras.optimizers.Adam, steps=4) == {"Adam update": 4}


def textbook_adam(weight, gradient, first, second, step, decay=0.0, share=0.1):
    first.assign(0.9 * first + share * gradient)
    second.assign(0.99 * second + 0.01 * gradient * gradient)
    direction = first / (1 - 0.9**step) / (tf.sqrt(second / (1 - 0.99**step)) + 1e-2)
    weight.assign(weight - 0.1 * (direction + decay * weight if decay else direction))


def adam_whose_squares_start_to_count_later(weight, gradient, first, second, step):
    first.assign(0.9 * first + 0.1 * gradient)
    second.assign(0.99 * second + 0.01 * tf.square(gradient))
    weight.assign_sub(0.1 * first / (tf.sqrt(second * (step - 1)) + 0.1))


def adam_of_tensors(weight, gradient, first, second, step):
    mean, square = first + (gradient - first) * 0.1, second + (gradient**2 - second) * 0.01
    weight.assign_sub(0.1 * mean / (1e-2 + square**0.5))
    first.assign(mean)
    second.assign(square)


def heavy_ball(weight, gradient, velocity, _, step):
    weight.assign_sub(0.1 / step * velocity.assign(0.9 * velocity + gradient))


def nesterov(weight, gradient, velocity, _, step):
    velocity.assign(0.9 * velocity + gradient)
    weight.assign_sub(0.1 * (gradient + 0.9 * velocity))


def stale_velocity(weight, gradient, velocity, _, step):
    weight.assign_add(velocity)
    velocity.assign(0.9 * velocity - 0.1 * gradient)


def velocity_with_a_reader(weight, gradient, velocity, total, step):
    heavy_ball(weight, gradient, velocity, total, step)
    total.assign_add(tf.abs(velocity))


def weight_written_in_between(weight, gradient, velocity, _, step):
    before = tf.identity(weight)
    weight.assign(0.5 * tf.tanh(weight))
    weight.assign(before - 0.1 * velocity.assign(0.9 * velocity + gradient))


def gradient_that_broadcasts(weight, gradient, velocity, _, step):
    heavy_ball(weight, tf.reduce_mean(gradient, 0, keepdims=True), velocity, _, step)


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        (textbook_adam, "Adam update"),
        (lambda *operands: textbook_adam(*operands, decay=0.3), None),
        (adam_of_tensors, "Adam update"),
        (heavy_ball, "momentum update"),
        (nesterov, "momentum update"),
        (gradient_that_broadcasts, "momentum update"),
        (adam_whose_squares_start_to_count_later, None),
        (stale_velocity, None),
        (velocity_with_a_reader, None),
        (weight_written_in_between, None),
        (lambda weight, gradient, *state: textbook_adam(weight, tf.tanh(gradient), *state, share=0.2), None),
    ],
)
@pytest.mark.parametrize("are_slots_trainable", [False, True])
def test_written_out_rules(rule, kind, are_slots_trainable):
    def make():
        net, count = Net(), tf.Variable(0.0, trainable=False)
        slots = [[tf.Variable(0 * weight, trainable=are_slots_trainable) for _ in range(2)] for weight in net.weights]

        def step(x, y):
            gradients, number = net.gradients(x, y)[1], count.assign_add(1.0)
            for weight, gradient, own in zip(net.weights, gradients, slots, strict=True):
                rule(weight, gradient, *own, number)

        return step, [*net.weights, *tf.nest.flatten(slots), count]

    counts = respelled(make, X, Y, steps=4)
    del counts["SGD update"]
    assert counts == ({kind: 3} if kind else {})


def test_updates_within_a_loop_of_steps():
    def make():
        net, optimizer = Net(), optimizers.Adam(0.01)
        optimizer.build(net.weights)

        def step(i):
            optimizer.apply(net.gradients(X, Y)[1], net.weights)
            return (i + 1,)

        return lambda: tf.while_loop(lambda i: i < 5, step, [0]), [*net.weights, *optimizer.variables]

    assert respelled(make) == {"Adam update": 3}


def test_a_perturbation_is_still_undone_when_its_step_is_skipped():
    def sharpness_aware(net, x, y):
        offsets = net.gradients(x, Y)[1]
        for weight, offset in zip(net.weights, offsets, strict=True):
            weight.assign_add(0.05 * offset)
        gradients = net.gradients(x, y)[1]
        for weight, offset in zip(net.weights, offsets, strict=True):
            weight.assign_sub(0.05 * offset)
        net.descend(gradients)

    net, step = stepper(sharpness_aware)
    step(X, POISON)
    assert int(step.skipped_steps) == 1 and fused(step.report) == {"SGD update": 3}
    for before, after in zip(Net().weights, net.weights, strict=True):
        np.testing.assert_array_equal(before, after)


def test_a_running_mean_is_no_update_even_in_a_trainable_variable():
    mean = tf.Variable(tf.zeros(8))

    def watched(net, x, y):
        mean.assign_add(0.5 * (tf.reduce_mean(x, 0) - mean))
        return plain_step(net, x, y)

    _, step = stepper(watched)
    step(X, Y)
    assert fused(step.report) == {"SGD update": 3}
    np.testing.assert_allclose(mean, 0.5 * X.mean(0), atol=1e-6)


def test_an_update_that_a_pattern_selects_stays():
    options = {**RESPELLING_ALONE, "keep_float32": ["adam*"]}
    assert not respelled_keras(keras, list, (6, 8), lambda: optimizers.Adam(name="adam"), options=options)
