"""The scale of a live function: saving it, restoring it, and warning when it can fall no further."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from support.live import assert_moved_alike, assert_trained, mixed, stepper, values
from support.trainers import POISON, Net, X, Y, plain_step

pytestmark = pytest.mark.filterwarnings("error:mprewrite")


def two_models():
    first, second = Net(), Net()

    def step(one, other):
        plain_step(first, X, one)
        plain_step(second, X + 0 * first.w1[0], other)

    return mixed(step, initial_scale=1024, growth_steps=3)


@pytest.mark.slow
def test_checkpoint_restores_every_set_before_the_first_call(tmp_path):
    def state(step):
        reader = tf.train.load_checkpoint(tf.train.Checkpoint(step=step).write(str(tmp_path / "state")))
        return {key.split("/")[1]: reader.get_tensor(key) for key in reader.get_variable_to_shape_map() if "/" in key}

    step, resumed = two_models(), two_models()
    step(Y, POISON)
    step(Y, Y)
    tf.train.Checkpoint(step=resumed).read(tf.train.Checkpoint(step=step).write(str(tmp_path / "c"))).assert_consumed()
    assert state(resumed) == state(step)
    resumed(Y, Y)
    expected = {"loss_scale": 2048, "good_steps": 0, "loss_scale_1": 512, "good_steps_1": 2, "skipped_steps_1": 1}
    assert expected.items() <= state(resumed).items()


def test_saved_model_holds_the_mixed_step_and_its_scale(tmp_path):
    net, step = stepper()
    specs = [tf.TensorSpec([None, 8], name="x"), tf.TensorSpec([None, 4], name="y")]
    net.step, net.outer = step, tf.function(lambda x, y: step(x, y), specs)
    net.outer(X, POISON)
    tf.saved_model.save(net, str(tmp_path), {"train": step.get_concrete_function(*specs)})
    loaded = tf.saved_model.load(str(tmp_path))
    for y in (POISON, Y):
        loaded.step(X, y)
        loaded.outer(X, y)
        loaded.signatures["train"](x=X, y=y)
    assert (float(loaded.step.loss_scale), int(loaded.step.skipped_steps)) == (64, 4)
    loaded.weights = [loaded.w1, loaded.b1, loaded.w2]
    assert_trained(loaded)


def test_accumulating_and_applying_in_two_functions_survives_a_skipped_window():
    def run(wrap, windows):
        net, count = Net(), tf.Variable(0.0, trainable=False)
        sums = [tf.Variable(tf.zeros_like(weight), trainable=False) for weight in net.weights]

        @wrap
        def accumulate(y):
            for total, gradient in zip(sums, net.gradients(X, y)[1], strict=True):
                total.assign_add(gradient)
            count.assign_add(1)

        @wrap
        def apply():
            net.descend([total / count for total in sums])
            for variable in (*sums, count):
                variable.assign(tf.zeros_like(variable))

        for y in windows:
            accumulate(y)
            apply()
        return values(net.weights)

    assert_moved_alike(Net().weights, run(tf.function, [Y]), run(mixed, [POISON, POISON, Y]))


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("wrap", "options", "calls", "cause"),
    [
        (lambda step: step, {"initial_scale": 8}, 13, "smallest loss scale, 1"),
        (tf.function, {"initial_scale": None, "loss_scale": 8}, 10, "fixed loss scale 8"),
        (lambda step: tf.function(step, jit_compile=True), {"initial_scale": 1}, 10, "smallest"),
    ],
)
def test_step_that_keeps_being_skipped_warns_once(wrap, options, calls, cause):
    step = wrap(stepper(**options)[1])
    for _ in range(calls - 2):
        step(X, POISON)
    with pytest.warns(RuntimeWarning, match=f"steps were skipped.*{cause}") as caught:
        for _ in range(30):
            step(X, POISON)
    assert len(caught) == 1


def test_stall_within_one_call_warns():
    def epoch(net, x, y):
        for _ in tf.range(12):
            plain_step(net, x, y)

    step = stepper(epoch, initial_scale=1)[1]
    step(X, Y)
    with pytest.warns(RuntimeWarning, match="last 12 steps were skipped"):
        step(X, POISON)


def test_scattered_skips_do_not_warn():
    net, step = stepper(initial_scale=1)
    for i in range(1, 25):
        step(X, POISON if i % 8 else Y)
    assert int(step.skipped_steps) == 21
    assert np.isfinite(net.w1).all()


def test_only_a_small_constant_scale_warns():
    def scaled_by(factor):
        def step(net, x, y):
            loss, gradients = net.gradients(x, y, lambda x, y: factor * net.loss(x, y))
            net.descend([gradient / factor for gradient in gradients])
            return loss

        return stepper(step, initial_scale=None)[1]

    scaled_by(128.0)(X, Y)
    with pytest.warns(RuntimeWarning, match="divided by the 32"):
        scaled_by(32.0)(X, Y)


def trainer(dtype, wrap):
    weight, optimizer = tf.Variable(tf.ones((8, 4), dtype)), keras.optimizers.Adam(1e-4)
    optimizer.build([weight])

    def step():
        with tf.GradientTape() as tape:
            loss = 1e-3 * tf.reduce_mean(tf.square(X @ tf.cast(weight, tf.float32) - Y))
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    return tf.train.Checkpoint(weight=weight, optimizer=optimizer, step=wrap(step))


@pytest.mark.slow
def test_two_functions_share_the_copies_of_half_variables():
    alone, shared = trainer(tf.float16, mixed), trainer(tf.float16, mixed)
    for step in [shared.step] * 9 + [mixed(shared.step)] * 9:
        alone.step(), step()
    assert np.any(alone.weight != 1)
    np.testing.assert_array_equal(alone.weight, shared.weight)


def test_resuming_half_slots_without_their_copies_warns(tmp_path):
    first, resumed = trainer(tf.float16, mixed), trainer(tf.float16, mixed)
    first.step()
    resumed.read(tf.train.Checkpoint(weight=first.weight, optimizer=first.optimizer).write(str(tmp_path / "c")))
    with pytest.warns(RuntimeWarning, match="optimizer state that was stored in half"):
        resumed.step()


def test_half_variable_in_float32_code_is_explained():
    weight = tf.Variable(tf.ones(4, tf.float16))
    with pytest.raises(TypeError, match="weights='float32'"):
        mixed(lambda x: tf.reduce_sum(x) + tf.nn.l2_loss(weight))(tf.ones(4))


@pytest.mark.slow
def test_half_variables_keep_small_updates_through_assignments_and_checkpoints(tmp_path):
    reference, first, resumed = trainer(tf.float32, tf.function), trainer(tf.float16, mixed), trainer(tf.float16, mixed)
    for _ in range(50):  # Each update is a tenth of half's spacing, and Adam's second moment underflows there.
        reference.step(), first.step()
    np.testing.assert_allclose(first.weight, reference.weight, atol=6e-4)
    resumed.read(first.write(str(tmp_path / "c")))
    for _ in range(20):
        first.step(), resumed.step()
    np.testing.assert_array_equal(first.weight, resumed.weight)
    first.weight.assign(tf.zeros_like(first.weight))
    first.step()
    assert 0 < np.abs(first.weight).max() < 2e-4
