"""fuse-training on layers: each is replaced with its backward pass, and no update changes beyond rounding."""

import os
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from support.fusing import (
    GAIN,
    LAYERS,
    OFFSET,
    RESPELLING_ALONE,
    Block,
    assert_updates_agree,
    fused,
    respelled,
    respelled_block,
    respelled_keras,
)
from support.graphs import all_nodes, error, normal, v1
from support.idioms import SHAPE, Speller
from support.live import assert_trace_fits_a_gpu, mixed, values
from support.saved import convert, meta_graph
from support.trainers import NO_CASTS, X, Y, assert_skips, assert_trains_alike, opened, save_v1_trainer, trained

SEEDS = range(int(os.environ.get("MPREWRITE_SPELLINGS", 4)))
SPELLINGS = [(kind, i) for kind, spellings in LAYERS.items() for i in range(len(spellings))]
layers = keras.layers


def layer_norm(x, gain, offset, spread=lambda variance: variance):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(spread(variance) + 1e-3) * gain + offset


def batch_norm(x, gain, offset):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, list(range(len(x.shape) - 1))), offset, gain, 1e-3)


@pytest.mark.sweep(quick=12)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "number"), SPELLINGS)
def test_every_spelling_is_replaced_and_trains_as_before(kind, number, seed):
    def make_layer():
        layer = partial(LAYERS[kind][number], Speller(seed, drops_axes=False))
        return (lambda x, *weights: x + layer(x, *weights)) if seed % 2 else layer

    assert respelled_block(make_layer, free_axes=seed % 3) == {kind: 1}


@pytest.mark.sweep(quick=4)
@pytest.mark.parametrize(
    ("shape", "settings", "signature"),
    [
        ((6, 8), {}, None),
        ((6, 5, 8), {"scale": False}, (None, None, 8)),
        ((6, 5, 4, 8), {"center": False}, (None, 5, 4, 8)),
        ((6, 5, 4, 8), {"axis": 1}, None),
        ((6, 5, 8), {"axis": 1}, (None, 5, 8)),
        ((6, 5, 4, 8), {"axis": 2, "momentum": 0.5}, None),
        ((6, 5, 4, 3, 8), {"axis": 2}, (None, None, 4, None, 8)),
        ((6, 5, 4, 3, 8), {"center": False, "scale": False, "epsilon": 0.1}, None),
        ((2, 8), {"momentum": 0.1}, (None, 8)),
        ((1, 8), {"momentum": 0.1}, (None, 8)),
    ],
)
def test_keras_batch_norm_of_any_rank_and_axis_keeps_its_moving_statistics(shape, settings, signature):
    counts = respelled_keras(
        keras, lambda: [layers.BatchNormalization(**settings), layers.ReLU()], shape, signature=signature
    )
    assert counts["batch norm"] == 1


@pytest.mark.sweep(quick=3)
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("layer norm", layers.LayerNormalization),
        ("layer norm", lambda: layers.LayerNormalization(axis=[1, 2])),
        ("layer norm", lambda: layers.LayerNormalization(axis=1, center=False)),
        ("layer norm", lambda: layers.GroupNormalization(2)),
        ("layer norm", lambda: layers.GroupNormalization(-1)),
        ("RMS norm", layers.RMSNormalization),
        ("GELU", lambda: layers.Activation("gelu")),
        ("GELU", lambda: layers.Activation(partial(keras.activations.gelu, approximate=True))),
        ("swish", lambda: layers.Activation("silu")),
    ],
)
def test_keras_layers(kind, make):
    assert respelled_keras(keras, lambda: [make()], (6, 5, 8), signature=(None, 5, 8))[kind] == 1


def test_batch_renormalization_trains_as_before():
    assert respelled_keras(keras, lambda: [layers.BatchNormalization(renorm=True)], (6, 5, 8))["SGD update"]


def test_a_layer_that_is_used_twice_is_replaced_twice():
    def twice(x, *weights):
        return layer_norm(x, *weights) + layer_norm(tf.tanh(x), *weights) * batch_norm(x, *weights)

    assert respelled_block(lambda: twice) == {"layer norm": 2, "batch norm": 1}


