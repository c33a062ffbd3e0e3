"""With no dtype given, a bfloat16 model stays bfloat16."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from mprewrite import Options
from support.graphs import error, normal
from support.live import mixed
from support.trainers import Net, X, Y, save_trainer

pytestmark = pytest.mark.filterwarnings("error:mprewrite")
HUGE = np.float32(1e6) * X  # Past float16's range.
KERNEL = normal(8, 4, seed=3)
UNCHECKED = Options(verify=False)


def product(x, kernel, dtype):
    return tf.cast(tf.cast(x, dtype) @ tf.cast(kernel, dtype), tf.float32)


@pytest.mark.parametrize("stored", [tf.float32, tf.bfloat16])
@pytest.mark.parametrize("in_dataset_loop", [False, True])
def test_live_step_keeps_its_range_and_needs_no_scale(stored, in_dataset_loop):
    def trained(wrap):
        kernel = tf.Variable(tf.cast(KERNEL, stored))

        def step(x):
            with tf.GradientTape() as tape:
                loss = 1e-6 * tf.reduce_mean(tf.abs(product(x, kernel, tf.bfloat16)))
            kernel.assign_sub(tape.gradient(loss, kernel))

        def epoch(x):
            for batch in tf.data.Dataset.from_tensors(x):
                step(batch)

        function = wrap(epoch if in_dataset_loop else step)
        function(HUGE)
        return function, tf.cast(kernel, tf.float32).numpy()

    (function, actual), expected = trained(mprewrite.function), trained(tf.function)[1]
    assert error(expected - KERNEL, actual - KERNEL) < 0.1
    assert (function.report.dtype, float(function.loss_scale)) == ("bfloat16", 1)


def test_what_the_user_gives_wins():
    def predict(x):
        return product(x, KERNEL, tf.bfloat16)

    moved = mixed(predict, dtype="float16")
    assert error(X @ KERNEL, moved(X).numpy()) < 0.01 and moved.report.dtype == "float16"
    scaled = mixed(predict, initial_scale=8)
    scaled(X)
    assert (scaled.report.dtype, float(scaled.loss_scale)) == ("bfloat16", 8)


def test_an_input_a_cast_or_a_small_variable_does_not_make_a_model_bfloat16():
    net, gain = Net(), tf.Variable(tf.ones(4, tf.bfloat16))
    predict = mixed(lambda x: tf.cast(net.predict(tf.cast(x, tf.float32)), tf.bfloat16) * gain)
    with pytest.warns(RuntimeWarning, match="stays bfloat16"):
        actual = predict(tf.cast(X, tf.bfloat16))
    assert predict.report.dtype == "float16" and error(net.predict(X).numpy(), np.float32(actual)) < 0.03


def test_a_later_float16_trace_gets_its_scale():
    kernel = tf.Variable(KERNEL)

    @mprewrite.function
    def step(dtype):
        with tf.GradientTape() as tape:
            loss = 1e-6 * tf.reduce_mean(product(X, kernel, dtype))
        kernel.assign_sub(tape.gradient(loss, kernel))

    scales = []
    for dtype in (tf.bfloat16, tf.float32, tf.bfloat16):
        step(dtype)
        scales.append(float(step.loss_scale))
    assert scales == [1, 2**15, 2**15]


@pytest.mark.parametrize(
    ("dtype", "target", "expected"),
    [(tf.bfloat16, "gpu", "bfloat16"), (tf.float16, "any", "float16"), (tf.float16, "cpu", "bfloat16")],
)
def test_graph_in_memory(dtype, target, expected):
    with tf.Graph().as_default() as graph:
        tf.identity(product(tf.compat.v1.placeholder(tf.float32, [None, 8]), KERNEL, dtype), name="y")
    options = Options(outputs=["y"], target=target, verify=False)
    assert mprewrite.rewrite_graph(graph.as_graph_def(), options)[1].dtype == expected


def test_bfloat16_result_is_converted_again_and_fine_tuned(tmp_path):
    model = save_trainer(tmp_path)
    mprewrite.rewrite(model, tmp_path / "first", Options(dtype="bfloat16", verify=False))
    assert mprewrite.rewrite(tmp_path / "first", tmp_path / "second", UNCHECKED).dtype == "bfloat16"
    described = mprewrite.inspect(tmp_path / "second")
    assert set(described.matmuls) == {"bfloat16"} and not described.scales_loss
    loaded = tf.saved_model.load(str(tmp_path / "second"))
    assert error(Net().predict(HUGE).numpy(), loaded.serve(HUGE)["y"].numpy()) < 0.05

    @mprewrite.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(loaded.serve(HUGE)["y"] - Y))
        loaded.w2.assign_sub(0.1 * tape.gradient(loss, loaded.w2))
        return loss

    assert step() > step() and step.report.dtype == "bfloat16"


@pytest.mark.slow
def test_keras_file_is_tuned_in_bfloat16(tmp_path):
    keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, dtype="mixed_bfloat16")]).save(tmp_path / "m.keras")
    report = mprewrite.rewrite(tmp_path / "m.keras", options=Options(dry_run=True, tune=True, xla=False))
    assert report.dtype == "bfloat16" and all("bfloat16" in form.flags for form in report.candidates)
