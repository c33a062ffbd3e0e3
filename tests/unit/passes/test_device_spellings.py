"""The simplifications that skip unread work, or suit one device. They run here in float32, so results must be equal."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from support import blocks
from support.blocks import (
    WIDTH,
    Weights,
    layer_norm,
    save_v2,
    served_ops,
    simplified_folder,
    simplified_graph,
    tensordot,
)
from support.graphs import all_nodes, error, normal, run, v1, v1_graph
from support.saved import meta_graph, serve_object, serve_session, stored

TOKENS, IMAGES = normal(3, 5, WIDTH), normal(2, 7, 6, WIDTH)


def simplified(network, x, target, free_axes=1):
    """Return the ops that the result runs, and the result, once every old name is seen to keep its value."""
    with v1_graph() as graph:
        given = v1.placeholder(tf.float32, (*[None] * free_axes, *x.shape[free_axes:]), "x")
        tf.identity(network(given, Weights()), name="y")
    before = graph.as_graph_def()
    after = simplified_graph(before, target)
    names = [op.outputs[0].name for op in graph.get_operations() if op.outputs and op.outputs[0].dtype == tf.float32]
    for name, expected, actual in zip(names, run(before, names, x=x), run(after, names, x=x), strict=True):
        assert expected.shape == actual.shape, name
        assert error(expected, actual) < 1e-4, name
    return served_ops(after), v1.graph_util.extract_sub_graph(after, ["y"])


def rows_multiplied(graph, x):
    """Return how many positions each matmul or convolution computes, in the order in which they run."""
    names = [f"{node.name}:0" for node in graph.node if "MatMul" in node.op or node.op == "Conv2D"]
    return sorted(array.size // array.shape[-1] for array in run(graph, names, x=x))


def feed_forward(x, w):
    hidden = tf.nn.gelu(tensordot(x, w) + w.vector())
    return layer_norm(x + tf.matmul(hidden, w.kernel(WIDTH, WIDTH)), w)


@pytest.mark.parametrize("free_axes", [1, 2])
@pytest.mark.parametrize("pick", [np.s_[:, 0], np.s_[:, -1, :], np.s_[:, :1], np.s_[:, -1:, 2:]], ids=str)
def test_layers_compute_only_the_token_that_is_read(pick, free_axes):
    _, graph = simplified(lambda x, w: feed_forward(x + w.vector(1, WIDTH), w)[pick], TOKENS, "any", free_axes)
    assert rows_multiplied(graph, TOKENS) == [3, 3]


def read_twice(x, w):
    y = feed_forward(x, w)
    return y[:, 0] + tf.reduce_mean(y, 1)


def shape_is_read(x, w):
    y = feed_forward(x, w)
    return y[:, 0] * tf.cast(tf.shape(y)[1], tf.float32)


def regrouped(x, w):
    return tf.reshape(tf.matmul(tf.reshape(x, [-1, WIDTH]), w.kernel(WIDTH, WIDTH)), [5, -1, WIDTH])[:, 0]


@pytest.mark.parametrize(
    "network",
    [
        read_twice,
        shape_is_read,
        regrouped,
        lambda x, w: feed_forward(x, w)[:, 2],
        lambda x, w: feed_forward(x, w)[:, :2],
        lambda x, w: feed_forward(x, w)[:, ::-1][:, 0],
        lambda x, w: feed_forward(x, w)[:, :, 0],
        lambda x, w: layer_norm(tensordot(x, w), w, axes=(1,))[:, 0],
    ],
)
def test_tokens_that_count_are_still_computed(network):
    assert set(rows_multiplied(simplified(network, TOKENS, "any", 2)[1], TOKENS)) == {15}


def convolution(x, w, window=1, stride=1, padding="SAME"):
    return tf.nn.bias_add(tf.nn.conv2d(x, w.kernel(window, window, WIDTH, WIDTH), stride, padding), w.vector())


def residual(x, w, window=3):
    return tf.nn.relu(convolution(tf.nn.relu(convolution(x, w, window)), w) + x)


@pytest.mark.parametrize("free_axes", [1, 3])
@pytest.mark.parametrize("window", [2, 3])
def test_a_stride_moves_ahead_of_the_pixels_that_it_skips(window, free_axes):
    def network(x, w):
        y = residual(x, w, window)
        return convolution(y, w, stride=2) + convolution(y, w, stride=2, padding="VALID")

    assert rows_multiplied(simplified(network, IMAGES, "cpu", free_axes)[1], IMAGES) == [2 * 4 * 3] * 4


@pytest.mark.parametrize(
    "reader",
    [
        lambda y, w: convolution(y, w, window=3, stride=2),
        lambda y, w: convolution(y, w, stride=2) + tf.nn.max_pool2d(y, 2, 2, "SAME"),
        lambda y, w: convolution(y, w, stride=2)[:, :1, :1] + convolution(y, w, stride=3)[:, :1, :1],
    ],
)
def test_pixels_that_count_are_still_computed(reader):
    assert rows_multiplied(simplified(lambda x, w: reader(residual(x, w), w), IMAGES, "cpu")[1], IMAGES)[-2:] == [
        84,
        84,
    ]


def downsampling(x, w):
    padded = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    return convolution(padded, w, 3, 2, "VALID") + tf.nn.avg_pool2d(x, 2, 2, "SAME")


def excited(x, w):
    gate = tf.reshape(tf.reduce_mean(x, [1, 2]), [tf.shape(x)[0], 1, 1, WIDTH])
    return convolution(x * tf.sigmoid(gate), w) + x


@pytest.mark.parametrize("network", [residual, downsampling, excited])
def test_a_residual_sum_of_equal_shapes_becomes_add_n_for_a_cpu_alone(network):
    assert simplified(network, IMAGES, "cpu", 3)[0]["AddN"] == 1
    assert simplified(network, IMAGES, "any", 3)[0]["AddN"] == 0


@pytest.mark.parametrize(
    "network",
    [
        lambda x, w: convolution(x, w) + tf.reduce_mean(x, [1, 2], keepdims=True),
        lambda x, w: convolution(x, w) + tf.nn.relu(x[: tf.shape(x)[0] - 1]),
        lambda x, w: convolution(x[:, :3, :3], w, 3, padding="VALID") + x[:, :3, :3],
    ],
)
def test_a_sum_that_may_broadcast_stays(network):
    assert simplified(network, IMAGES, "cpu", 3)[0]["AddN"] == 0


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(("x", "free_axes"), [(TOKENS, 2), (IMAGES, 1), (TOKENS[0], 0)])
def test_a_layer_norm_becomes_one_batch_norm(target, x, free_axes):
    ops, _ = simplified(lambda x, w: layer_norm(x + 3, w) * tf.sigmoid(x) + x, x, target, free_axes)
    assert (ops["FusedBatchNormV3"], ops["Mean"]) == (1, 0)


@pytest.mark.parametrize(
    ("target", "network"),
    [
        ("any", layer_norm),
        ("cpu", lambda x, w: layer_norm(x, w, (1, 2))),
        ("cpu", blocks.rms_norm),
        ("gpu", lambda x, w: layer_norm(convolution(x, w), w)),
    ],
)
def test_other_norms_stay_arithmetic(target, network):
    assert simplified(network, IMAGES, target)[0]["FusedBatchNormV3"] == 0


def attention(project):
    def network(x, w):
        query, key, value = (tf.transpose(project(x, w), [0, 2, 1, 3]) for _ in range(3))
        return tf.matmul(tf.nn.softmax(tf.matmul(query * 0.5, key, transpose_b=True)), value)

    return network


def split(y, x):
    return tf.reshape(y, [tf.shape(x)[0], -1, 2, WIDTH // 2])


PROJECTIONS = {
    "tensordot": lambda x, w: split(tensordot(x, w) + w.vector(), x),
    "batched, without a bias": lambda x, w: split(tf.matmul(x, w.kernel(WIDTH, WIDTH)), x),
    "flipped": lambda x, w: split(tf.matmul(x, w.kernel(WIDTH, WIDTH), transpose_b=True), x),
    "einsum": lambda x, w: tf.einsum("abc,cde->abde", x, w.kernel(WIDTH, 2, WIDTH // 2)) + w.vector(2, WIDTH // 2),
}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_projections_of_one_input_become_one_matmul_and_are_stored_once(tmp_path, name):
    model = save_v2(tmp_path, attention(PROJECTIONS[name]), TOKENS.shape)
    out = simplified_folder(model, "gpu")
    ops = served_ops(meta_graph(out).graph_def)
    assert (ops["BatchMatMulV2"], ops["MatMul"] + ops["Einsum"], ops["Transpose"]) == (3, 0, 1)
    assert sum(array.shape == (3, WIDTH, WIDTH) for array in stored(out).values()) == 1
    for serve in (serve_object, serve_session):
        assert error(serve_object(model, x=TOKENS), serve(out, x=TOKENS)) < 1e-4


def shared_kernel(x, w):
    kernels = [w.kernel(WIDTH, WIDTH) for _ in range(3)]
    first, second, third = (tf.matmul(x, kernel) for kernel in kernels)
    return tf.matmul(first * second * third, kernels[0])


@pytest.mark.parametrize(
    "network",
    [
        shared_kernel,
        lambda x, w: tensordot(x, w) * tensordot(x, w),
        lambda x, w: tensordot(x, w) * tensordot(tf.tanh(x), w) * tensordot(x[:, ::-1], w),
    ],
)
def test_projections_stay_apart_where_joining_gains_nothing_or_would_be_wrong(tmp_path, network):
    model = save_v2(tmp_path, network, TOKENS.shape)
    out = simplified_folder(model, "gpu")
    assert "Unpack" not in {node.op for node in all_nodes(meta_graph(out).graph_def) if node.attr["T"].type == 1}
    assert error(serve_object(model, x=TOKENS), serve_object(out, x=TOKENS)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "gpu"])
@settings(max_examples=25)
@given(names=st.lists(st.sampled_from([*blocks.LAYERS, *blocks.TAILS]), min_size=2, max_size=5))
def test_a_random_network_keeps_its_output_on_every_target(tmp_path_factory, target, names):
    x = normal(*blocks.SHAPE)
    model = save_v2(tmp_path_factory.mktemp("v2"), lambda x, w: blocks.chain(*names)(x, w)[:, -1])
    assert error(serve_object(model, x=x), serve_object(simplified_folder(model, target), x=x)) < 1e-3
