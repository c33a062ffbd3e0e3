"""Which backward passes of one function skip together, and a sum of gradients that another function applies."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from support.graphs import findings, normal
from support.live import assert_moved_alike, mixed, values
from support.saved import convert
from support.trainers import POISON, Net, X, Y, assert_trains_alike, plain_step, save_trainer, trained

OPTIMIZERS = {"sgd": lambda: keras.optimizers.SGD(0.1), "adam": lambda: keras.optimizers.Adam(0.01, epsilon=1e-2)}


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("kinds", [("sgd", "sgd"), ("sgd", "adam"), ("adam", "sgd"), ("adam", "adam")])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_generator_and_critic_skip_alone(kinds, order):
    def run(wrap, targets):
        nets, optimizers = (Net(), Net()), [OPTIMIZERS[kind]() for kind in kinds]
        judge = tf.function(nets[1].predict)

        @wrap
        def step(y):
            with tf.GradientTape() as first, tf.GradientTape() as second:
                score = judge(tf.tile(nets[0].predict(X), (1, 2)))
                losses = tf.reduce_mean(tf.square(score - 1)), tf.reduce_mean(tf.square(score - judge(X) - y))
            gradients = first.gradient(losses[0], nets[0].weights), second.gradient(losses[1], nets[1].weights)
            for i in order:
                optimizers[i].apply(gradients[i], nets[i].weights)

        step(targets)
        return nets, [int(optimizer.iterations) for optimizer in optimizers]

    nets, counts = run(lambda fn: mixed(fn, initial_scale=1024), POISON)
    assert counts == [1, 0]
    assert_moved_alike(Net().weights, run(tf.function, Y)[0][0].weights, nets[0].weights)
    np.testing.assert_equal(values(nets[1].weights), values(Net().weights))


def test_a_second_models_scale_and_skips_are_attributes():
    nets = Net(), Net()
    step = mixed(lambda y: (plain_step(nets[0], X, Y), plain_step(nets[1], X, y)), initial_scale=256)
    assert not hasattr(step, "loss_scale_1")
    step(POISON)
    assert (step.skipped_steps, step.loss_scale, step.skipped_steps_1, step.loss_scale_1) == (0, 256, 1, 128)


def test_saved_step_gives_unrelated_models_a_scale_each(tmp_path):
    net = Net()
    net.other = tf.Variable(normal(8, 4), name="other")

    def step(net, x, y):
        loss = plain_step(net, x, x[:, :4])
        with tf.GradientTape() as tape:
            second = tf.reduce_mean(tf.square(x @ net.other - y))
        net.other.assign_sub(0.1 * tape.gradient(second, net.other))
        return loss

    model = save_trainer(tmp_path, step, net)
    result = convert(model, initial_scale=256)[0]
    assert_trains_alike(model, result)
    state = trained(result, 1, y=POISON)[1]
    assert (state["count"], state["mprewrite/loss_scale"], state["mprewrite/loss_scale_1"]) == (1, 256, 128)
    np.testing.assert_array_equal(state["other"], normal(8, 4))


def one_optimizer(optimizers, gradients, nets):
    optimizers[0].apply(gradients[0] + gradients[1], nets[0].weights + nets[1].weights)


def one_norm(optimizers, gradients, nets):
    clipped = tf.clip_by_global_norm(gradients[0] + gradients[1], 1.0)[0]
    nets[0].descend(clipped[:3])
    nets[1].descend(clipped[3:])


def one_set_of_weights(optimizers, gradients, nets):
    for optimizer, each in zip(optimizers, gradients, strict=True):
        optimizer.apply(each, nets[0].weights)


def one_call(optimizers, gradients, nets):
    tf.function(lambda: [net.descend(each) for net, each in zip(nets, gradients, strict=True)])()


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("apply", [one_optimizer, one_norm, one_set_of_weights, one_call])
def test_passes_that_share_something_skip_together(apply):
    nets, optimizers = (Net(), Net()), [keras.optimizers.Adam(), keras.optimizers.Adam()]
    step = mixed(lambda y: apply(optimizers, [nets[0].gradients(X, Y)[1], nets[1].gradients(X, y)[1]], nets))
    step(POISON)
    assert len(findings(step.report, "scaled")) == 1
    np.testing.assert_equal(values(nets[0].weights + nets[1].weights), values(Net().weights * 2))


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("zero", [0, 0.0, [0.0], np.int64(0)])
@pytest.mark.parametrize("is_nested", [False, True])
def test_plain_function_applies_the_mean_of_the_steps_that_were_not_skipped(zero, is_nested):
    def run(wrap, windows):
        net, count = Net(), tf.Variable(zero)
        sums = [tf.Variable(tf.zeros_like(weight)) for weight in net.weights]

        def add(y):
            for total, gradient in zip(sums, net.gradients(X, y)[1], strict=True):
                total.assign_add(gradient)

        @wrap
        def accumulate(y):
            (tf.function(add) if is_nested else add)(y)
            count.assign_add(tf.ones_like(count))

        @tf.function
        def apply():
            net.descend([total / tf.cast(count, tf.float32) for total in sums])
            for variable in (*sums, count):
                variable.assign(tf.zeros_like(variable))

        for window in windows:
            for y in window:
                accumulate(y)
            apply()
        return values(net.weights)

    actual = run(mixed, [[POISON, POISON], [POISON, Y, POISON, -Y], [Y, POISON, Y]])
    assert_moved_alike(Net().weights, run(tf.function, [[Y, -Y], [Y, Y]]), actual)
