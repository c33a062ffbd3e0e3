"""Functions that TensorFlow swaps at load time, and the share of the work on the path that a GPU then takes."""

from functools import cache

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.compiler.tf2xla.python import xla

import mprewrite
from mprewrite.analysis.flow import Flow
from mprewrite.formats.locating import locate
from mprewrite.formats.reading import read_model
from mprewrite.ir.dtypes import FLOAT16, FLOATS
from support.graphs import dense, error, findings, normal, rewritten, v1, v1_graph
from support.models import model_from
from support.saved import convert, meta_graph, save_module, serve_object, stored
from support.trainers import Net, X, assert_trains_alike, plain_step, save_trainer
from support.virtual_gpu import cudnn_dtypes, nodes_in_use, optimized, type_check, unversioned


def swappable(generic, twin, twin_device="GPU"):
    """Calls `generic`, which TensorFlow may replace with `twin`, as Keras 2 does with its recurrent layers."""
    name = f"cell_{id(generic)}_{id(twin)}"
    devices = ("CPU", "GPU") if twin_device == "GPU" else ("GPU", "CPU")
    called, other = (
        tf.function(
            f, autograph=False, experimental_attributes={"api_implements": name, "api_preferred_device": device}
        )
        for f, device in zip((generic, twin), devices, strict=True)
    )

    def call(*arguments):
        result = called(*arguments)
        registered = other.get_concrete_function(*arguments)
        registered.add_to_graph()
        registered.add_gradient_functions_to_graph()
        return result

    return call


def family_names(folder):
    functions = meta_graph(folder).graph_def.library.function
    return {function.attr["api_implements"].s for function in functions if "api_implements" in function.attr}


class Recurrent(Net):
    def __init__(self, layer):
        super().__init__()
        tf_keras.utils.set_random_seed(0)
        self.layer = layer()
        self.layer.build((None, 2, 4))

    @property
    def weights(self):
        return [*self.layer.weights, self.w2]

    def predict(self, x):
        return self.layer(tf.reshape(x, [-1, 2, 4])) @ self.w2


LAYERS = {
    "lstm": lambda: tf_keras.layers.LSTM(8),
    "gru": lambda: tf_keras.layers.GRU(8),
    "bidirectional": lambda: tf_keras.layers.Bidirectional(tf_keras.layers.LSTM(4)),
}


@pytest.fixture(scope="module")
def recurrent_trainer(tmp_path_factory):
    """Save each of LAYERS once: tracing a recurrent layer's gradients takes seconds."""
    return cache(lambda layer: save_trainer(tmp_path_factory.mktemp(layer), net=Recurrent(LAYERS[layer])))


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_recurrent_training_reaches_cudnn_in_half_both_ways(recurrent_trainer, layer):
    model = recurrent_trainer(layer)
    out, report = convert(model, on_virtual_gpu=False, skip=["prune-variables"])
    before = sorted(unversioned(n.op) for n in nodes_in_use(optimized(meta_graph(model))) if n.op.startswith("Cudnn"))
    assert cudnn_dtypes(meta_graph(out)) == [(op, "float16") for op in before] and any(
        "Backprop" in op for op in before
    )
    assert report.half_work_share == 1 and findings(report, "scaled") and not findings(report, "warning")
    if layer == "gru":
        assert_trains_alike(model, out)


@pytest.mark.slow
def test_masked_sequence_layer_trains_in_half_in_cudnn(tmp_path):
    class Masked(Recurrent):
        def predict(self, x):
            steps = tf.reshape(x, [-1, 2, 4])
            return self.layer(steps, mask=steps[..., 0] > -9)[:, 0] @ self.w2

    model = save_trainer(tmp_path, net=Masked(lambda: tf_keras.layers.LSTM(8, return_sequences=True)))
    out, report = convert(model, on_virtual_gpu=False, skip=["prune-variables"])
    assert {dtype for _, dtype in cudnn_dtypes(meta_graph(out))} == {"float16"} and report.half_work_share == 1
    assert_trains_alike(model, out)