@pytest.mark.parametrize("free_axes", [0, 1])
def test_two_norms_whose_outputs_are_added(free_axes):
    def shortcut(x, gain, offset):
        return batch_norm(x, gain, offset) + batch_norm(tf.tanh(x), offset, gain)

    assert respelled_block(lambda: shortcut, free_axes) == {"batch norm": 2}


def test_each_of_two_tapes_gets_its_own_backward_pass():
    class TwoLosses(Block):
        def step(self, x):
            with tf.GradientTape(persistent=True) as tape:
                y = self.layer(x @ self.first, self.gain, self.offset) @ self.last
                losses = tf.reduce_mean(tf.square(y - x)), tf.reduce_mean(tf.sin(y))
            for weight, *parts in zip(
                self.weights, *(tape.gradient(each, self.weights) for each in losses), strict=True
            ):
                weight.assign_sub(parts[0] + 0.5 * parts[1])

    assert respelled_block(lambda: batch_norm, block=TwoLosses) == {"batch norm": 1}


@pytest.mark.parametrize("depth", [1, 2])
def test_a_layer_within_a_function_that_the_tape_records(depth):
    def make_layer():
        inner = tf.function(lambda x, *weights: tf.nn.gelu(batch_norm(x, *weights)))
        return inner if depth == 1 else tf.function(lambda *operands: 2 * inner(*operands))

    assert respelled_block(make_layer, free_axes=1) == {"batch norm": 1, "GELU": 1}


def test_fine_tuning_a_loaded_model_whose_statistics_move(tmp_path):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dense(8, "gelu"), layers.LayerNormalization()]
    root, model = tf.Module(), keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(4)])
    root.weights = [weight.value for weight in model.weights]
    root.call = tf.function(lambda x: model(x, training=True), [tf.TensorSpec([None, 8])])
    tf.saved_model.save(root, str(tmp_path))

    def make():
        loaded, optimizer = tf.saved_model.load(str(tmp_path)), keras.optimizers.SGD(0.1, 0.5)
        trained = [weight for weight in loaded.weights if weight.trainable]

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(loaded.call(x) + loaded.call(2 * x) - y))
            optimizer.apply(tape.gradient(loss, trained), trained)

        return step, list(loaded.weights)

    assert respelled(make, X, Y, steps=3) == {"batch norm": 2, "GELU": 2, "layer norm": 2, "momentum update": 10}


@pytest.mark.parametrize("offset", [0, 3000])
def test_under_xla_a_batch_norm_trains_as_before_even_on_raw_inputs(offset):
    x = offset + normal(16, 8)

    def make():
        keras.utils.set_random_seed(0)
        norms = [layers.BatchNormalization(momentum=0.5) for _ in range(2)]
        model = keras.Sequential([keras.Input((8,)), norms[0], layers.Dense(8, "silu"), norms[1], layers.Dense(4)])
        model.compile(keras.optimizers.RMSprop(0.01, momentum=0.5, epsilon=1e-3), "mse")
        model.optimizer.build(model.trainable_weights)
        return lambda x: model.train_step((x, Y)), model.weights

    assert respelled(make, x, jit_compile=True, tolerance=3e-3)["batch norm"] == 2


def with_gradient(change):
    return tf.custom_gradient(lambda x: (tf.identity(x), change))


def shows_its_squares(x, gain, offset):
    squares = tf.square(x)
    return x * tf.math.rsqrt(tf.reduce_mean(squares, -1, True) + 1e-3) * gain + tf.tanh(squares)


def with_penalty_on_its_variance(x, gain, offset):
    mean, variance = tf.nn.moments(x, [0, 1, 2])
    return tf.nn.batch_normalization(x, mean, variance, offset, gain, 1e-3) * tf.cos(variance)[::-1]


