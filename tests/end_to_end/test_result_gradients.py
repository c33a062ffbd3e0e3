"""A gradient through a float16 serving result is right, or raises with the cure. Frozen use keeps working."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from support.blocks import SHAPE, chain, save_v1, save_v2
from support.graphs import error, normal, v1
from support.saved import convert, digest, loaded_session, save_module, serve_object

X, IDS = tf.constant(normal(256, 8)), tf.constant(np.arange(256) % 50, tf.int32)
FIRST, SECOND = normal(8, 16, scale=0.3), normal(16, 32, seed=1, scale=0.3)
CURE = r"mprewrite\.function"
pytestmark = pytest.mark.filterwarnings("ignore:mprewrite.function")


def two_layers(m, x):
    return tf.nn.softmax(tf.tanh(x @ m.first) @ m.second)


def looped(m, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.tanh(h @ m.first)[:, :8]), (0, x))[1] @ m.first


def clipped(m, x):
    clip = tf.custom_gradient(lambda h: (tf.identity(h), lambda gradient: tf.clip_by_value(gradient, -1e-3, 1e-3)))
    return clip(tf.tanh(x @ m.first)) @ m.second


def vanishing(m, x):
    for _ in range(14):
        x = tf.sigmoid(x @ m.first)[:, :8]
    return x


def loaded_pair(folder, function, x=X, **options):
    model = save_module(folder, function, x.numpy(), first=FIRST, second=SECOND, table=normal(50, 8))
    out, report = convert(model, **options)
    assert report.half_matmuls
    return tf.saved_model.load(str(model)), tf.saved_model.load(str(out))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return loaded_pair(tmp_path_factory.mktemp("pair"), two_layers)


def gradient(model, of, factor=1.0, x=X, persistent=False):
    """Return the gradient of a small loss with respect to the input, or to the variable of this name."""
    with tf.GradientTape(persistent) as tape:
        if of == "x":
            tape.watch(x)
        loss = factor * tf.reduce_mean(model.serve(x)["y"][:, 1] ** 2)
    return tf.cast(tf.convert_to_tensor(tape.gradient(loss, x if of == "x" else getattr(model, of))), tf.float32)


@pytest.mark.parametrize("factor", [1e-12, 1.0, 1e9])
def test_an_inputs_gradient_is_right_whatever_its_size(pair, factor):
    expected, actual = (tf.function(gradient)(model, "x", factor).numpy() for model in pair)
    assert error(expected, actual) < 0.01


@pytest.mark.sweep(quick=3)
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("of", ["x", "first", "second"])
def test_gradients_that_would_underflow_on_their_way_are_right(pair, of, persistent):
    assert error(*(gradient(model, of, 0.1, persistent=persistent).numpy() for model in pair)) < 0.01


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_gradient_that_a_half_variable_cannot_hold_raises(pair, wrap):
    with pytest.raises(tf.errors.InvalidArgumentError, match=CURE):
        wrap(gradient)(pair[1], "first", 1e-6)


def test_a_gradient_that_vanishes_inside_raises(tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError, match=CURE):
        gradient(loaded_pair(tmp_path, vanishing)[1], "x")


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("function", [looped, clipped])
def test_a_gradient_that_cannot_be_scaled_is_right_or_raises(tmp_path, function):
    original, result = loaded_pair(tmp_path, function)
    assert error(gradient(original, "first", 10).numpy(), gradient(result, "first", 10).numpy()) < 0.01
    for factor in (1e-4, 1e6):
        with pytest.raises(tf.errors.InvalidArgumentError, match=CURE):
            gradient(result, "first", factor)


@pytest.mark.slow
def test_a_compiled_results_gradient_is_right_or_not_a_number(tmp_path):
    model = save_module(tmp_path, two_layers, X.numpy(), jit=True, first=FIRST, second=SECOND)
    original, result = (tf.saved_model.load(str(folder)) for folder in (model, convert(model)[0]))
    assert error(gradient(original, "first", 0.1).numpy(), gradient(result, "first", 0.1).numpy()) < 0.01
    assert np.isnan(gradient(result, "first", 1e-6)).all()


@pytest.mark.slow
@pytest.mark.parametrize("read", [lambda table: table, tf.convert_to_tensor])
def test_sparse_gradients_survive_saving_again(tmp_path, read):
    def function(m, x):
        return tf.gather(two_layers(m, tf.gather(read(m.table), x)), [3, 1, 4])

    original, result = loaded_pair(tmp_path, function, IDS)
    tf.saved_model.save(result, str(tmp_path / "again"), result.signatures)
    for model in (result, tf.saved_model.load(str(tmp_path / "again"))):
        assert error(gradient(original, "table", x=IDS).numpy(), gradient(model, "table", x=IDS).numpy()) < 0.01


def test_a_second_derivative_raises(pair):
    with pytest.raises(tf.errors.InvalidArgumentError, match="no second derivative"):
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(gradient(pair[1], "x", 1e4) ** 2)
        tape.gradient(penalty, pair[1].first)


@pytest.mark.parametrize(
    ("wrap", "factor"),
    [(lambda f: f, 1.0), (tf.function, 1e-12), (tf.function(jit_compile=True), 1e-12), (mprewrite.function, 1.0)],
)
def test_a_frozen_result_feeds_a_new_head(pair, wrap, factor):
    def step(model, head):
        with tf.GradientTape() as tape:
            loss = factor * tf.reduce_mean((model.serve(X)["y"] @ head - 1) ** 2)
        head.assign(tape.gradient(loss, head))

    expected, actual = tf.Variable(normal(32, 1)), tf.Variable(normal(32, 1))
    step(pair[0], expected)
    wrap(lambda: step(pair[1], actual))()
    assert error(expected.numpy(), actual.numpy()) < 0.01


def test_a_frozen_result_serves_in_fit(pair):
    x = keras.Input((8,))
    features = keras.layers.Lambda(lambda x: pair[1].serve(x)["y"], (32,))(x)
    model = keras.Model(x, keras.layers.Dense(1)(features))
    model.compile(keras.optimizers.SGD(0.3), "mse")
    losses = model.fit(X, np.ones(256), epochs=2, verbose=0).history["loss"]
    assert losses[1] < 0.2 * losses[0]


@pytest.mark.parametrize("options", [{"weights": "float32"}, {"dtype": "bfloat16"}])
def test_other_results_have_no_guards(tmp_path, options):
    original, result = loaded_pair(tmp_path, two_layers, **options)
    assert error(*(gradient(model, "first", 1e3).numpy() for model in (original, result))) < 0.05
    assert np.isfinite(gradient(result, "first", 1e-9)).all()


def test_guards_come_and_go_with_float16(tmp_path):
    model = save_module(tmp_path, two_layers, X.numpy(), first=FIRST, second=SECOND)
    out, _ = convert(model)
    assert digest(convert(out)[0])["saved_model.pb"] == digest(out)["saved_model.pb"]
    result = tf.saved_model.load(str(out))
    tf.saved_model.save(result, str(tmp_path / "again"), result.signatures)
    back, _ = convert(tmp_path / "again", dtype="float32")
    assert b"gradient_rule" not in (back / "saved_model.pb").read_bytes()
    assert error(*(gradient(tf.saved_model.load(str(each)), "first", 1e-9).numpy() for each in (model, back))) < 0.01


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_v1_result_refuses_gradients_and_serves_frozen(tmp_path, use_resource):
    model, x = save_v1(tmp_path, chain("conv", "factor", "relu", "conv"), use_resource), normal(*SHAPE)
    out, _ = convert(model)
    with loaded_session(out) as (session, meta), pytest.raises(LookupError, match=CURE):
        y = session.graph.get_tensor_by_name(meta.signature_def["serving_default"].outputs["y"].name)
        v1.gradients(y, v1.trainable_variables())
    result, gain = tf.saved_model.load(str(out)), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((gain * result.signatures["serving_default"](x=tf.constant(x))["y"]) ** 2)
    assert tape.gradient(loss, gain).numpy() == pytest.approx(2 * np.mean(serve_object(model, x=x) ** 2), 0.01)
    with loaded_session(convert(out, dtype="float32")[0]) as (session, _):
        assert all(variable.trainable for variable in v1.trainable_variables())


def descend(model, weights, persistent=False):
    with tf.GradientTape(persistent) as tape:
        loss = tf.reduce_mean(model.serve(normal(*SHAPE))["y"] ** 2)
    for weight, change in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(0.3 * change)


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("names", "chosen", "persistent"),
    [
        (("conv", "bias", "relu", "conv"), slice(None), False),
        (("conv", "bias", "relu", "conv"), slice(None), True),
        (("conv", "fused norm", "relu", "conv", "relu", "conv"), slice(-1, None), False),
    ],
)
def test_fine_tuning_weights_that_were_not_folded_trains_the_original(tmp_path, names, chosen, persistent):
    model = save_v2(tmp_path, chain(*names))
    original, result = (tf.saved_model.load(str(folder)) for folder in (model, convert(model)[0]))
    start = original.weights[-1].numpy()
    descend(original, list(original.weights)[chosen])
    options = mprewrite.Options(initial_scale=64)
    mprewrite.function(lambda: descend(result, list(result.weights)[chosen], persistent), options)()
    assert error(original.weights[-1].numpy() - start, result.weights[-1].numpy() - start) < 0.03


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("names", "choose"),
    [
        (("conv", "fused norm", "relu", "conv"), lambda model: list(model.weights)),
        (("conv", "factor"), lambda model: list(model.weights)),
        (("conv", "factor"), lambda model: [model.mprewrite.folded_0]),
    ],
)
def test_fine_tuning_that_needs_a_folded_weight_raises(tmp_path, names, choose):
    result = tf.saved_model.load(str(convert(save_v2(tmp_path, chain(*names)))[0]))
    with pytest.raises(mprewrite.ModelError, match="weights='float32'"):
        mprewrite.function(lambda: descend(result, choose(result)))()


@pytest.mark.slow
def test_fine_tuning_follows_a_plain_tape_through_a_branch(tmp_path):
    def branching(m, x):
        return tf.cond(tf.shape(x)[0] > 2, lambda: tf.tanh(x @ m.first), lambda: x @ m.first) @ m.second

    def step(model):
        model.first.assign_sub(tf.cast(gradient(model, "first"), model.first.dtype))

    original, result = loaded_pair(tmp_path, branching)
    gradient(result, "first")  # It leaves a function behind that shares the branches, and that nothing runs.
    step(original)
    mprewrite.function(lambda: step(result), mprewrite.Options(initial_scale=64))()
    assert error(original.first.numpy() - FIRST, result.first.numpy() - FIRST) < 0.03
