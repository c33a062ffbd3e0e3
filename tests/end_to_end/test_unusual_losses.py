"""Losses whose backward passes are hard to find: they are half and scaled, and get no warning."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from support.graphs import findings
from support.live import assert_moved_alike, mixed, values
from support.trainers import Net, X, Y

pytestmark = pytest.mark.filterwarnings("error:mprewrite")


def mean_square(tensor):
    return tf.reduce_mean(tf.square(tensor))


def slope(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        score = function(x)
    return tape.gradient(score, x)


def forward_slope(function, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        result = function(x)
    return accumulator.jvp(result)


@tf.custom_gradient
def numpy_loss(error):
    def backward(upstream):
        gradient = tf.numpy_function(lambda u, e: u * e * np.float32(2 / e.size), [upstream, error], tf.float32)
        return tf.reshape(gradient, error.shape)

    return tf.numpy_function(lambda e: np.mean(e * e), [error], tf.float32), backward


def deep(net):
    """Return a network whose second derivative holds several layers of zeros."""
    return lambda x: net.predict(tf.nn.leaky_relu(tf.nn.relu(x @ net.w1) @ net.w1))


LOSSES = {
    "penalty": lambda net, x: net.loss(x, Y) + mean_square(slope(deep(net), x)),
    "forward mode": lambda net, x: mean_square(forward_slope(net.predict, x) - Y),
    "python": lambda net, x: tf.py_function(mean_square, [net.predict(x) - Y], tf.float32),
    "penalty in a callee": lambda net, x: mean_square(slope(tf.function(deep(net)), x)) + net.loss(x, Y),
    "forward mode twice": lambda net, x: mean_square(
        forward_slope(partial(forward_slope, net.predict), x) + net.predict(x)
    ),
    "forward over reverse": lambda net, x: mean_square(forward_slope(lambda x: slope(net.predict, x), x)),
    "numpy": lambda net, x: numpy_loss(net.predict(x) - Y),
    "spectrum": lambda net, x: mean_square(tf.abs(tf.signal.rfft(net.predict(x) - Y))),
}


@pytest.mark.sweep(quick=3)
@pytest.mark.parametrize("loss", LOSSES)
def test_backward_pass_is_half_and_scaled(loss):
    def run(wrap):
        net = Net()
        step = wrap(lambda x: net.descend(net.gradients(x, Y, lambda x, y: LOSSES[loss](net, x))[1]))
        step(tf.constant(X))
        return step, values(net.weights)

    step, weights = run(lambda fn: mixed(fn, initial_scale=64))
    assert step.report.half_matmuls == step.report.matmuls and len(findings(step.report, "scaled")) == 1
    assert_moved_alike(Net().weights, run(tf.function)[1], weights)
    assert run(lambda fn: mixed(fn, loss_scale=2.0**40))[0].skipped_steps == 1, "the scale never reaches half"