LOOK_ALIKES = {
    "variance without gradient": partial(layer_norm, spread=tf.stop_gradient),
    "clipped variance": partial(layer_norm, spread=lambda variance: tf.minimum(variance, 0.9)),
    "clipped inner gradient": partial(layer_norm, spread=with_gradient(lambda g: tf.clip_by_value(g, -1e-4, 1e-4))),
    "gate without gradient": lambda x, *_: x * tf.stop_gradient(tf.sigmoid(x)),
    "gate with another reader": lambda x, *_: x * (gate := tf.sigmoid(x)) + tf.cos(gate),
    "squares with another reader": shows_its_squares,
    "statistic in the loss": with_penalty_on_its_variance,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays(name):
    assert not respelled_block(lambda: LOOK_ALIKES[name])


def test_a_weak_term_beside_a_layers_own_gradients_is_kept():
    """The loss's own gradient is tiny here, so the terms that samples would hardly show decide the update."""

    class Penalized(Block):
        def loss(self, x):
            hidden, gain = 1e5 * (x @ self.first), tf.identity(self.gain)
            y = (layer_norm(hidden, gain, self.offset) + 1e-5 * hidden) @ self.last
            return 1e-4 * tf.reduce_mean(tf.square(y)) + 1e-5 * tf.reduce_sum(gain**2) + 1e-16 * tf.nn.l2_loss(hidden)

    assert respelled_block(lambda: None, block=Penalized) == {"layer norm": 1}


def test_a_reader_of_the_variance_with_epsilon_still_gets_that():
    class Watched(Block):
        def __init__(self, layer):
            super().__init__(layer)
            self.weights.append(tf.Variable(0.0))

        def loss(self, x):
            mean, variance = tf.nn.moments(hidden := 1e-3 * (x @ self.first), [-1], keepdims=True)
            factor = tf.math.rsqrt(variance + 1e-6)
            self.weights[-1].assign(1e-3 * tf.reduce_max(factor))
            return tf.reduce_mean(tf.square(((hidden - mean) * factor) @ self.last - x))

    assert respelled_block(lambda: None, block=Watched) == {"layer norm": 1}


@pytest.mark.parametrize("layer", [batch_norm, layer_norm])
def test_a_step_may_return_its_gradients(layer):
    def step(block, x):
        with tf.GradientTape() as tape:
            loss = block.loss(x)
        gradients = tape.gradient(loss, block.weights)
        for weight, gradient in zip(block.weights, gradients, strict=True):
            weight.assign_sub(0.1 * gradient)
        return gradients

    ours, x = mixed(partial(step, Block(layer)), initial_scale=256), normal(*SHAPE)
    for expected, actual in zip(step(Block(layer), x), ours(x), strict=True):
        assert error(expected, actual) < 0.01
    assert sum(fused(ours.report).values()) == 5


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_a_step_under_a_keras_policy_is_fused_too(policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        optimizer = partial(keras.optimizers.SGD, 0.1, 0.5, loss_scale_factor=256.0)
        counts = respelled_keras(
            keras, lambda: [layers.BatchNormalization()], (64, 8), optimizer, options={}, tolerance=0.05
        )
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert counts == {"batch norm": 1, "momentum update": 6}


def test_a_named_train_op_keeps_the_moving_average_that_is_grouped_with_it(tmp_path):
    def build(x, y):
        w1, w2 = (v1.get_variable(f"w{n}", initializer=normal(8, n, scale=0.4), use_resource=False) for n in (8, 4))
        average = v1.get_variable("average", initializer=tf.zeros(8), trainable=False, use_resource=False)
        mean, variance = tf.nn.moments(hidden := x @ w1, [0])
        loss = tf.reduce_mean(tf.square(tf.nn.batch_normalization(hidden, mean, variance, None, None, 1e-3) @ w2 - y))
        return loss, [
            v1.train.GradientDescentOptimizer(0.1).minimize(loss),
            v1.assign_sub(average, 0.1 * (average - mean)),
        ]

    original = save_v1_trainer(tmp_path, build)
    result, report = convert(original, outputs=["train", "loss:0"], loss_scale=256)
    assert fused(report) == {"batch norm": 1}
    assert_trains_alike(original, result)


def test_a_custom_gradient_around_a_layer_still_applies():
    def clipped(x, *weights):
        return layer_norm(with_gradient(lambda g: tf.maximum(g, 0))(x), *weights)

    assert respelled_block(lambda: clipped) == {"layer norm": 1}


@pytest.mark.parametrize("layer", [layer_norm, lambda x, *_: tf.nn.gelu(x)])
def test_a_layer_under_a_second_derivative_stays(layer):
    class Penalized(Block):
        def loss(self, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                score = tf.reduce_sum(tf.sin(self.layer(x @ self.first, self.gain, self.offset) @ self.last))
            return 0.1 * tf.reduce_mean(tf.square(tape.gradient(score, x)))

    assert not respelled_block(lambda: layer, block=Penalized)


def test_a_layer_that_a_pattern_selects_stays():
    def named(*operands):
        with tf.name_scope("mine"):
            return layer_norm(*operands)

    assert not respelled_block(lambda: named, options={**RESPELLING_ALONE, "keep_float32": ["mine/*"]})


def test_skipped_by_name_a_scaled_step_trains_bit_for_bit():
    blocks, x = [Block(batch_norm), Block(batch_norm)], normal(*SHAPE)
    tf.function(blocks[0].step)(x)
    (step := mixed(blocks[1].step, **NO_CASTS))(x)
    assert not fused(step.report)
    for expected, actual in zip(*(values(block.weights) for block in blocks), strict=True):
        np.testing.assert_array_equal(expected, actual)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("kind", "number"), SPELLINGS)
def test_in_half_each_layer_trains_alike_even_on_large_activations(kind, number, dtype):
    def make_layer():
        layer = partial(LAYERS[kind][number], Speller())
        sizes = np.where(np.arange(SHAPE[-1]) < 2, 400, 1).astype(np.float32)
        return lambda x, *weights: layer(x * sizes, *weights) / (1 if "norm" in kind else sizes)

    options = {"dtype": dtype, "loss_scale": 8}
    tolerance = 0.02 if dtype == "float16" else 0.15
    assert respelled_block(make_layer, options=options, tolerance=tolerance, steps=1) == {kind: 1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"dtype": "bfloat16"}, "float32"), ({"dtype": "bfloat16", "target": "gpu"}, "bfloat16"), ({}, "float16")],
)
def test_only_a_cpu_keeps_its_slow_bfloat16_ops_in_float32(options, expected):
    step = mixed(Block(lambda x, *_: tf.nn.gelu(x)).step, **options)
    step(normal(*SHAPE))
    assert {each.dtype for each in step.report.decisions if each.op in ("Erf", "Exp")} == {expected}


