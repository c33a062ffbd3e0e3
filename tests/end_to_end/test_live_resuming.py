"""Keras files and backups keep a live step's scale, counters and float32 copies."""

import gc
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import mprewrite
from support.live import mixed, stepper, values
from support.trainers import POISON, X, Y

pytestmark = pytest.mark.filterwarnings("error:mprewrite")
LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])


def built(library, dtype="float32", kind=None):
    """Return a compiled model whose first steps overflow. Its optimizer is built, so that a file restores it."""
    library.utils.set_random_seed(0)
    x = library.Input((8,))
    y = library.layers.Dense(4, dtype=dtype)(library.layers.Dense(8, "tanh", dtype=dtype)(x))
    model = (kind or library.Model)(x, library.layers.Activation("linear", dtype="float32")(y))
    model.compile(library.optimizers.Adam(1e-4), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def wrapped(model, **options):
    model.train_step = mixed(model.train_step, **{"growth_steps": 7, **options})
    return model


def fit(model, epochs, *callbacks):
    model.fit(X, Y + 100, 4, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))
    return model


def state(model):
    step = model.train_step
    return values([step.loss_scale, step.skipped_steps, *model.weights, *model.optimizer.variables])


@pytest.mark.sweep(quick=1)
@LIBRARIES
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_killed_fit_resumes_from_its_backup_bit_for_bit(tmp_path, library, dtype):
    def kill(epoch, logs):
        if epoch == 3:
            raise InterruptedError

    def train(*callbacks):
        model = built(library, dtype)
        model.train_step = mixed(model.train_step, **{} if dtype == "bfloat16" else {"growth_steps": 7})
        return fit(model, 6, library.callbacks.BackupAndRestore(str(tmp_path / "backup")), *callbacks)

    straight = train()
    assert int(straight.optimizer.iterations) > 10 and (dtype == "bfloat16" or int(straight.train_step.skipped_steps))
    with pytest.raises(InterruptedError):
        train(library.callbacks.LambdaCallback(on_epoch_begin=kill))
    np.testing.assert_equal(state(train()), state(straight))


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("library", "name"),
    [(keras, "m.keras"), (keras, "m.weights.h5"), (tf_keras, "m.keras"), (tf_keras, "m.weights.h5"), (tf_keras, "m")],
)
def test_file_resumes_a_new_model_and_rolls_back_an_old_one(tmp_path, caplog, recwarn, library, name):
    path, is_whole = str(tmp_path / name), name.endswith(".keras")
    straight = wrapped(built(library, "float16"))
    fit(straight, 3, library.callbacks.ModelCheckpoint(path, save_weights_only=not is_whole))
    saved, expected = straight.get_weights(), state(fit(straight, 2))
    for model in (wrapped(library.models.load_model(path) if is_whole else built(library, "float16")), straight):
        model.load_weights(path)
        np.testing.assert_equal(state(fit(model, 2)), expected)

    recwarn.clear()
    with caplog.at_level(logging.WARNING):
        plain = library.models.load_model(path) if is_whole else built(library, "float16")
        plain.load_weights(path)
        np.testing.assert_equal(plain.get_weights(), saved)
        del plain
        gc.collect()  # TensorFlow tells of unused values only now.
    assert not caplog.records and not [each for each in recwarn if each.category is not DeprecationWarning]


@pytest.mark.slow
def test_sharded_weights_resume(tmp_path):
    straight, resumed = (wrapped(built(keras, "float16")) for _ in "ab")
    fit(straight, 3).save_weights(tmp_path / "m.weights.json", max_shard_size=5e-7)
    resumed.load_weights(tmp_path / "m.weights.json")
    np.testing.assert_equal(state(fit(resumed, 2)), state(fit(straight, 2)))


@pytest.mark.slow
@LIBRARIES
def test_checkpoint_that_is_read_before_wrapping_resumes(tmp_path, library):
    straight, resumed = fit(wrapped(built(library, "float16")), 3), built(library, "float16")
    tf.train.Checkpoint(model=resumed).read(tf.train.Checkpoint(model=straight).write(str(tmp_path / "c")))
    np.testing.assert_equal(state(fit(wrapped(resumed), 2)), state(fit(straight, 2)))


