"""Updates that finite gradients can turn into NaN, and the ordinary ones that need no second check."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from support.graphs import all_nodes, findings, v1
from support.live import assert_moved_alike, assert_trained, mixed, stepper, values
from support.saved import convert
from support.trainers import Net, X, Y, assert_trains_alike, own, save_trainer, save_v1_trainer, trained, v1_loss

DIRECTIONS = {
    "norm": lambda g: g / tf.norm(g),
    "largest": lambda g: g / tf.reduce_max(tf.abs(g)),
    "sign": lambda g: g * g * g / (g * g + 0.0),
    "count": lambda g: g / tf.math.count_nonzero(tf.abs(g) > 0, dtype=tf.float32),
    "rsqrt": lambda g: g * tf.math.rsqrt(tf.reduce_sum(g * g)),
    "power": lambda g: g * tf.reduce_sum(g**2) ** -0.5,
    "log": lambda g: g * tf.math.log(tf.norm(g)),
    "clip": lambda g: tf.clip_by_norm(g, 0.5 * tf.norm(g)),
    "global clip": lambda g: tf.clip_by_global_norm([g], 0.5 * tf.norm(g))[0][0],
    "root": lambda g: g * tf.sqrt(tf.norm(g) - 1e-6),
    "callee": tf.function(lambda g: g / tf.norm(g)),
}


def faded(loss, y):
    """Return a loss whose gradients vanish in half, though not in float32, where the targets are tiny."""
    return loss * tf.reduce_mean(tf.abs(y))


TINY = np.float32(1e-15) * Y


def along(direction):
    def step(net, x, y):
        loss, gradients = net.gradients(x, y, lambda x, y: faded(net.loss(x, y), y))
        net.descend(list(map(direction, gradients)), 0.01)
        return loss

    return step


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_spoiled_update_skips_the_whole_step_and_raises_the_scale(direction):
    net, step = stepper(along(DIRECTIONS[direction]))
    step(X, TINY)
    assert (net.count, step.skipped_steps, step.loss_scale) == (0, 1, 2048)
    for _ in range(3):
        step(X, Y)
    assert_trained(net, step=along(DIRECTIONS[direction]))


def test_a_penalty_of_zero_is_no_epsilon():
    optimizer = keras.optimizers.Ftrl(initial_accumulator_value=0.0)

    def step(net, x, y):
        optimizer.apply(net.gradients(x, y, lambda x, y: faded(net.loss(x, y), y))[1], net.weights)

    net, traced = stepper(step)
    traced(X, TINY)
    assert all(np.isfinite(weight).all() for weight in values(net.weights))


def v1_lars(x, y):
    loss = faded(v1_loss(x, y), y)
    updates = [
        v1.train.GradientDescentOptimizer(0.01 * tf.norm(w) / tf.norm(g)).apply_gradients([(g, w)])
        for w, g in zip(v1.trainable_variables(), tf.gradients(loss, v1.trainable_variables()), strict=True)
    ]
    return loss, tf.group(updates)


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    "save", [lambda folder: save_v1_trainer(folder, v1_lars), lambda f: save_trainer(f, along(DIRECTIONS["norm"]))]
)
def test_saved_step_skips_a_spoiled_update(tmp_path, save):
    model = save(tmp_path)
    result = convert(model, initial_scale=1024)[0]
    assert_trains_alike(model, result)
    state = trained(result, 1, y=TINY)[1]
    np.testing.assert_equal(own(state), trained(model, 0)[1])
    assert state["mprewrite/skipped_steps"] == 1 and not convert(result)[1].changed


def after_a_slot(weight, slot, gradient):
    slot.assign(0.9 * slot + gradient)
    weight.assign_sub(0.01 * slot * tf.norm(weight + 1) / tf.norm(slot))


def in_a_branch(weight, slot, gradient):
    tf.cond(tf.reduce_sum(slot) == 0, lambda: weight.assign_sub(gradient / tf.norm(gradient)), slot.value)


def as_a_rate(weight, slot, gradient):
    slot.assign(0.9 * slot + gradient)
    tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=0.01 / tf.norm(slot), delta=gradient)


def without_epsilon(weight, slot, gradient):
    tf.raw_ops.ResourceApplyAdagradV2(var=weight.handle, accum=slot.handle, lr=0.01, epsilon=0.0, grad=gradient)


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("update", [after_a_slot, in_a_branch, as_a_rate, without_epsilon])
def test_update_that_the_flag_cannot_test_stays_finite(update):
    def run(wrap, targets):
        net = Net()
        slots = [tf.Variable(tf.zeros_like(weight), trainable=False) for weight in net.weights]

        @wrap
        def step(y):
            gradients = net.gradients(X, y, lambda x, y: faded(net.loss(x, y), y))[1]
            for each in zip(net.weights, slots, gradients, strict=True):
                update(*each)

        for y in targets:
            step(y)
        return values(net.weights)

    actual = run(lambda fn: mixed(fn, initial_scale=1024), [TINY, Y, Y])
    assert_moved_alike(Net().weights, run(tf.function, [Y, Y]), actual)


def test_spoiled_gradient_is_not_accumulated():
    net, total = Net(), tf.Variable(tf.zeros((8, 8)), trainable=False)

    @mixed
    def accumulate(y):
        total.assign_add(DIRECTIONS["norm"](net.gradients(X, y, lambda x, y: faded(net.loss(x, y), y))[1][0]))

    accumulate(TINY)
    assert not total.numpy().any()
    accumulate(Y)
    assert np.linalg.norm(total) == pytest.approx(1)


@pytest.mark.parametrize("trainable", [False, True])
def test_metric_that_is_not_finite_skips_nothing(trainable):
    logged = tf.Variable(0.0, trainable=trainable)

    def step(net, x, y):
        gradients = net.gradients(x, y)[1]
        ratio = tf.norm(gradients[1]) / tf.norm(net.b1)  # The bias starts at zero.
        logged.assign_add(ratio)
        net.descend(gradients, tf.where(tf.math.is_finite(ratio), 0.1 + 0 * ratio, 0.1))

    net, traced = stepper(step)
    for _ in range(3):
        traced(X, Y)
    assert_trained(net)


ORDINARY = [
    lambda: keras.optimizers.AdamW(global_clipnorm=1.0, amsgrad=True, use_ema=True),
    lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9), clipnorm=1.0),
    lambda: keras.optimizers.SGD(momentum=0.9, nesterov=True, clipvalue=1.0),
    lambda: keras.optimizers.RMSprop(momentum=0.9),
    keras.optimizers.Adagrad,
    keras.optimizers.Adamax,
    keras.optimizers.Nadam,
    keras.optimizers.Lion,
    lambda: tf_keras.optimizers.Adam(global_clipnorm=1.0),
    lambda: tf_keras.optimizers.RMSprop(jit_compile=False),
    lambda: tf_keras.optimizers.legacy.Adam(clipnorm=1.0),
]


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("make", ORDINARY)
def test_ordinary_optimizer_gets_one_test_of_its_gradients_and_one_of_its_loss(make):
    net, optimizer = Net(), make()

    @mixed
    def step():
        optimizer.apply_gradients(zip(net.gradients(X, Y)[1], net.weights, strict=True))

    nodes = all_nodes(step.get_concrete_function().graph.as_graph_def())
    tests = [node.op for node in nodes if node.name.startswith("mprewrite/")]
    assert (tests.count("L2Loss"), tests.count("IsFinite")) == (3, 3)  # The third is of the doubled scale.
    assert not findings(step.report, "finite-only")


def test_gradient_whose_square_overflows_leaves_the_slots_alone():
    net, optimizer = Net(), keras.optimizers.Adam()

    def step():
        gradients = net.gradients(X, Y, lambda x, y: net.loss(x, y) + 1e25 * tf.reduce_sum(net.b1))[1]
        optimizer.apply(gradients, net.weights)

    mixed(step, initial_scale=1)()
    assert all(np.isfinite(variable.numpy()).all() for variable in optimizer.variables)
