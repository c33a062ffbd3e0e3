"""A dynamic scale below 1: it gets there only on a finite loss, and comes back when the gradients shrink."""

import itertools
from contextlib import contextmanager

import keras
import numpy as np
import pytest
import tensorflow as tf

from support.graphs import v1
from support.live import assert_moved_alike, mixed, values
from support.saved import convert
from support.trainers import POISON, Net, X, Y, opened, plain_step, save_trainer, save_v1_trainer, trained, v1_loss

ignores_stalls = pytest.mark.filterwarnings("ignore:mprewrite.*skipped")


def in_a_loop(net, x, y):
    return tf.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, plain_step(net, x, y)), (0, 0.0))[1]


def in_a_callee(net, x, y):
    loss, gradients = tf.function(net.gradients)(x, y)
    net.descend(gradients)
    return loss


def v1_step(x, y):
    loss = v1_loss(x, y)
    tf.reduce_mean(v1.placeholder(tf.float32, []) * loss, name="needs_another_feed")
    return loss, v1.train.GradientDescentOptimizer(0.1).minimize(loss)


SAVED = {
    "function": save_trainer,
    "graph": lambda folder: save_v1_trainer(folder, v1_step),
    "compiled": lambda folder: save_trainer(folder, jit=True),
    "loop": lambda folder: save_trainer(folder, in_a_loop),
    "callee": lambda folder: save_trainer(folder, in_a_callee),
}


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("form", SAVED)
def test_saved_step_falls_below_one_only_on_a_finite_loss(tmp_path, form):
    model = SAVED[form](tmp_path)
    expected, start = trained(model, 1, y=1e7 * Y)[1], trained(model, 0)[1]
    with opened(convert(model)[0]) as result:
        for _ in range(20):
            result.step(y=POISON)
        assert result.state()["mprewrite/loss_scale"] == 1
        for _ in range(30):
            if not np.array_equal(result.state()["w1"], start["w1"]):
                break
            result.step(y=1e7 * Y)
        state = result.state()
        assert_moved_alike(*([each["w1"], each["w2"]] for each in (start, expected, state)))
        result.step(y=POISON)
        assert result.state()["mprewrite/loss_scale"] == state["mprewrite/loss_scale"] < 1


def weighted(wrap, loss=Net.loss):
    """Return a net, and a step that multiplies the loss by a weight and divides the rate by it."""
    net = Net()

    def step(weight, x=X, y=Y):
        value, gradients = net.gradients(x, y, lambda x, y: weight * loss(net, x, y))
        net.descend(gradients, 0.1 / tf.maximum(weight, 1e-20))
        return value

    traced = wrap(step)
    return net, traced, lambda weight, x=X, y=Y: traced(tf.constant(weight, tf.float32), x, y)


@contextmanager
def moves_as_in_float32(net, weight):
    """Check that the steps that are applied within are those of float32."""
    start, count = values(net.weights), int(net.count)
    yield
    reference, _, step = weighted(tf.function)
    for variable, value in zip(reference.weights, start, strict=True):
        variable.assign(value)
    for _ in range(int(net.count) - count):
        step(weight)
    assert_moved_alike(start, reference.weights, net.weights)


@pytest.mark.filterwarnings("error:mprewrite")
@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("weight", [1e13, 1e7])
def test_scale_comes_back_when_the_loss_shrinks(weight):
    net, traced, step = weighted(mixed)
    with moves_as_in_float32(net, weight):
        for _ in range(60):
            step(weight)
    assert traced.loss_scale < 1 and net.count > 10
    for _ in range(150):
        step(1e-6)
    with moves_as_in_float32(net, 1e-6):
        for _ in range(5):
            step(1e-6)


def test_batches_that_are_smaller_or_empty_do_not_restart_the_scale():
    _, traced, step = weighted(mixed)
    for _ in range(30):
        step(1e7)
    skipped = int(traced.skipped_steps)
    for weight in [1e7, 1e3, 1e7, 0] * 10:
        step(weight)
    assert int(traced.skipped_steps) == skipped


@pytest.mark.parametrize("weights", [[1e7] * 19 + [1e-3], [1e7, 1, 1], [1e7] * 40 + [1] * 40])
def test_tiny_batches_among_large_ones_cost_few_steps(weights):
    _, traced, step = weighted(mixed)
    for _ in range(30):
        step(1e7)
    skipped = int(traced.skipped_steps)
    for weight in itertools.islice(itertools.cycle(weights), 400):
        step(weight)
    assert int(traced.skipped_steps) - skipped <= (8 if len(weights) < 80 else 60)


@ignores_stalls
def test_gradient_that_no_scale_cures_does_no_lasting_harm():
    def loss(net, x, y):  # Finite where the targets are zero, but its gradient is not.
        return net.loss(x, y) + 1e-9 * tf.reduce_mean(tf.sqrt(tf.square(net.predict(x)) * tf.abs(y)))

    net, traced, step = weighted(mixed, loss)
    for _ in range(100):
        step(1, y=0 * Y)
    assert net.count == 0 and traced.loss_scale == 2.0**-48
    for _ in range(170):
        step(1)
    with moves_as_in_float32(net, 1):
        for _ in range(5):
            step(1)


@ignores_stalls
@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    "loss", ["mse", "mae", "huber", "categorical_crossentropy", lambda y, p: keras.ops.mean(y * p)]
)
@pytest.mark.parametrize("bad", ["x", "y"])
def test_bad_batches_leave_a_keras_step_at_one(loss, bad):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, "softmax", kernel_regularizer="l2")])
    model.compile("adam", loss, metrics=["mae"])
    model.train_step = mixed(model.train_step, initial_scale=4)
    for _ in range(6):
        model.train_on_batch(**{"x": X, "y": Y} | {bad: np.nan * {"x": X, "y": Y}[bad]})
    assert model.train_step.loss_scale >= 1


@ignores_stalls
@pytest.mark.parametrize(("minimum", "y"), [(1, Y), (0.25, Y), (0.25, POISON)])
def test_given_minimum_is_obeyed(minimum, y):
    net, traced, step = weighted(lambda fn: mixed(fn, min_scale=minimum))
    for _ in range(20):
        step(1e9, y=y)
    assert (traced.loss_scale, net.count) == (minimum, 0)


def test_scale_above_one_waits_for_its_growth_steps():
    _, traced, step = weighted(mixed)
    traced.loss_scale.assign(2)
    for _ in range(120):
        step(1e-6)
    assert traced.loss_scale == 2
