"""--xla and --no-xla on saved objects: what is compiled, what stays outside, and what still works afterwards."""

import json

import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from mprewrite.cli.main import main
from mprewrite.passes.xla import kernels
from support.compiled import compiled_calls, compiled_ops
from support.graphs import error, findings, normal
from support.saved import convert, meta_graph, object_server, save_module, serve_c, serve_object, serve_session
from support.trainers import assert_skips, assert_trains_alike, save_trainer

X = normal(4, 8)
WEIGHTS = {"w": normal(8, 8, scale=0.4), "v": normal(8, 8, seed=1, scale=0.4)}


def layers(module, x):
    return tf.tanh(x @ module.w) @ module.v


def between(middle):
    """Return a model that has `middle` between its two layers."""
    return lambda module, x: middle(tf.tanh(x @ module.w)) @ module.v


def graph(folder):
    return meta_graph(folder).graph_def


def assert_serves_alike(model, result, *batches):
    original, compiled = object_server(model), object_server(result)
    for x in batches or (X, normal(7, 8)):
        assert error(original(x=x), compiled(x=x)) < 0.01
    assert error(original(x=x), serve_session(result, x=x)) < 0.01


def test_a_numeric_model_becomes_one_compiled_call(tmp_path, capsys):
    model = save_module(tmp_path, layers, **WEIGHTS)
    assert main([str(model), str(tmp_path / "out"), "--xla"]) == 0
    assert "compiles 100% of the work" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/mprewrite-report.json").read_text())["compiled_work_share"] == 1
    assert len(compiled_calls(graph(tmp_path / "out"))) == 1 and compiled_ops(graph(tmp_path / "out"))["MatMul"] == 2
    assert_serves_alike(model, tmp_path / "out")
    assert error(serve_object(model, x=X), serve_c(tmp_path / "out", X)) < 0.01


def test_nothing_is_compiled_unless_asked(tmp_path):
    result, report = convert(save_module(tmp_path, layers, **WEIGHTS))
    assert not compiled_calls(graph(result)) and report.compiled_work_share == 0


def test_parsing_and_tables_stay_outside(tmp_path):
    def serve(module, x):
        spec = {"word": tf.io.FixedLenFeature([], tf.string), "tags": tf.io.VarLenFeature(tf.int64)}
        parsed = tf.io.parse_example(x, spec)
        tags = tf.nn.safe_embedding_lookup_sparse(module.w, parsed["tags"])
        return layers(module, tf.gather(module.w, module.table.lookup(parsed["word"])) + tags)

    def example(word, *tags):
        features = {"word": {"bytes_list": {"value": [word]}}, "tags": {"int64_list": {"value": tags}}}
        return tf.train.Example(features={"feature": features}).SerializeToString()

    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)
    x = np.array([example(b"a", 1, 2), example(b"z"), example(b"b", 7)], object)
    model = save_module(tmp_path, serve, tf.constant(x), table=table, **WEIGHTS)
    result, report = convert(model, xla=True, verify=True, samples=x)
    assert report.verdict == "verified" and report.compiled_work_share == 1
    assert_serves_alike(model, result, x, x[:1])


def checked(h):
    with tf.control_dependencies([tf.Assert(tf.reduce_all(h < 2), ["too large"])]):
        return tf.identity(h)


def best_boxes(h):
    chosen = tf.image.non_max_suppression(tf.abs(h[:, :4]), h[:, 4], 100, iou_threshold=1.0)
    return h * tf.cast(tf.size(chosen), tf.float32)


