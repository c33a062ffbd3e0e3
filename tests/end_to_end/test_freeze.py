"""--freeze and --target cpu."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from mprewrite.ir.dtypes import BFLOAT16
from mprewrite.ir.tensorflow_internals import onednn_computes
from mprewrite.passes.freezing import choosing
from support import blocks
from support.graphs import all_nodes, error, findings, normal, v1
from support.saved import (
    call_signature,
    convert,
    loaded_session,
    meta_graph,
    save_and_restore,
    save_module,
    save_train_and_serve,
    serve_c,
    serve_object,
    serve_session,
    stored,
)

X = normal(4, 8)
KERNEL, SECOND = normal(8, 8, scale=0.3), normal(8, 8, seed=1, scale=0.3)
LOADERS = (serve_object, serve_session)


def reads(out):
    return [node for node in all_nodes(meta_graph(out).graph_def) if node.op.startswith(("ReadVariable", "Resource"))]


def assert_serves_alike(model, out, x=X, tolerance=0.01):
    for serve in LOADERS:
        assert error(serve_object(model, x=x), serve(out, x=x)) < tolerance


def in_a_loop(m, x):
    count = tf.shape(x)[0]
    return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, tf.tanh(y @ m.w + x @ m.v)), (0, x))[1] @ m.w


def in_nested_control_flow(m, x):
    return tf.cond(tf.reduce_sum(x * x) > 1, lambda: in_a_loop(m, x), lambda: x @ m.v)


USES = {
    "matmuls": lambda m, x: tf.nn.relu(x @ m.w) @ m.v,
    "lookups": lambda m, x: (tf.gather(m.w, tf.argmax(x, 1)) + tf.gather_nd(m.w, [[2]])) @ m.v,
    "a shape": lambda m, x: x @ m.w @ m.v / tf.cast(tf.raw_ops.VariableShape(input=m.w.handle)[0], tf.float32),
    "a loop": in_a_loop,
    "a loop in a branch": in_nested_control_flow,
    "a switch": lambda m, x: tf.switch_case(tf.shape(x)[0] % 2, [lambda: x @ m.w, lambda: x @ m.v]),
    "a nested function": lambda m, x: tf.function(lambda y: y @ m.w, autograph=False)(x @ m.v),
}


@pytest.mark.parametrize("name", USES)
def test_no_variable_is_left_however_it_is_read(tmp_path, name):
    model = save_module(tmp_path, USES[name], w=KERNEL, v=SECOND)
    out, report = convert(model, freeze=True, verify=True)
    assert not reads(out)
    assert not stored(out)
    assert {finding.subject for finding in findings(report, "constant")} == {"w", "v"}
    assert_serves_alike(model, out)
    assert error(serve_object(model, x=X), serve_c(out, X)) < 0.01
    with pytest.raises(AttributeError):
        tf.saved_model.load(str(out)).w.assign(SECOND)


@pytest.mark.parametrize("name", ["matmuls", "a loop in a branch"])
def test_a_frozen_model_has_the_gradient_of_its_input_and_can_be_saved_and_converted_again(tmp_path, name):
    model = save_module(tmp_path, USES[name], w=KERNEL, v=SECOND)
    out, _ = convert(model, target="cpu")
    gradients = []
    for folder in (model, out):
        loaded, x = tf.saved_model.load(str(folder)), tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = loaded.serve(x)["y"]
        gradients.append(tape.gradient(y, x).numpy())
    assert error(*gradients) < 0.05
    tf.saved_model.save(loaded, str(tmp_path / "again"), loaded.signatures)
    for folder in (tmp_path / "again", convert(out, dtype="float32")[0], convert(out, dtype="float16")[0]):
        assert_serves_alike(model, folder, tolerance=0.03)


def test_a_weight_that_several_functions_read_is_stored_once(tmp_path):
    module, table = tf.Module(), normal(4096, 8)
    module.table = tf.Variable(table)
    module.score = tf.function(
        lambda x: tf.matmul(x, module.table, transpose_b=True), [tf.TensorSpec((None, 8), name="x")]
    )
    module.embed = tf.function(lambda ids: tf.gather(module.table, ids), [tf.TensorSpec([None], tf.int32)])
    module.both = tf.function(lambda ids: tf.gather(module.table, ids) @ tf.transpose(module.table))
    module.both.get_concrete_function(tf.TensorSpec([None], tf.int32))
    tf.saved_model.save(module, str(tmp_path / "model"), module.score)
    out, report = convert(tmp_path / "model", freeze=True, verify=True)
    loaded = tf.saved_model.load(str(out))
    assert not reads(out)
    assert report.bytes_after < 0.75 * table.nbytes
    assert error(table[:2], loaded.embed([0, 1]).numpy()) < 0.001
    assert error(table[:2] @ table.T, loaded.both(tf.constant([0, 1])).numpy()) < 0.01
    assert_serves_alike(tmp_path / "model", out)


def test_what_the_model_writes_or_never_reads_stays_a_variable(tmp_path):
    def counting(m, x):
        return x @ m.w + m.total.assign_add(1.0)

    model = save_module(tmp_path, counting, w=KERNEL, total=np.zeros((), np.float32), version=np.array(3))
    loaded = tf.saved_model.load(str(convert(model, freeze=True)[0]))
    assert [error(X @ KERNEL + count, loaded.serve(X)["y"].numpy()) < 0.01 for count in (1, 2)] == [True, True]
    assert (loaded.total.numpy(), loaded.version.numpy(), hasattr(loaded, "w")) == (2, 3, False)


@pytest.mark.parametrize(
    "options",
    [{"freeze": False}, {"weights": "float32"}, {"keep_float32": "w"}],
    ids=lambda options: next(iter(options)),
)
def test_a_cpu_result_keeps_a_variable_live_if_told_to(tmp_path, options):
    out, report = convert(save_module(tmp_path, USES["matmuls"], w=KERNEL, v=SECOND), target="cpu", **options)
    loaded = tf.saved_model.load(str(out))
    loaded.w.assign(tf.cast(SECOND, loaded.w.dtype))
    assert report.dtype == "bfloat16"
    assert error(np.maximum(X @ SECOND, 0) @ SECOND, loaded.serve(X)["y"].numpy()) < 0.03


def test_a_function_that_takes_either_of_two_variables_keeps_both(tmp_path):
    def either(m, x):
        handle = tf.cond(x[0, 0] > 0, lambda: m.w.handle, lambda: m.v.handle)
        return x @ tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    model = save_module(tmp_path, either, w=KERNEL, v=SECOND)
    out, report = convert(model, freeze=True)
    assert {finding.subject for finding in findings(report, "not-frozen")} == {"w", "v"}
    for x in (X, -X):
        assert_serves_alike(model, out, x)


def test_the_largest_weights_stay_variables_if_the_file_has_no_room(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "MOST_FROZEN_BYTES", 20_000)
    model = save_module(tmp_path, lambda m, x: x @ m.w @ m.wide, w=KERNEL, wide=normal(8, 2048))
    out, report = convert(model, freeze=True, verify=True)
    assert [array.shape for array in stored(out).values()] == [(8, 2048)]
    assert "no room" in findings(report, "not-frozen")[0].detail
    assert_serves_alike(model, out)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_v1_model_keeps_its_named_tensors_and_its_saver(tmp_path, use_resource):
    x = normal(*blocks.SHAPE)
    model = blocks.save_v1(tmp_path, blocks.chain("conv", "fused norm", "relu", "pre-norm"), use_resource)
    out, _ = convert(model, freeze=True, verify=True)
    results = []
    for folder in (model, out):
        with loaded_session(folder) as (session, meta):
            save_and_restore(session, meta, tmp_path / "saved")
            results.append([call_signature(session, meta, x=x), *session.run(["Conv2D:0", "Relu:0"], {"x:0": x})])
    assert not reads(out)
    assert max(map(error, *results)) < 0.01
    assert error(results[0][0], serve_object(out, x=x)) < 0.01


def test_a_weight_that_another_meta_graph_trains_stays_a_variable(tmp_path):
    def build(tag):
        x = v1.placeholder(tf.float32, (None, 8), "x")
        fixed, trained = v1.Variable(KERNEL, name="fixed"), v1.Variable(SECOND, name="trained")
        y = x @ fixed @ trained
        if tag == "train":
            v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(y * y), var_list=[trained])
        return {"x": x}, {"y": y}

    model = save_train_and_serve(tmp_path, build)
    out, _ = convert(model, target="cpu")
    assert list(stored(out)) == ["trained"]
    assert error(X @ KERNEL @ SECOND, serve_session(out, x=X)) < 0.03


def test_freezing_in_float32_changes_no_number(tmp_path):
    model = save_module(tmp_path, USES["matmuls"], w=KERNEL, v=SECOND)
    out, report = convert(model, freeze=True, dtype="float32", samples=X, verify=True)
    assert (report.verdict, report.changed, reads(out)) == ("verified", True, [])
    assert_serves_alike(model, out, tolerance=1e-6)


def kernels_run(folder, x):
    """Count the kernels that a session runs, each named with what was fused into it."""
    with loaded_session(folder) as (session, meta):
        signature, trace = meta.signature_def["serving_default"], v1.RunMetadata()
        wanted = v1.RunOptions(output_partition_graphs=True)
        session.run(signature.outputs["y"].name, {signature.inputs["x"].name: x}, wanted, trace)
    nodes = [node for graph in trace.partition_graphs for node in graph.node]
    return Counter("+".join([node.op, *map(bytes.decode, node.attr["fused_ops"].list.s)]) for node in nodes)


def transformer(x, w):
    for approximate in (False, True):
        hidden = tf.matmul(blocks.layer_norm(x, w), w.kernel(8, 256)) + w.vector(256)
        x += tf.tensordot(tf.nn.gelu(hidden, approximate), w.kernel(256, 8), 1)
    return tf.matmul(tf.matmul(x, w.kernel(8, 256)), w.kernel(128, 256), transpose_b=True)


def residual(x, w):
    x = tf.nn.relu(blocks.chain("conv", "fused norm")(x, w))
    return tf.nn.relu(blocks.chain("conv", "fused norm")(x, w) + x)


def before_a_stride(x, w):
    return tf.reduce_mean(tf.nn.conv2d(residual(x, w), w.kernel(1, 1, 8, 8), 2, "SAME"), [1, 2])


@pytest.mark.parametrize(
    ("network", "fused"),
    [
        (transformer, ["LayerNorm", "BiasAdd+GeluExact", "BiasAdd+GeluApproximate", "FusedMatMul+BiasAdd"]),
        (residual, ["BiasAdd+Add+Relu"]),
        (blocks.chain("conv", "fused norm", "swish"), ["BiasAdd+_MklSwish"]),
        (before_a_stride, ["BiasAdd+Add+Relu", "AvgPool"]),
    ],
)
def test_a_cpu_result_is_right_at_any_batch_size_and_runs_fused(tmp_path, network, fused):
    model = blocks.save_v2(tmp_path, network)
    out, report = convert(model, target="cpu", verify=True)
    assert (report.dtype, report.half_work_share) == ("bfloat16", 1)
    for rows in (1, 5):
        assert_serves_alike(model, out, normal(rows, *blocks.SHAPE[1:]), 0.03)
    if network is transformer:  # oneDNN's convolutions give an empty batch the wrong shape, in float32 too.
        assert serve_session(out, x=np.zeros((0, *blocks.SHAPE[1:]), np.float32)).shape == (0, 4, 4, 128)
    kernels = kernels_run(out, normal(*blocks.SHAPE))
    if onednn_computes(BFLOAT16):
        assert [name for name in fused if not any(kernel.endswith(name) for kernel in kernels)] == []
        assert not {"Erf", "Tanh", "Relu", "_MklNativeFusedBatchNormV3", "_MklBatchMatMulV2"} & kernels.keys()


def test_a_cpu_result_goes_back_to_plain_float32(tmp_path):
    model = blocks.save_v2(tmp_path, transformer)
    plain, _ = convert(convert(model, target="cpu")[0], dtype="float32")
    nodes = all_nodes(meta_graph(plain).graph_def)
    assert not [node for node in nodes if any(attr.type == BFLOAT16 for attr in node.attr.values())]
    assert_serves_alike(model, plain, normal(*blocks.SHAPE))


OFFSETS = {
    "a raw input": lambda x, w: x + 1e-3 * tf.tanh(blocks.tensordot(x / 1000, w)),
    "a large constant": lambda x, w: 1000 + blocks.tensordot(x - 1000, w),
    "a large variable": lambda x, w: w.vector(around=1000) + blocks.tensordot(x - 1000, w),
}


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("name", OFFSETS)
def test_a_fused_layer_norm_takes_an_offset_off_before_anything_is_rounded(tmp_path, name, target):
    model = blocks.save_v2(tmp_path, lambda x, w: blocks.tensordot(blocks.layer_norm(OFFSETS[name](x, w), w), w))
    assert_serves_alike(model, convert(model, target=target)[0], normal(*blocks.SHAPE) + 1000, 0.03)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_layer_norm_for_a_cpu_runs_under_xla(tmp_path, is_compiled):
    def network(m, x):
        return blocks.layer_norm(x @ m.w, blocks.Weights()) * x

    model = save_module(tmp_path, network, jit=is_compiled, w=KERNEL)
    out, report = convert(model, target="cpu", xla=None if is_compiled else True)
    assert report.compiled_work_share == 1
    assert_serves_alike(model, out, tolerance=0.03)


def test_frozen_weights_stay_float32_if_told_to(tmp_path):
    out, report = convert(save_module(tmp_path, USES["matmuls"], w=KERNEL, v=SECOND), freeze=True, weights="float32")
    constants = [node.attr["value"].tensor for node in all_nodes(meta_graph(out).graph_def) if node.op == "Const"]
    assert {KERNEL.tobytes(), SECOND.tobytes()} <= {tensor.tensor_content for tensor in constants}
    assert report.half_weights == 0


def test_a_large_lookup_table_is_frozen_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "_LARGE_TABLE_BYTES", 100)
    model = save_module(tmp_path, USES["lookups"], w=KERNEL, v=SECOND)
    out, _ = convert(model, target="cpu")
    assert (len(stored(out)), len(stored(convert(model, target="cpu", freeze=True)[0]))) == (1, 0)
    assert_serves_alike(model, out)


def test_a_live_function_refuses_to_freeze():
    with pytest.raises(mprewrite.UsageError, match="freeze does not apply"):
        mprewrite.function(lambda x: x, mprewrite.Options(freeze=True))