def test_attention_is_half_in_training_and_its_gradients_take_no_idle_sum():
    def attention(x, *_):
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 24) @ x

    assert not respelled_block(lambda: attention, options={"loss_scale": 256}, tolerance=0.01)
    (step := mixed(Block(attention).step))(normal(*SHAPE))
    assert [each.dtype for each in step.report.decisions if each.op == "Softmax"] == ["float16"]
    (plain := mixed(Block(attention).step, skip=["fuse-training"]))(normal(*SHAPE))
    ours, before = (sum(each.op == "Sum" for each in function.report.decisions) for function in (step, plain))
    assert before - ours == 2  # One for the input of each dense layer.


def test_a_sum_stays_where_a_size_may_turn_out_to_be_one():
    class Broadcasting(Block):
        def step(self, x, shift):
            self.layer = lambda hidden, *_: hidden * (shift @ self.last)
            return super().step(x)

    def make():
        block = Broadcasting(None)
        return block.step, block.weights

    spec = tf.TensorSpec([None, *SHAPE[1:]])
    assert not respelled(make, normal(*SHAPE), normal(1, *SHAPE[1:], seed=1), signature=[spec, spec], steps=1)


def test_the_fused_step_fits_a_gpu_and_its_norm_is_half():
    step, x = mixed(Block(batch_norm).step), normal(*SHAPE)
    assert_trace_fits_a_gpu(step, x)
    nodes = all_nodes(step.get_concrete_function(x).graph.as_graph_def())
    assert [tf.as_dtype(node.attr["T"].type) for node in nodes if "FusedBatchNorm" in node.op] == [tf.float16] * 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("norm", [layers.BatchNormalization, layers.LayerNormalization])
