"""Probing, calibration, the search for the ops at fault, compare and bench."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import mprewrite
from mprewrite.errors import CannotRun
from mprewrite.runtime import machine, worker
from mprewrite.verification.verifying import Verifier
from support.graphs import dense, error, findings, graph_of, normal, rewritten, v1
from support.hazards import overflows_in_the_middle
from support.saved import DIGIT_SAMPLES, DIGITS, convert, save_module, serve_object, stored
from support.trainers import X, Y, save_trainer

SAMPLES = {"x": normal(16, 8)}


def within_loop(build, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.tanh(build(h))), (0, x))[1]


@pytest.mark.parametrize("samples", [None, SAMPLES])
def test_overflow_is_found_and_named(samples):
    with pytest.raises(AssertionError):
        rewritten(overflows_in_the_middle).error()
    result = rewritten(overflows_in_the_middle, verify=True, samples=samples, skip=["rescale"])
    assert result.error() < 0.01 and result.matmuls.count("float16") == 8
    assert [(f.subject, f.detail[:7]) for f in findings(result.report, "out-of-range")] == [("m7", "reaches")]
    assert result.report.verdict == ("verified" if samples else "probed")
    assert ("prove no accuracy" in result.report.verdict_detail) == (samples is None)


@pytest.mark.parametrize("old_control_flow", [True, False])
def test_overflow_inside_a_loop(old_control_flow):
    def build(x):
        return within_loop(lambda h: overflows_in_the_middle(h) * 0.2, x)

    result = rewritten(build, None, old_control_flow, verify=True)
    # The body of a v1 loop is not rescaled.
    assert result.error() < 0.01 and result.matmuls.count("float16") == (8 if old_control_flow else 10)


def test_large_input_and_underflow_show_on_samples():
    large = {"x": SAMPLES["x"] * 1e6}
    assert rewritten(lambda x: dense(dense(x, scale=1e-3)), large, verify=True, samples=large).error() < 0.01
    tiny = {"x": SAMPLES["x"] * 1e-7}
    result = rewritten(lambda x: dense(dense(dense(x, scale=3e3), scale=3e3)), tiny, verify=True, samples=tiny)
    assert result.error() < 0.01 and "float16" in result.matmuls


def test_healthy_model_is_not_pinned():
    checked, static = (rewritten(lambda x: dense(tf.tanh(dense(x))), verify=verify) for verify in (True, False))
    assert checked.after == static.after and checked.report.ranges


def cancels(x):
    for i in range(30):
        x = x + 0.1 * tf.tanh(dense(x, seed=i))
        if i == 12:
            x = dense(x + 500, name="shifted") - dense(tf.fill([1, 8], 500.0), name="offset")
    return x


@pytest.mark.slow
def test_search_pins_few_ops_in_a_handful_of_runs(monkeypatch):
    assert rewritten(cancels, SAMPLES).error() > 0.01
    runs, original = [], Verifier._try
    monkeypatch.setattr(Verifier, "_try", lambda *arguments: runs.append(1) or original(*arguments))
    result = rewritten(cancels, SAMPLES, verify=True, samples=SAMPLES)
    assert result.error() <= 0.01 and result.matmuls.count("float16") >= 28 and len(runs) <= 8
    assert findings(result.report, "given-up")


def test_impossible_tolerance_ends_with_nothing_converted():
    result = rewritten(lambda x: dense(dense(x)), verify=True, samples=SAMPLES, tolerance=0)
    assert result.after == result.before and result.report.verdict == "verified"
    with pytest.raises(mprewrite.ModelError, match="Drop --force-half"):
        rewritten(overflows_in_the_middle, verify=True, force_half=["m7"])


@pytest.mark.slow
def test_tolerance_of_zero_holds_where_tensorflow_fuses_ops():
    def build(x):
        for seed in range(3):
            x = tf.nn.conv2d(x, normal(3, 3, 4, 4, seed=seed), 1, "SAME") + normal(4)
            x *= tf.tanh(tf.nn.softplus(x))
        return x

    images = {"x": normal(2, 8, 8, 4)}
    result = rewritten(build, images, verify=True, samples=images, tolerance=0)
    assert result.report.half_matmuls == 0 and max(result.report.errors.values()) == 0


def test_dropout_is_compared_with_the_same_draws():
    result = rewritten(lambda x: dense(tf.nn.dropout(dense(x), 0.5)), verify=True, samples=SAMPLES)
    assert result.matmuls == ["float16"] * 2 and max(result.report.errors.values()) < 0.01


def test_pins_reach_the_other_traces_of_a_layer(tmp_path):
    a, b = tf.Variable(normal(8, 8, scale=300)), tf.Variable(normal(8, 8, seed=1, scale=300))
    method = tf.function(lambda x: tf.tanh((x @ a @ b) / 3e2 / 3e3), [tf.TensorSpec([None, 8])])
    model = save_module(tmp_path, lambda m, x: method.python_function(x), a=a, b=b, method=method)
    loaded = tf.saved_model.load(str(convert(model, verify=True)[0]))
    assert error(method(X).numpy(), loaded.method(X).numpy()) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["attention overflows", "sigmoid underflows"])
def test_pins_reach_ops_without_weights_in_other_traces(tmp_path, fault):
    layers, x = tf_keras.layers, normal(2, 6, 8, scale=300 if fault == "attention overflows" else 0.1)
    tf_keras.utils.set_random_seed(0)
    given = tf_keras.Input((6, 8), name="x")
    if fault == "attention overflows":
        result = layers.Dense(2)(layers.Attention()([layers.Dense(8)(given), layers.Dense(8)(given)]))
    else:
        result = layers.Dense(1, "sigmoid", bias_initializer=tf_keras.initializers.Constant(-19))(given)
    model = tf_keras.Model(given, result)
    model.save(tmp_path / "model")
    out, report = convert(tmp_path / "model", verify=True, samples={"x": x})
    assert report.half_matmuls and error(model(x).numpy(), tf.saved_model.load(str(out))(x).numpy()) < 0.02


def test_check_that_compares_nothing_is_not_called_verified(tmp_path):
    model = save_module(tmp_path, lambda m, x: dense(x))
    for x in (np.full_like(X, np.nan), X[:0]):
        report = rewritten(dense, verify=True, samples={"x": x}).report
        assert report.verdict == "not checked" and "no finite output" in report.verdict_detail
        with pytest.raises(mprewrite.UsageError, match="nothing to compare"):
            mprewrite.compare(model, model, mprewrite.Options(samples={"x": x}))


@pytest.mark.slow
def test_other_traces_keep_only_the_weights_that_overflow(tmp_path):
    layers, given = tf_keras.layers, tf_keras.Input((6, 8), name="x")
    tf_keras.utils.set_random_seed(0)
    stream = given
    for size in (0.3, 0.3, 2e4, 0.3):
        start = tf_keras.initializers.RandomNormal(stddev=size)
        stream += layers.Dense(8, kernel_initializer=start)(layers.LayerNormalization()(stream))
    tf_keras.Model(given, stream).save(tmp_path / "model")
    out, _ = convert(tmp_path / "model", verify=True, samples={"x": normal(2, 6, 8)}, skip=["rescale"])
    assert sorted(array.dtype.name for array in stored(out).values() if array.ndim > 1) == ["float16"] * 3 + ["float32"]


def test_check_on_fresh_variables_says_so():
    result = rewritten(lambda x: x @ v1.get_variable("w", [8, 8]), verify=True, samples=SAMPLES)
    assert ["freshly initialized" in finding.detail for finding in findings(result.report, "warning")] == [True]


def test_saver_of_an_object_without_signatures_is_no_endpoint(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(8, 8))
    tf.saved_model.save(module, str(tmp_path / "model"))
    assert mprewrite.inspect(tmp_path / "model").signatures == ()
    assert "save it with a signature" in convert(tmp_path / "model", verify=True)[1].verdict_detail


def test_ops_that_reach_outside_are_never_run(tmp_path):
    target = tmp_path / "written"

    def writes(x):
        with tf.control_dependencies([tf.io.write_file(str(target), "")]):
            return dense(x)

    def prints_to_file(x):
        with tf.control_dependencies([tf.print(x, output_stream=f"file://{target}")]):
            return dense(x)

    builds = {
        "WriteFile": writes,
        "PrintV2": prints_to_file,
        "ReadFile": lambda x: dense(x) + tf.strings.to_number(tf.io.read_file(str(target))),
        "PyFunc": lambda x: dense(x) + v1.py_func(np.negative, [x], tf.float32, stateful=False),
        "Queue": lambda x: dense(x) + tf.queue.FIFOQueue(1, tf.float32).dequeue(),
        "Iterator": lambda x: dense(x) + v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(1.0)).get_next(),
    }
    for op, build in builds.items():
        report = rewritten(build, verify=True, outputs=["y"]).report
        assert (report.verdict, report.half_matmuls) == ("not checked", 1) and op in report.verdict_detail
    assert not target.exists()


def test_op_that_nothing_awaits_is_never_run(tmp_path):
    @tf.function(autograph=False)
    def writes(x):
        tf.io.write_file(str(tmp_path / "written"), "")
        return dense(x)

    graph = graph_of(writes, **SAMPLES)
    (function,), call = graph.library.function, next(node for node in graph.node if "Call" in node.op)
    function.control_ret.clear()
    function.signature.ClearField("control_output")
    for node in function.node_def:
        node.input[:] = [name for name in node.input if not name.startswith("^")]
    call.op = function.signature.name
    call.attr.clear()
    assert "WriteFile" in mprewrite.rewrite_graph(graph)[1].verdict_detail
    assert not (tmp_path / "written").exists()


@pytest.mark.slow
def test_probe_that_never_ends_or_is_not_finite(monkeypatch):
    report = rewritten(lambda x: tf.sqrt(dense(x) - 100), verify=True).report
    assert report.verdict == "not checked" and "float32 itself" in report.verdict_detail
    monkeypatch.setattr(machine, "PROBE_SECONDS", 1)
    report = rewritten(lambda x: tf.while_loop(lambda h: tf.size(h) > 0, tf.tanh, [dense(x)]), verify=True).report
    assert (report.verdict, report.half_matmuls) == ("not checked", 1) and "seconds" in report.verdict_detail


def test_memory_limit(monkeypatch):
    monkeypatch.setattr(worker, "memory_limit", lambda: 1)
    with worker.Worker() as limited, pytest.raises(CannotRun, match="memory"):
        limited.call(60, bytearray, 10**6)


@pytest.mark.slow
def test_training_step_is_compared_and_its_weights_are_not_changed(tmp_path):
    model = save_trainer(tmp_path)
    out, report = convert(model, verify=True, samples=[{"x": X, "y": Y}])
    assert report.verdict == "verified" and 0 < report.errors["train/updates"] < 0.01 > report.errors["train/loss"]
    for key, array in stored(model).items():
        np.testing.assert_array_equal(stored(out)[key], array)


def test_samples_are_forgiving(tmp_path):
    def build(x, ids, words):
        return dense(x + tf.cast(ids + tf.strings.length(words), tf.float32)[:, None])

    inputs = {"x": X, "ids": np.ones(16, np.int32), "words": np.array([b"a"] * 16, object)}
    for i in range(2):
        np.savez(
            tmp_path / f"{i}.npz", **{"x:0": X.astype(np.float64), "ids": np.ones(16, np.int64), "words": ["é"] * 16}
        )
    assert rewritten(build, inputs, verify=True, samples=tmp_path).report.verdict == "verified"
    np.savez(tmp_path / "lone.npz", X)
    for samples in (tmp_path / "lone.npz", ({"x": row[None]} for row in X[:2])):
        assert rewritten(dense, verify=True, samples=samples).report.verdict == "verified"


@pytest.mark.parametrize("samples", [{"z": X}, {"x": X[:, :3]}, {"x": X, "z": X}, {"x": np.array([["a"] * 8])}])
def test_wrong_samples_list_what_is_expected(samples):
    with pytest.raises(mprewrite.UsageError, match=r"takes x float32\[\?, 8\]"):
        rewritten(dense, verify=True, samples=samples)


@pytest.mark.slow
def test_compare_and_bench(tmp_path):
    out, _ = convert(DIGITS, tmp_path / "out")
    images = np.load(DIGIT_SAMPLES)["image"]
    comparison = mprewrite.compare(DIGITS, out, mprewrite.Options(samples=DIGIT_SAMPLES))
    (output,) = comparison.outputs
    assert comparison.passed and (output.top1_agreement, output.non_finite) == (1, (0, 0))
    assert output.error == pytest.approx(
        error(serve_object(DIGITS, image=images), serve_object(out, image=images)), rel=0.5
    )
    timing = mprewrite.bench(DIGITS, out, runs=4)
    assert [len(seconds) for seconds in timing.seconds] == [4, 4] and 0.01 < timing.speedup < 100


def test_compare_counts_what_is_not_finite(tmp_path):
    model = save_module(tmp_path, lambda m, x: overflows_in_the_middle(x))
    comparison = mprewrite.compare(model, convert(model)[0])
    assert not comparison.passed and comparison.outputs[0].non_finite[0] == 0 < comparison.outputs[0].non_finite[1]


def test_compare_fails_if_a_masked_output_comes_unmasked(tmp_path):
    def masked(filler):
        return save_module(tmp_path / str(filler), lambda m, x: tf.where(np.arange(8) < 7, dense(x), filler))

    first = masked(-np.inf)
    options = mprewrite.Options(samples=SAMPLES)
    verdicts = [mprewrite.compare(first, other, options).passed for other in (first, masked(0.0), masked(np.nan))]
    assert verdicts == [True, False, False]


@pytest.mark.slow
def test_step_that_overflows_at_the_smallest_scale_is_a_warning(tmp_path):
    def step(net, x, y):
        loss, gradients = net.gradients(x, y, lambda x, y: net.loss(x, y + 1e7))
        net.descend(gradients, 1e-9)
        return loss

    model = save_trainer(tmp_path, step)
    warnings = findings(convert(model, verify=True, min_scale=1)[1], "warning")
    assert ["--min-scale" in f.detail for f in warnings] == [True]
    assert not findings(convert(model, verify=True)[1], "warning")
    assert not findings(convert(model, verify=True, min_scale=1e-6)[1], "warning")


def test_shapes_that_an_older_tensorflow_recorded_do_not_stop_the_probe():
    graph = graph_of(lambda x: dense(x, name="m"), **SAMPLES)
    next(n for n in graph.node if n.name == "m").attr["_output_shapes"].list.shape.add().dim.add(size=3)
    assert mprewrite.rewrite_graph(graph)[1].verdict == "probed"


def test_large_error_on_made_up_inputs_is_repaired_if_that_is_cheap():
    offset = np.full(8, 250, np.float32)  # Too small for any rule to object to.

    def build(x):
        return dense(dense(x, scale=0.1) + offset - offset)

    result, unchecked = (rewritten(build, verify=verify, skip=["simplify"]) for verify in (True, False))
    assert result.error() < 0.01 < 0.1 < unchecked.error() and result.matmuls == ["float16"] * 2
    assert findings(result.report, "given-up") and not findings(result.report, "warning")


@pytest.mark.slow
@pytest.mark.parametrize(("other_layers", "is_repaired"), [(2, False), (30, True)])
def test_made_up_inputs_cost_at_most_a_tenth_of_the_work(other_layers, is_repaired):
    centred = normal(8, 8) - normal(8, 8).mean(0)

    def build(x):
        x = tf.matmul(x + 2000, centred, name="cancelling")
        for seed in range(other_layers):
            x = x + 0.1 * tf.tanh(dense(x, seed=seed))
        return x

    result = rewritten(build, verify=True)
    assert (result.dtype("cancelling") == "float32") == is_repaired == (result.error() < 0.01)
    assert result.report.half_work_share >= 0.9
    assert ["--samples" in f.detail for f in findings(result.report, "warning")] == [True] * (not is_repaired)


def test_token_that_the_samples_lack_is_found():
    table = normal(50, 8)
    table[1] *= 200

    def build(x):
        return dense(tf.tanh(dense(tf.gather(table, x), name="large", scale=500) / 500), name="after")

    result = rewritten(
        build, {"x": np.int32([1, 7])}, verify=True, samples={"x": np.int32([5, 6, 7, 8])}, skip=["simplify", "rescale"]
    )
    assert (result.dtype("large"), result.dtype("after")) == ("float32", "float16")
    assert result.report.verdict == "verified" and result.error() < 0.01