@pytest.mark.slow
def test_unscaled_recurrent_gradient_keeps_both_cudnn_ops_float32(recurrent_trainer):
    out, _ = convert(recurrent_trainer("gru"), on_virtual_gpu=False, skip=["loss-scale"])
    training, serving = [("CudnnRNN", "float32"), ("CudnnRNNBackprop", "float32")], [("CudnnRNN", "float16")]
    assert cudnn_dtypes(meta_graph(out)) == sorted(training + serving)


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "is_masked"), [("LSTM", False), ("GRU", True)])
def test_recurrent_layer_is_half_with_its_weights(tmp_path, layer, is_masked):
    layers, ids = tf_keras.layers, np.int32([[3, 1, 4, 0], [1, 5, 0, 0]])
    net = tf_keras.Sequential(
        [layers.Embedding(64, 16, mask_zero=is_masked, input_length=4), getattr(layers, layer)(16), layers.Dense(2)]
    )
    model = save_module(tmp_path, lambda m, x: net(x), ids, weights=net.weights)
    out, report = convert(model, on_virtual_gpu=False)
    assert cudnn_dtypes(meta_graph(out)) == [("CudnnRNN", "float16")] and report.half_work_share == 1
    assert {array.dtype.name for array in stored(out).values() if array.size > 100} == {"float16"}
    assert error(serve_object(model, x=ids), serve_object(out, x=ids)) < 0.01
    assert_scratch_space_is_never_cast(out)
    assert not convert(out, on_virtual_gpu=False)[1].changed


def assert_scratch_space_is_never_cast(folder):
    flow = Flow(read_model(locate(folder)))
    ends = [end for node in flow.live_nodes for end in (*node.outputs, *node.reads()) if node.op.startswith("Cudnn")]
    scratch = [getattr(end, "value", end) for end in ends if end.port.argument == "reserve_space"]

    def passes(use):
        return use.value.dtype in FLOATS and flow.is_copy(use)

    carried = flow.downstream(scratch, passes) | flow.upstream(scratch, passes)
    assert scratch and {value.dtype for value in carried} & FLOATS == {FLOAT16}


@pytest.mark.slow
def test_recurrent_layer_with_extreme_weights_stays_float32(tmp_path):
    layer = tf_keras.layers.LSTM(8, kernel_initializer=tf_keras.initializers.RandomNormal(stddev=1e6, seed=0))
    layer.build((None, 2, 4))
    model = save_module(tmp_path, lambda m, x: layer(tf.reshape(x * 1e-6, [-1, 2, 4])), weights=layer.weights)
    out, _ = convert(model, on_virtual_gpu=False)
    assert cudnn_dtypes(meta_graph(out)) == [("CudnnRNN", "float32")]
    assert error(serve_object(model, x=X), serve_object(out, x=X)) < 0.01


def test_bare_cudnn_layer_trains_in_half_with_a_scaled_gradient():
    with v1_graph() as graph:
        parameters = v1.get_variable("parameters", initializer=normal(4 * 8 * 18, scale=0.1), use_resource=True)
        x, state = v1.placeholder(tf.float32, [5, 4, 8]), tf.zeros([1, 4, 8])
        output = tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, params=parameters).output
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(output))
    after, _ = mprewrite.rewrite_graph(graph.as_graph_def(), mprewrite.Options(verify=False))
    assert [node.attr["T"].type for node in after.node if node.op.startswith("CudnnRNN")] == [tf.float16] * 2
    flow = Flow(model_from(after))
    gradient = next(node for node in flow.live_nodes if node.op == "CudnnRNNBackprop").outputs[3]
    assert "RealDiv" in {value.node.op for value in flow.downstream([gradient])}
    assert "RealDiv" not in {value.node.op for value in flow.upstream([gradient])}


@pytest.mark.slow
def test_recurrent_layer_counts_for_its_own_work(tmp_path):
    layers = tf_keras.layers
    net = tf_keras.Sequential([tf_keras.Input((12, 16)), layers.LSTM(16), layers.Dense(512), layers.Dense(512)])
    model = save_module(tmp_path, lambda m, x: net(x), normal(2, 12, 16), weights=net.weights)
    recurrent, dense_layers = 12 * 4 * 16 * 32, 16 * 512 + 512 * 512
    (op,) = {node.op for node in nodes_in_use(optimized(meta_graph(model))) if node.op.startswith("Cudnn")}
    report = convert(model, keep_float32=[op])[1]
    assert report.half_work_share == pytest.approx(dense_layers / (recurrent + dense_layers), abs=0.01)


@pytest.mark.slow
def test_type_check_catches_a_pair_that_is_swapped_by_half(recurrent_trainer):
    meta = meta_graph(recurrent_trainer("lstm"))
    for function in meta.graph_def.library.function:
        if "forward_function_name" in function.attr:
            function.attr.pop("api_implements", None)
            function.attr.pop("api_preferred_device", None)
    with pytest.raises((AssertionError, ValueError, tf.errors.OpError)):
        type_check(optimized(meta))