@pytest.mark.parametrize("shape", [(32, 8), (4, 4, 2, 8)])
def test_a_norm_of_raw_inputs_does_not_round_their_offset(shape, norm, dtype):
    x, losses = 2000 + normal(*shape), []
    for wrap in (tf.function, partial(mixed, dtype=dtype)):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(shape[1:]), norm(), layers.Dense(8)])
        model.compile("sgd", "mse")
        losses.append(
            wrap(lambda x, model=model: model.train_step((x, model(x, training=True) * 0 + x - 2000)))(x)["loss"]
        )
        losses.append(model(x, training=True))
    assert abs(losses[2] / losses[0] - 1) < 0.005
    assert error(losses[1], losses[3]) < 0.01


def test_a_saved_step_is_respelled_and_verified(tmp_path):
    keras.utils.set_random_seed(0)
    root = tf.Module()
    hidden = [
        layers.Dense(8, "gelu"),
        layers.BatchNormalization(),
        layers.Activation("silu"),
        layers.Dense(8),
        layers.LayerNormalization(),
    ]
    root.model = model = keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    root.optimizer = model.optimizer
    root.optimizer.build(model.trainable_weights)
    root.totals = list(model.metrics_variables)
    specs = [tf.TensorSpec([None, 8], name="x"), tf.TensorSpec([None, 4], name="y")]
    root.train = tf.function(lambda x, y: model.train_step((x, y)), specs)
    tf.saved_model.save(root, str(tmp_path / "model"), {"train": root.train})
    result, report = convert(tmp_path / "model", verify=True, initial_scale=256)
    assert fused(report) == {"GELU": 1, "batch norm": 1, "swish": 1, "layer norm": 1, "momentum update": 10}
    assert "FusedBatchNormGradV3" in {node.op for node in all_nodes(meta_graph(result).graph_def)}
    assert report.verdict == "probed" and report.errors
    assert_trains_alike(tmp_path / "model", result)


def v1_network(x, y, resource):
    with v1.variable_scope("", use_resource=resource):
        w1, w2 = (v1.get_variable(f"w{n}", initializer=normal(8, n, scale=0.4)) for n in (8, 4))
        gains, offsets = (
            [v1.get_variable(f"{name}{i}", initializer=array[:8]) for i in range(2)]
            for name, array in (("gain", GAIN), ("offset", OFFSET))
        )
    hidden = batch_norm(x @ w1, gains[0], offsets[0])
    hidden = 0.5 * hidden * (1 + tf.tanh(0.7978845608 * (hidden + 0.044715 * tf.pow(hidden, 3))))
    loss = tf.reduce_mean(tf.square(layer_norm(hidden, gains[1], offsets[1]) @ w2 - y))
    return loss, v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)


@pytest.mark.parametrize("resource", [False, True])
def test_a_tf1_graph_is_respelled_and_its_old_names_keep_their_meaning(tmp_path, resource):
    original = save_v1_trainer(tmp_path, partial(v1_network, resource=resource))
    exact, report = convert(original, **RESPELLING_ALONE, loss_scale=1024)
    assert fused(report) == {"batch norm": 1, "GELU": 1, "layer norm": 1}
    states = trained(original, 0)[1], trained(original)[1], trained(exact)[1]
    assert_updates_agree(*([state[name] for name in states[0]] for state in states))
    result, _ = convert(original, loss_scale=1024)
    assert_trains_alike(original, result)
    assert_skips(result)
    names = ["batchnorm/Rsqrt:0", "gradients/batchnorm/mul_1_grad/Mul:0", "gradients/AddN:0"]
    with opened(original) as before, opened(result) as after:
        for name in names:
            assert error(before.step(fetch=name, target="loss"), after.step(fetch=name, target="loss")) < 0.02, name