OUTSIDE = {
    "Assert": checked,
    "CheckNumerics": lambda h: tf.debugging.check_numerics(h, "h"),
    "StatelessRandomUniformV2": lambda h: h + tf.random.stateless_uniform(tf.shape(h), [1, 2]),
    "NonMaxSuppressionV3": best_boxes,
    "Unique": lambda h: h * tf.cast(tf.size(tf.unique(tf.range(tf.shape(h)[0]) // 2)[0]), tf.float32),
    "GatherV2": lambda h: tf.gather(h, tf.cast(h[:, 0] > 2, tf.int32)),
}


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("op", OUTSIDE)
def test_the_layers_on_both_sides_of_an_obstacle_are_compiled(tmp_path, op):
    model = save_module(tmp_path, between(OUTSIDE[op]), **WEIGHTS)
    result, report = convert(model, xla=True, verify=True)
    inside = compiled_ops(graph(result))
    assert inside["MatMul"] == 2 and op not in inside and report.verdict == "probed"
    assert_serves_alike(model, result)


def test_an_assert_and_a_bad_index_still_raise(tmp_path):
    def serve(module, x):
        tf.debugging.assert_less(x, 100.0)
        return layers(module, tf.gather(module.w, tf.cast(x[:, 0], tf.int32)))

    serve = object_server(convert(save_module(tmp_path, serve, **WEIGHTS), xla=True)[0])
    for x in (np.full((1, 8), 9), [[0] * 7 + [200]]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            serve(x=np.float32(x))


def count_of(h):
    return tf.reduce_sum(tf.cast(h[:, 0] > 0, tf.int32)) + 1


VARYING_ROWS = {
    "mask": lambda h: tf.boolean_mask(h, h[:, 0] > -0.5),
    "slice": lambda h: h[: count_of(h)],
    "tile": lambda h: tf.tile(h, [count_of(h), 1]),
    "call": tf.function(lambda h: tf.pad(h, [[0, count_of(h)], [0, 0]]), autograph=False),
}


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("name", VARYING_ROWS)
def test_a_layer_whose_rows_depend_on_values_stays_uncompiled(tmp_path, name):
    model = save_module(tmp_path, between(VARYING_ROWS[name]), **WEIGHTS)
    result, report = convert(model, xla=True, dtype="float32")
    assert compiled_ops(graph(result))["MatMul"] == 1 and 0 < report.compiled_work_share < 1
    assert "depend on values" in findings(report, "not-compiled")[0].detail
    assert_serves_alike(model, result)


def test_a_position_that_depends_on_values_is_no_compile_time_constant(tmp_path):
    model = save_module(tmp_path, between(lambda h: h + h[count_of(h) % 2]), **WEIGHTS)
    result, _ = convert(model, xla=True, dtype="float32")
    inside = compiled_ops(graph(result))
    assert inside["MatMul"] == 2 and inside["StridedSlice"] == 1  # That of count_of.
    assert_serves_alike(model, result)


def test_a_size_that_a_call_returns_does_not_make_its_operands_constants(tmp_path):
    sized = tf.function(lambda h: (tf.tanh(h) * 2, tf.shape(h)), autograph=False)
    model = save_module(tmp_path, between(lambda h: tf.reshape(*sized(h))), **WEIGHTS)
    result, _ = convert(model, xla=True, dtype="float32")
    inside = compiled_ops(graph(result))
    assert inside["MatMul"] == 2 and "PartitionedCall" not in inside
    assert_serves_alike(model, result)


def looped(module, x):
    steps = tf.stack([x, -x, x])
    return tf.scan(lambda h, step: tf.tanh((h + step) @ module.w), steps)[-1] @ module.v


def branched(module, x):
    return tf.cond(x[0, 0] > 0, lambda: layers(module, x), lambda: tf.nn.relu(x @ module.v))


def nested(module, x):
    return tf.function(lambda h: tf.tanh(h @ module.w), autograph=False)(x) @ module.v


def with_custom_gradient(module, x):
    @tf.custom_gradient
    def steeper(h):
        gate = tf.tanh(h)
        return h * gate, lambda upstream: 3 * upstream * gate

    return steeper(x @ module.w) @ module.v


def gradients(folder, scale=1.0):
    loaded, x = tf.saved_model.load(str(folder)), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = scale * tf.reduce_sum(tf.square(loaded.serve(x)["y"]))
    return [np.float32(each) / scale for each in tape.gradient(loss, [x, loaded.v])]


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("serve", [looped, branched, nested, with_custom_gradient])
def test_a_result_can_be_differentiated_saved_and_converted_again(tmp_path, serve, dtype):
    model = save_module(tmp_path, serve, **WEIGHTS)
    result, report = convert(model, xla=True, dtype=dtype, verify=True)
    assert report.compiled_work_share == 1
    loaded = tf.saved_model.load(str(result))
    tf.saved_model.save(loaded, str(tmp_path / "saved"), loaded.signatures)
    again, report = convert(tmp_path / "saved", dtype=dtype)
    assert report.compiled_work_share == 1
    for folder in (result, again):
        assert_serves_alike(model, folder, X, -X)
        assert all(error(*pair) < 0.02 for pair in zip(gradients(model), gradients(folder), strict=True))


def test_a_small_gradient_is_still_scaled_and_a_lost_one_still_raises(tmp_path):
    model = save_module(tmp_path, layers, **WEIGHTS)
    result, _ = convert(model, xla=True)
    assert error(gradients(model)[0], gradients(result, scale=1e-5)[0]) < 0.02
    with pytest.raises(tf.errors.OpError, match=r"mprewrite\.function|cancelled"):  # One guard may cancel the other.
        gradients(result, scale=1e-12)


def test_converting_again_neither_nests_nor_keeps_what_no_xla_takes_off(tmp_path):
    model = save_module(tmp_path, layers, **WEIGHTS)
    first, _ = convert(model, xla=True)
    for xla in (None, True):
        again, _ = convert(first, xla=xla)
        assert compiled_ops(graph(again)) == compiled_ops(graph(first)) and len(compiled_calls(graph(again))) == 1
    plain, report = convert(first, xla=False, verify=True)
    assert b"_XlaMustCompile" not in (plain / "saved_model.pb").read_bytes() and report.changed
    assert_serves_alike(model, plain)


def test_an_authors_compilation_is_kept_or_taken_off(tmp_path):
    model = save_module(tmp_path, layers, jit=True, **WEIGHTS)
    for xla in (None, True):
        result, report = convert(model, xla=xla)
        assert report.compiled_work_share == 1 and not findings(report, "warning")
        assert len(compiled_calls(graph(result))) == len(compiled_calls(graph(model)))
    plain, _ = convert(model, xla=False, verify=True)
    assert b"_XlaMustCompile" not in (plain / "saved_model.pb").read_bytes()
    assert not tf.saved_model.load(str(plain)).serve._jit_compile
    assert_serves_alike(model, plain)


def test_a_method_without_a_signature_is_compiled(tmp_path):
    module = tf.Module()
    module.w, module.v = map(tf.Variable, WEIGHTS.values())
    module.serve = tf.function(lambda x: x @ module.w, [tf.TensorSpec([None, 8])], autograph=False)
    module.embed = tf.function(lambda x: x @ module.v, [tf.TensorSpec([None, 8])], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "model"), module.serve)
    result, _ = convert(tmp_path / "model", xla=True, verify=True)
    loaded = tf.saved_model.load(str(result))
    assert b"_XlaMustCompile" in loaded.embed.concrete_functions[0].graph.as_graph_def().SerializeToString()
    assert error(X @ WEIGHTS["v"], loaded.embed(X)) < 0.01


def test_a_large_constant_is_passed_in(tmp_path):
    weight = normal(8, 64)
    model = save_module(tmp_path, lambda module, x: tf.function(lambda h: tf.tanh(h @ weight))(x) * 2)
    result, report = convert(model, xla=True, dtype="float32")
    functions = [function for function in graph(result).library.function if "_XlaMustCompile" in function.attr]
    assert report.compiled_work_share == 1 and max(function.ByteSize() for function in functions) < weight.nbytes
    assert_serves_alike(model, result)


def test_a_training_signature_trains_and_skips_bad_steps(tmp_path):
    model = save_trainer(tmp_path)
    result, report = convert(model, xla=True, verify=True)
    assert report.compiled_work_share == 1 and not any("Assign" in op for op in compiled_ops(graph(result)))
    assert_trains_alike(model, result)
    assert_skips(result, x=np.full((4, 8), np.nan, np.float32), y=normal(4, 4))


@pytest.mark.slow
def test_a_result_can_be_fine_tuned_and_exported(tmp_path):
    model = save_module(tmp_path, layers, **WEIGHTS)
    result, report = convert(model, xla=True, verify=True, onnx=True)
    assert findings(report, "checked")
    loaded = tf.saved_model.load(str(result))

    @mprewrite.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(loaded.serve(x)["y"]))
        loaded.v.assign_sub(0.1 * tape.gradient(loss, loaded.v))
        return loss

    losses = [float(step(X)) for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]


def test_a_model_without_arithmetic_gets_a_warning(tmp_path):
    result, report = convert(save_module(tmp_path, lambda module, x: tf.strings.as_string(x)), xla=True)
    assert not compiled_calls(graph(result)) and not report.changed
    assert "compiled nothing" in findings(report, "warning")[0].detail


def classifier(module, x):
    return tf.nn.softmax(tf.nn.relu(tf.nn.relu(x @ module.w) @ module.v))


def test_a_bfloat16_classifier_is_right_at_a_large_batch(tmp_path):
    """XLA's CPU backend gets it wrong if the softmax is compiled with the layers."""
    weights = {"w": normal(32, 64, scale=0.2), "v": normal(64, 64, scale=0.1)}
    model, x = save_module(tmp_path, classifier, normal(1, 32), **weights), normal(2048, 32)
    result, report = convert(model, xla=True, dtype="bfloat16", verify=True)
    assert report.compiled_work_share == 1 and error(serve_object(model, x=x), serve_object(result, x=x)) < 0.05
    for options in ({"dtype": "float32"}, {"dtype": "bfloat16", "target": "gpu"}):
        assert "Softmax" in compiled_ops(graph(convert(model, xla=True, **options)[0]))


def dilated(h):
    return tf.nn.dilation2d(h[:, None, None], tf.ones([1, 1, 8]), [1] * 4, "SAME", "NHWC", [1] * 4)[:, 0, 0]


def noise_for_many_rows(h):
    amount = tf.cast(tf.shape(h)[0] > 100, tf.float32)
    return h + amount * tf.random.stateless_normal(tf.shape(h), [1, 2])


@pytest.mark.parametrize(
    ("middle", "op", "fault"),
    [
        (dilated, "Dilation2D", "fails"),
        (lambda h: h + tf.random.stateless_normal(tf.shape(h), [1, 2]), "StatelessRandomNormalV2", "/y "),
        (noise_for_many_rows, "StatelessRandomNormalV2", "on a batch of 4096"),
    ],
)
def test_a_result_that_xla_fails_on_or_gets_wrong_is_not_written(tmp_path, monkeypatch, middle, op, fault):
    monkeypatch.setitem(kernels.KERNELS, op, (range(100), []))
    model = save_module(tmp_path, between(middle), **WEIGHTS)
    with pytest.raises(mprewrite.ModelError, match=f"under XLA .*{fault}.* Drop --xla"):
        convert(model, tmp_path / "out", xla=True, verify=True)
    assert not (tmp_path / "out").exists()