@pytest.mark.slow
@LIBRARIES
@pytest.mark.parametrize("form", ["decorated", "lambda"])
def test_step_that_is_no_plain_method_resumes(tmp_path, library, form):
    class Decorated(library.Model):
        @mprewrite.function
        def train_step(self, data):
            return super().train_step(data)

    def new():
        if form == "decorated":
            return built(library, kind=Decorated)
        model = built(library)
        inner = model.train_step
        model.train_step = mprewrite.function(lambda data: inner(data))
        return model

    straight, resumed = fit(new(), 3), new()
    straight.save_weights(str(tmp_path / "m.weights.h5"))
    resumed.load_weights(str(tmp_path / "m.weights.h5"))
    np.testing.assert_equal(state(fit(resumed, 1)), state(fit(straight, 1)))


@pytest.mark.slow
def test_copies_find_their_variables_after_an_earlier_phase_of_training(tmp_path):
    straight, resumed = wrapped(built(keras, "float16")), wrapped(built(keras, "float16"))
    fit(straight, 3).compile(keras.optimizers.Adam(1e-4), "mse")
    fit(straight, 2).save_weights(tmp_path / "m.weights.h5")
    resumed.load_weights(tmp_path / "m.weights.h5")
    resumed.save_weights(tmp_path / "again.weights.h5")  # Before any trace has made the copies.
    resumed.load_weights(tmp_path / "again.weights.h5")
    np.testing.assert_equal(state(fit(resumed, 2)), state(fit(straight, 2)))


@LIBRARIES
def test_file_without_the_state_loads(tmp_path, library):
    plain, model = fit(built(library), 1), wrapped(built(library))
    plain.save_weights(str(tmp_path / "m.weights.h5"))
    model.load_weights(str(tmp_path / "m.weights.h5"))
    np.testing.assert_equal(model.get_weights(), plain.get_weights())
    assert float(model.train_step.loss_scale) == 2**15 and len(model.weights) == len(plain.weights)


def test_tf_keras_checkpoint_without_the_state_is_consumed(tmp_path):
    path = tf.train.Checkpoint(model=built(tf_keras)).write(str(tmp_path / "c"))
    tf.train.Checkpoint(model=wrapped(built(tf_keras))).read(path).assert_consumed()


@pytest.mark.slow
def test_tf_keras_saved_model_needs_no_registered_saver(tmp_path):
    model = fit(wrapped(built(tf_keras)), 1)
    model.save(str(tmp_path))
    assert b"LiveState" not in (tmp_path / "saved_model.pb").read_bytes()
    assert b"LiveState" not in next((tmp_path / "variables").glob("*.data*")).read_bytes()
    fit(wrapped(tf_keras.models.load_model(str(tmp_path))), 1).save_weights(str(tmp_path / "c"))


@pytest.mark.parametrize(
    ("saved", "loading", "expected"),
    [
        ({"initial_scale": 8}, {}, 8),
        ({"initial_scale": 8}, {"loss_scale": 128}, 128),
        ({"loss_scale": 8}, {"loss_scale": 128}, 128),
        ({"dtype": "bfloat16"}, {}, 2**15),
    ],
)
def test_only_a_scale_of_the_same_kind_is_loaded(tmp_path, saved, loading, expected):
    first, second = built(keras), built(keras)
    first.train_step, second.train_step = mixed(first.train_step, **saved), mixed(second.train_step, **loading)
    first.save_weights(tmp_path / "m.weights.h5")
    second.load_weights(tmp_path / "m.weights.h5")
    assert float(second.train_step.loss_scale) == expected


def test_checkpoint_of_four_variables_is_all_that_a_step_needs(tmp_path):
    stored = {"loss_scale": tf.Variable(64.0)}
    stored |= {name: tf.Variable(3, dtype=tf.int64) for name in ("good_steps", "skipped_steps", "stalled_steps")}
    step = stepper()[1]
    step(X, Y)
    path = tf.train.Checkpoint(step=tf.train.Checkpoint(**stored)).write(str(tmp_path / "c"))
    tf.train.Checkpoint(step=step).read(path).assert_consumed()
    step(X, POISON)
    assert (float(step.loss_scale), int(step.skipped_steps)) == (32, 4)


@pytest.mark.slow
def test_wrapped_model_and_its_file_are_rewritten(tmp_path):
    model = fit(wrapped(built(keras)), 1)
    model.save(tmp_path / "m.keras")
    for given in (model, tmp_path / "m.keras"):
        assert mprewrite.rewrite(given, options=mprewrite.Options(dry_run=True, verify=False)).half_matmuls