class Swapped(Net):
    """Its twin prefers the CPU, so that this machine makes the swap."""

    def __init__(self):
        super().__init__()
        self._cell = swappable(lambda x, w: tf.tanh(x @ w), lambda x, w: 2 * tf.sigmoid(2 * (x @ w)) - 1, "CPU")

    def predict(self, x):
        return (self._cell(x, self.w1.read_value()) + self.b1) @ self.w2


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("steps", [1, 2])
def test_gradients_stay_right_through_a_swap(tmp_path, steps):
    model = save_trainer(tmp_path, lambda net, x, y: [plain_step(net, x, y) for _ in range(steps)][-1], Swapped())
    out, report = convert(model, verify=True)
    assert report.verdict == "probed" and report.half_matmuls
    assert_trains_alike(model, out)


@pytest.mark.slow
def test_function_that_gains_an_argument_is_no_longer_swapped(tmp_path):
    def step(net, x, y):
        return swappable(lambda x, y: plain_step(net, x, y), lambda x, y: plain_step(net, x, y + 0), "CPU")(x, y)

    model = save_trainer(tmp_path, step)
    out, report = convert(model)
    assert not family_names(out) and any("no longer swaps" in f.detail for f in findings(report, "warning"))
    assert_trains_alike(model, out)


@pytest.mark.slow
def test_original_and_rewrites_share_no_family(tmp_path):
    w = tf.Variable(normal(8, 8))
    cell = swappable(lambda x: tf.tanh(x @ w), lambda x: tf.tanh(tf.matmul(x, w)), "CPU")
    model = save_module(tmp_path, lambda m, x: cell(x), w=w)
    half, brain = convert(model)[0], convert(model, dtype="bfloat16")[0]
    assert len(family_names(model) | family_names(half) | family_names(brain)) == 3
    assert family_names(convert(half)[0]) == family_names(half) == family_names(convert(model)[0])
    assert family_names(convert(model, keep_float32=["*"])[0]) == family_names(model)
    errors = [error(np.tanh(X @ w.numpy()), serve_object(folder, x=X)) for folder in (brain, half, model)]
    assert 0.1 > errors[0] > errors[1] > 1e-5 > errors[2]


@pytest.mark.slow
def test_twin_follows_the_function_that_needs_float32(tmp_path):
    large = normal(8, 8, scale=2e4)
    cell = swappable(lambda x: tf.tanh(x @ large / 2e4), lambda x: tf.tanh(tf.matmul(x, large) / 2e4))
    out, _ = convert(save_module(tmp_path, lambda m, x: dense(cell(dense(x, scale=4)))), verify=True)
    on_gpu = [node.attr["T"].type for node in nodes_in_use(optimized(meta_graph(out))) if "MatMul" in node.op]
    assert sorted(map(tf.as_dtype, on_gpu), key=str) == [tf.float16, tf.float16, tf.float32]


def fused_convolution(x):
    padding = {"paddings": [[0, 0]] * 4, "mode": "REFLECT", "strides": [1] * 4, "padding": "SAME"}
    return tf.raw_ops.FusedPadConv2D(input=tf.reshape(x, [-1, 8, 8, 8]), filter=normal(3, 3, 8, 8), **padding)


HEAVY = {
    "FusedPadConv2D": fused_convolution,
    "XlaEinsum": lambda x: xla.einsum(x, normal(512, 512), "ab,bc->ac"),
}


@pytest.mark.parametrize("op", HEAVY)
def test_heavy_op_that_cannot_be_lowered_counts_and_warns(op):
    result = rewritten(lambda x: dense(tf.reshape(HEAVY[op](x), [-1, 512]), 2), {"x": normal(2, 512)})
    assert result.report.half_matmuls == 1 and 0 < result.report.half_work_share < 0.1
    assert [f.subject.split()[0] for f in findings(result.report, "warning")] == [op]


def test_branch_for_another_device_is_not_counted():
    def build(x):
        branches = {"GPU": lambda: dense(x, name="on_gpu"), "CPU": lambda: dense(x, name="on_cpu")}
        return tf.__internal__.execute_fn_for_device(branches, branches["CPU"])

    shares = [
        rewritten(build, None, False, keep_float32=[f"{n}*"]).report.half_work_share for n in ("on_gpu", "on_cpu")
    ]
    assert shares == [0, 1]
