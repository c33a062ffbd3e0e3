"""`mprewrite.function` takes the keywords of `tf.function`."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from support.live import assert_moved_alike, assert_trained, compiled, dense
from support.trainers import POISON, Net, X, Y, plain_step

pytestmark = pytest.mark.filterwarnings("error:mprewrite")
SPECS = [tf.TensorSpec([None, 8]), tf.TensorSpec([None, 4])]
OPTIONS = mprewrite.Options(initial_scale=1024)


class Trainer(Net):
    @mprewrite.function(options=OPTIONS, input_signature=SPECS, jit_compile=True)
    def step(self, x, y):
        return plain_step(self, x, y)


def test_compiled_method_trains_skips_and_is_saved(tmp_path):
    net = Trainer()
    for y in (Y, POISON, Y):
        net.step(X, y)
    program = net.step.experimental_get_compiler_ir(X, Y)("hlo")
    assert "is-finite" in program and any("f16[" in line and " dot(" in line for line in program.splitlines())
    twin = copy.deepcopy(net)
    assert twin.step.get_concrete_function().function_def.attr["_XlaMustCompile"].b
    tf.saved_model.save(net, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.weights = [loaded.w1, loaded.b1, loaded.w2]
    for each in (net, twin, loaded):
        each.step(X, Y)
        assert_trained(each)
        assert (float(each.step.loss_scale), int(each.step.skipped_steps)) == (512, 1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_jit_compile_refuses_python_ops(is_compiled):
    step = mprewrite.function(lambda x: tf.py_function(abs, [x], tf.float32), jit_compile=is_compiled)
    if is_compiled:
        with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
            step(X)
    else:
        np.testing.assert_array_equal(step(X), abs(X))


@pytest.mark.parametrize(
    "keywords", [{}, {"input_signature": SPECS[:1]}, {"reduce_retracing": True}, {"experimental_relax_shapes": True}]
)
def test_it_traces_as_often_as_tf_function(keywords):
    def traces(wrap):
        shapes, net = [], Net()
        predict = wrap(**keywords)(lambda x: shapes.append(x.shape.as_list()) or net.predict(x))
        for rows in range(1, 5):
            np.testing.assert_allclose(predict(tf.constant(X[:rows])), net.predict(X[:rows]), atol=0.01)
        return shapes

    assert traces(mprewrite.function) == traces(tf.function)


def test_input_signature_converts_and_refuses_arguments():
    predict = mprewrite.function(func=Net().predict, input_signature=SPECS[:1])
    np.testing.assert_array_equal(predict(X.tolist()), predict(X))
    with pytest.raises(TypeError):
        predict(Y)


def test_autograph_can_be_turned_off():
    def magnitude(x):
        return x if x > 0 else -x

    assert float(mprewrite.function(magnitude)(tf.constant(-2.0))) == 2
    with pytest.raises(TypeError, match="symbolic"):
        mprewrite.function(magnitude, autograph=False)(tf.constant(-2.0))


def test_attributes_reach_the_mixed_trace():
    product = mprewrite.function(tf.matmul, experimental_implements="net", experimental_attributes={"_noinline": True})
    attributes = product.get_concrete_function(tf.constant(X.T), tf.constant(Y)).function_def.attr
    assert attributes["_implements"].s == b"net" and attributes["_noinline"].b


def test_wrong_keywords_are_refused_at_once():
    with pytest.raises(mprewrite.UsageError, match=r"no keyword dtype.*Options"):
        mprewrite.function(abs, dtype="bfloat16")


def test_compiled_step_has_no_gradient():
    net = Trainer()
    with tf.GradientTape() as tape:
        loss = net.step(X, Y)
    assert np.isnan(tape.gradient(loss, net.w1)).all()
    assert_trained(net, steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"jit_compile": True}, {"reduce_retracing": True, "autograph": False}])
def test_fit_takes_a_step_with_keywords(keywords):
    reference, model = compiled(keras, dense), compiled(keras, dense)
    start, model.train_step = model.get_weights(), mprewrite.function(model.train_step, OPTIONS, **keywords)
    for each in (reference, model):
        each.fit(X, Y, 6, 2, verbose=0, shuffle=False)
    assert_moved_alike(start, reference.get_weights(), model.get_weights())


@pytest.mark.slow
def test_compiled_step_creates_its_variables_and_trains_half_ones():
    def trained(dtype, wrap):
        weight, optimizer = tf.Variable(tf.ones((8, 4), dtype)), keras.optimizers.Adam(1e-4)

        @wrap(jit_compile=True)
        def step():
            with tf.GradientTape() as tape:
                loss = 1e-3 * tf.reduce_mean(tf.square(X @ tf.cast(weight, tf.float32) - Y))
            optimizer.apply([tape.gradient(loss, weight)], [weight])

        for _ in range(50):
            step()
        return weight.numpy()

    np.testing.assert_allclose(trained(tf.float16, mprewrite.function), trained(tf.float32, tf.function), atol=6e-4)
