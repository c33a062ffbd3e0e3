"""Models that are mixed already: moving them to another format, keeping more in float32, and the way back."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf import saved_model_pb2

import mprewrite
from mprewrite import summary
from mprewrite.report import Finding
from support.graphs import all_nodes, dense, error, findings, graph_of, matmul_dtypes, normal, rewritten, run, v1
from support.saved import convert, meta_graph, save_module, serve_object, serve_session, stored
from support.trainers import (
    Net,
    assert_skips,
    assert_trains_alike,
    save_trainer,
    save_v1_trainer,
    trained,
    v1_loss,
)

X = normal(4, 8)
IMAGES = normal(2, 6, 6, 3)
LIMITS = {"float32": 3e-3, "float16": 5e-3, "bfloat16": 4e-2}


def halves_in(graph_def):
    """The half formats that any node states, with the ops that state each."""
    found = {}
    for node in all_nodes(graph_def):
        for dtype in (dtype for attr in node.attr.values() for dtype in (attr.type, *attr.list.type)):
            if dtype in (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum):
                found.setdefault(tf.as_dtype(dtype).name, set()).add(node.op)
    return found


def again(graph_def, **options):
    return mprewrite.rewrite_graph(graph_def, mprewrite.Options(**{"verify": False, **options}))


def chain(x):
    return dense(tf.nn.relu(dense(x, name="first"), name="relu"), name="second", seed=1)


def looped(x):
    scanned = tf.scan(lambda state, row: tf.tanh(dense(state[None], seed=2)[0] + row), chain(x))
    return tf.cond(tf.reduce_sum(x) > -1e3, lambda: dense(scanned, seed=3), lambda: scanned)


def masked_attention(x):
    rows = dense(x)
    mask = np.triu(np.full((4, 4), -1e9, np.float32), 1)
    return dense(tf.nn.softmax(tf.matmul(rows, rows, transpose_b=True) + mask) @ rows, seed=1)


def normalized(x):
    return dense(tf.nn.relu(tf.multiply(dense(x, name="first"), normal(8), name="scaled") + normal(8, seed=1)))


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("build", "old_control_flow"), [(looped, True), (looped, False), (masked_attention, True), (normalized, True)]
)
def test_our_result_moves_and_comes_back(build, old_control_flow):
    once = rewritten(build, old_control_flow=old_control_flow)
    graph, expected = once.after, run(once.before, x=X)
    for dtype, limit in (("bfloat16", 5e-2), ("float16", 5e-2), ("float32", 5e-2)):
        graph, report = again(graph, dtype=dtype)
        assert halves_in(graph).keys() == {dtype} - {"float32"}
        assert report.half_matmuls == (once.report.half_matmuls if dtype != "float32" else 0)
        assert report.matmuls == once.report.matmuls and not findings(report, "warning")
        assert error(expected, run(graph, x=X)) < limit
        assert again(graph, dtype=dtype)[0] == graph
    assert {node.name for node in once.before.node} <= {node.name for node in graph.node}


def test_way_back_leaves_the_graph_as_it_was_but_for_rounded_weights():
    once = rewritten(chain, keep_float32=["second"])
    back, report = again(once.after, dtype="float32")
    assert {n.name: (n.op, n.input, set(n.attr)) for n in back.node} == {
        n.name: (n.op, n.input, set(n.attr)) for n in once.before.node
    }
    weights = normal(8, 8, scale=8**-0.5).astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(run(back, "first:0", x=X), X @ weights, atol=1e-6)
    assert (report.changed, report.casts, report.half_weights, report.half_work_share) == (True, 0, 0, 0)


def test_keep_float32_widens_what_it_names_and_nothing_else():
    once = rewritten(lambda x: dense(chain(x), name="third", seed=2), keep_float32=["third"])
    graph, report = again(once.after, keep_float32=["first"])
    rules = {decision.node: (decision.dtype, decision.rule) for decision in report.decisions if decision.is_matmul}
    assert rules == {
        "first": ("float32", "keep-float32"),
        "second": ("float16", "half-in-input"),
        "third": ("float32", "kept-earlier"),
    }
    assert error(run(once.before, x=X), run(graph, x=X)) < 5e-3
    assert again(graph, keep_float32=["first"])[0] == graph


def test_keep_float32_finds_a_convolution_that_was_moved_channels_last():
    def convolutions(x):
        first = tf.nn.conv2d(x, normal(1, 1, 6, 4), 1, "SAME", "NCHW", name="first")
        return tf.nn.conv2d(tf.nn.relu(first), normal(1, 1, 4, 4), 1, "SAME", "NCHW")

    once = rewritten(convolutions, {"x": IMAGES})
    graph, report = again(once.after, keep_float32=["first"])
    assert (report.half_matmuls, report.matmuls) == (1, 2)
    assert error(run(once.after, x=IMAGES), run(graph, x=IMAGES)) < 5e-3


def test_keep_float32_of_an_op_that_was_folded_away_warns():
    report = again(rewritten(normalized).after, keep_float32=["scaled"])[1]
    assert "has no effect" in findings(report, "warning")[0].detail


def test_only_the_users_pins_follow_a_model_into_another_format():
    once = rewritten(lambda x: dense(chain(x), scale=1e6), keep_float32=["first"])
    assert once.matmuls == ["float32", "float16", "float32"]
    wide = again(once.after, dtype="bfloat16")[0]
    assert matmul_dtypes(wide) == ["float32", "bfloat16", "bfloat16"]
    narrow = again(wide, dtype="float16")[0]
    assert matmul_dtypes(narrow) == once.matmuls
    assert error(run(once.before, x=X), run(narrow, x=X)) < 4e-2


def test_rescaled_matmul_keeps_its_meaning():
    once = rewritten(lambda x: dense(dense(x, scale=1e5), scale=1e-5), verify=True, samples={"x": X})
    assert findings(once.report, "rescaled")
    for dtype in ("bfloat16", "float32"):
        assert error(run(once.before, x=X), run(again(once.after, dtype=dtype)[0], x=X)) < LIMITS[dtype]


def test_half_interface_stays_half():
    x = X.astype(np.float16)
    before = graph_of(lambda x: tf.tanh(x @ normal(8, 8).astype(np.float16)) * 0.5, x=x)
    graph, _ = again(before, dtype="float32")
    assert halves_in(graph) == {"float16": {"Placeholder", "Cast", "Identity"}}
    assert sum(node.op == "Cast" for node in graph.node) == 2
    assert run(graph, x=x).dtype == np.float16 and error(run(before, x=x), run(graph, x=x)) < 2e-3
    assert not again(graph, dtype="float32")[1].changed
    moved, _ = again(before, dtype="bfloat16")
    assert matmul_dtypes(moved) == ["bfloat16"] and run(moved, x=x).dtype == np.float16


def test_cast_that_only_rounds_is_no_reason_to_widen():
    result = rewritten(lambda x: dense(tf.cast(tf.cast(x, tf.bfloat16), tf.float32)))
    assert not findings(result.report, "widened") and "bfloat16" in halves_in(result.after)


def test_what_cannot_move_is_named():
    def build(x):
        return x @ v1.Variable(normal(8, 8).astype(np.float16), name="w")

    graph, report = again(graph_of(build, x=X.astype(np.float16)), dtype="float32")
    assert matmul_dtypes(graph) == ["float32"] and [each.subject for each in findings(report, "warning")] == ["w"]
    report = again(rewritten(chain).after, dtype="bfloat16", skip=["widen"])[1]
    assert "from float16 to bfloat16" in findings(report, "warning")[0].detail


def test_verdict_names_what_the_result_was_compared_with():
    mixed, checked = rewritten(chain, dtype="bfloat16").after, {"verify": True, "samples": {"x": X}}
    report = again(mixed, dtype="float16", **checked)[1]
    assert report.verdict == "verified" and "the input, run in float32" in report.verdict_detail
    report = again(mixed, dtype="float32", tolerance=0.05, **checked)[1]
    assert report.verdict == "verified" and "the mixed input" in report.verdict_detail
    assert min(report.errors.values()) > 0
    graph, report = again(mixed, dtype="float32", tolerance=1e-5, **checked)
    assert report.verdict == "not checked" and findings(report, "warning") and not halves_in(graph)


@pytest.mark.parametrize(
    "options", [{"force_half": ["*"]}, {"weights": "half"}, {"min_half_share": 0.5}, {"loss_scale": "dynamic"}]
)
def test_float32_refuses_wishes_for_half(options):
    with pytest.raises(mprewrite.UsageError, match="--dtype float32"):
        mprewrite.Options(dtype="float32", **options)


def test_live_function_refuses_float32():
    with pytest.raises(mprewrite.UsageError, match=r"Use tf\.function"):
        mprewrite.function(tf.tanh, mprewrite.Options(dtype="float32"))


def test_float32_model_is_left_as_it_is(tmp_path):
    model = save_module(tmp_path, lambda m, x: x @ m.w * 2.0, w=normal(8, 8), unused=normal(8))
    out, report = convert(model, dtype="float32", verify=True)
    assert not (report.changed or report.findings or report.decisions) and meta_graph(out) == meta_graph(model)


@pytest.fixture(scope="module")
def keras_export(tmp_path_factory):
    """A Keras 3 export in mixed_bfloat16, with a batch norm to fold and a custom gradient."""
    keras.utils.set_random_seed(0)
    layers, mixed = keras.layers, {"dtype": "mixed_bfloat16"}
    norm = layers.BatchNormalization(gamma_initializer="random_uniform", **mixed)
    body = [layers.Conv2D(8, 3, **mixed), norm, layers.Activation("swish", **mixed), layers.Flatten(**mixed)]
    model = keras.Sequential([keras.Input((6, 6, 3), name="x"), *body, layers.Dense(4)])
    model.export(str(folder := tmp_path_factory.mktemp("keras") / "model"), verbose=False)
    return folder


def test_keras_export_moves_and_tflite_takes_the_way_back(keras_export):
    expected = serve_object(keras_export, x=IMAGES)
    moved, report = convert(keras_export, dtype="float16", verify=True, samples={"x": IMAGES})
    assert report.verdict == "verified" and findings(report, "folded") and report.half_matmuls == report.matmuls
    assert halves_in(meta_graph(moved).graph_def).keys() == {"float16"}
    back, _ = convert(moved, dtype="float32")
    assert not halves_in(meta_graph(back).graph_def)
    assert {array.dtype for array in stored(back).values()} == {np.dtype(np.float32)}
    served = serve_object(back, x=IMAGES)
    assert error(expected, served) < LIMITS["bfloat16"] and error(served, serve_session(back, x=IMAGES)) < 1e-5
    assert error(served, serve_tflite(back, x=IMAGES)) < 1e-5


def serve_tflite(folder, **inputs):
    content = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    (output,) = tf.lite.Interpreter(model_content=content).get_signature_runner("serving_default")(**inputs).values()
    return output


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tflite_takes_each_gelu_on_the_way_back(tmp_path, dtype):
    def serve(module, x):
        x = dense(tf.nn.gelu(dense(tf.nn.gelu(x @ module.w)), approximate=True))
        x = dense(x * 0.5 * (1 + tf.math.erf(x / 2**0.5)))
        return dense(tf.cast(tf.nn.gelu(tf.cast(x, dtype)), tf.float32))

    model = save_module(tmp_path, serve, w=normal(8, 8))
    back, _ = convert(convert(model, dtype=dtype)[0], dtype="float32")
    served = serve_object(back, x=X)
    assert error(serve_object(model, x=X), served) < LIMITS[dtype] and error(served, serve_tflite(back, x=X)) < 1e-5


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"keep_float32": ["MatMul"]}])
def test_captured_half_tensor_is_widened_in_every_function(tmp_path, options):
    table, specs = tf.constant(normal(8, 8), tf.float16), [tf.TensorSpec([None, 8])]
    methods = {
        "half": tf.function(lambda h: h @ table, [tf.TensorSpec([None, 8], tf.float16)], autograph=False),
        "shifted": tf.function(lambda x: x + tf.cast(table[0], tf.float32), specs, autograph=False),
        "table": tf.function(lambda: table, [], autograph=False),
    }
    model = save_module(tmp_path, lambda m, x: tf.cast(tf.cast(x, tf.float16) @ table, tf.float32), **methods)
    out, report = convert(model, **options)
    loaded, expected, limit = tf.saved_model.load(str(out)), X @ table.numpy(), LIMITS["bfloat16"]
    assert report.matmuls == 2 and "float16" not in matmul_dtypes(meta_graph(out).graph_def)
    assert error(expected, loaded.serve(X)["y"]) < limit and error(expected, serve_session(out, x=X)) < limit
    assert error(expected, loaded.half(X.astype(np.float16))) < limit
    assert error(X + table.numpy()[0], loaded.shifted(X)) < limit
    np.testing.assert_array_equal(loaded.table(), table, strict=True)


def test_keras_normalization_comes_back_without_half(tmp_path):
    norm = keras.layers.Normalization(mean=normal(8), variance=1 + normal(8) ** 2, dtype="mixed_float16")
    model = keras.Sequential([keras.Input((8,), name="x"), norm, keras.layers.Dense(4)])
    model.export(str(tmp_path / "model"), verbose=False)
    back, report = convert(tmp_path / "model", dtype="float32")
    assert report.matmuls == 1 and not halves_in(meta_graph(back).graph_def)
    assert error(model(X).numpy(), serve_object(back, x=X)) < LIMITS["float16"]


def test_captured_tensor_is_not_stored_in_half(tmp_path):
    table = tf.constant(normal(8, 8))
    out, _ = convert(save_module(tmp_path, lambda m, x: x @ table @ m.w, w=normal(8, 8)), weights="half")
    assert error(X @ normal(8, 8) @ normal(8, 8), serve_object(out, x=X)) < LIMITS["float16"]


def test_function_that_captures_another_dtype_is_refused(tmp_path):
    table = tf.constant(normal(8, 8), tf.float16)
    method = tf.function(lambda: table, [], autograph=False)
    model = save_module(tmp_path, lambda m, x: dense(x), table=method)
    saved = saved_model_pb2.SavedModel(meta_graphs=[meta_graph(model)])
    half = v1.AttrValue(type=tf.float16.as_datatype_enum)
    (constant,) = (node for node in saved.meta_graphs[0].graph_def.node if node.attr.get("dtype") == half)
    constant.attr["dtype"].type = constant.attr["value"].tensor.dtype = tf.bfloat16.as_datatype_enum
    (model / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(mprewrite.ModelError, match="as float16, but it is bfloat16"):
        convert(model)


def gradient_of(folder):
    loaded = tf.saved_model.load(str(folder))
    with tf.GradientTape() as tape:
        y = loaded.serve(X)["y"]
    return tape.gradient(y, loaded.w).numpy().astype(np.float32)


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("before", "after", "trains"),
    [
        ("float16", "float32", False),
        ("float16", "bfloat16", False),
        ("float32", "float16", False),
        ("float16", "float16", True),
    ],
)
def test_custom_gradient_gets_what_it_captures(tmp_path, before, after, trains):
    factors = tf.constant(normal(8), before)

    @tf.custom_gradient
    def bent(h):
        y = tf.tanh(h)
        return y * factors, lambda gradient: gradient * y * h * factors

    def serve(module, x):
        return tf.cast(bent(tf.cast(x, before) @ module.w) @ module.w, tf.float32)

    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.cast(x, before) @ w * factors))
        return w.assign_sub(0.1 * tape.gradient(loss, w))[0]

    w = tf.Variable(normal(8, 8, scale=0.3).astype(before))
    methods = {"train": tf.function(train, [tf.TensorSpec([None, 8])], autograph=False)} if trains else {}
    model = save_module(tmp_path, serve, w=w, **methods)
    out, report = convert(model, dtype=after, weights="float32")
    assert bool(findings(report, "master-weight")) == trains
    assert report.half_matmuls == (report.matmuls if after != "float32" else 0)
    assert error(gradient_of(model), gradient_of(out)) < LIMITS[after]
    if before == "float32":
        assert not convert(out, weights="float32")[1].changed
        assert error(gradient_of(model), gradient_of(convert(out, dtype="float32")[0])) < 1e-5


def test_summary_counts_the_matmuls_that_were_half_already():
    def build(x):
        half = tf.cast(x, tf.float16) @ normal(8, 8).astype(np.float16)
        return dense(tf.cast(half, tf.float32), name="head")

    report = rewritten(build, keep_float32=["head"]).report
    report.findings += [Finding("simplify", "folded", "w", "now includes a factor")] * 2
    lines = [text for text, _ in summary.rewrite_summary(report, verbose=False)]
    assert "1 matmul is half already, and the rest stay float32" in lines[1] and len(set(lines)) == len(lines)


def test_custom_gradient_is_widened_with_its_op(tmp_path):
    @tf.custom_gradient
    def squared(x):
        return x * x, lambda gradient: gradient * x * 3

    def serve(module, x):
        return tf.cast(squared(tf.cast(x, tf.float16) @ tf.cast(module.w, tf.float16)), tf.float32)

    loaded = tf.saved_model.load(str(convert(save_module(tmp_path, serve, w=normal(8, 8)), dtype="float32")[0]))
    with tf.GradientTape() as tape:
        y = loaded.serve(X)["y"]
    assert error(np.square(X @ normal(8, 8)), y) < 1e-5
    assert error(X.T @ (3 * X @ normal(8, 8)), tape.gradient(y, loaded.w)) < 1e-5


def test_half_variables_fold_as_float32_ones_do(tmp_path):
    weights = normal(8, 8).astype(np.float16)

    def serve(module, x):
        return dense(tf.nn.relu(tf.cast(tf.cast(x, tf.float16) @ module.w, tf.float32) * 0.3 + normal(8)))

    out, report = convert(save_module(tmp_path, serve, w=weights), dtype="bfloat16", verify=True)
    assert findings(report, "folded") and report.half_matmuls == 2 and max(report.errors.values()) < 4e-2
    assert error(dense(tf.nn.relu(X @ weights * 0.3 + normal(8))).numpy(), serve_object(out, x=X)) < LIMITS["bfloat16"]


def test_saved_method_with_half_parameters_does_not_round_its_callers(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(8, 8))
    module.layer = tf.function(lambda h: h @ tf.cast(module.w, tf.float16), [tf.TensorSpec([None, 8], tf.float16)])
    module.serve = tf.function(
        lambda x: tf.cast(module.layer(tf.cast(x, tf.float16)), tf.float32), [tf.TensorSpec([None, 8])], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path / "model"), module.serve)
    loaded = tf.saved_model.load(str(convert(tmp_path / "model", dtype="float32")[0]))
    assert error(X @ normal(8, 8), loaded.serve(X)) < 1e-6
    assert loaded.layer(X.astype(np.float16)).dtype == tf.float16


@pytest.mark.slow
def test_keras_2_recurrent_layer_moves_with_its_cudnn_twin(tmp_path):
    layer, steps = tf_keras.layers.LSTM(4, dtype="mixed_float16"), normal(2, 3, 4)
    layer.build(steps.shape)
    model = save_module(tmp_path, lambda m, x: tf.cast(layer(x), tf.float32), steps, weights=layer.weights)
    expected = serve_object(model, x=steps)
    for dtype in ("float32", "bfloat16"):
        out, report = convert(model, dtype=dtype, on_virtual_gpu=False)
        assert halves_in(meta_graph(out).graph_def).keys() == {dtype} - {"float32"}
        assert error(expected, serve_object(out, x=steps)) < LIMITS[dtype] and not findings(report, "warning")


def v1_trainer(folder):
    def build(x, y):
        loss = v1_loss(x, y)
        return loss, v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)

    return save_v1_trainer(folder, build)


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_trainer, v1_trainer])
def test_trainer_moves_and_still_trains(tmp_path, save):
    model = save(tmp_path)
    scaled, _ = convert(model, initial_scale=1024)
    for dtype, tolerance in (("bfloat16", 0.1), ("float32", 1e-5)):
        out, report = convert(scaled, dtype=dtype)
        assert report.half_matmuls == (report.matmuls if dtype == "bfloat16" else 0)
        assert_trains_alike(model, out, tolerance)
        assert_skips(out)
    assert_trains_alike(model, convert(out, dtype="float16")[0])
    out, report = convert(convert(model, dtype="bfloat16")[0], dtype="float16", initial_scale=1024)
    assert findings(report, "scaled") and report.half_matmuls == report.matmuls
    assert_trains_alike(model, out)
    assert_skips(out)


@pytest.mark.parametrize(("asked", "half"), [("float16", "float16"), (None, "bfloat16")])
def test_trainer_born_in_bfloat16_gets_master_weights_and_a_scale(tmp_path, asked, half):
    dtype = tf.bfloat16.as_numpy_dtype
    out, report = convert(save_trainer(tmp_path, net=Net(dtype), dtype=tf.bfloat16), dtype=asked, initial_scale=1024)
    assert findings(report, "scaled") and set(matmul_dtypes(meta_graph(out).graph_def)) == {half}
    losses, state = trained(out, x=X.astype(dtype), y=normal(4, 4).astype(dtype))
    assert losses[-1] < losses[0] and state["w1"].dtype == np.float32
