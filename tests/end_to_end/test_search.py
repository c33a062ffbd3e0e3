"""The search on samples keeps in float32 what causes a fault, and little else."""

import pytest
import tensorflow as tf
import tf_keras

from mprewrite.verification.measuring import Measurer
from mprewrite.verification.verifying import Verifier
from support.graphs import dense, error, normal, rewritten, run
from support.saved import convert, serve_object

ROWS, OTHER_ROWS = {"x": normal(2048, 8)}, {"x": normal(2048, 8, seed=1)}
FEW_ROWS = {"x": normal(64, 8)}


def searched(build, inputs=ROWS, old_control_flow=True, **options):
    result = rewritten(build, inputs, old_control_flow, verify=True, samples=inputs, **options)
    assert result.report.verdict == "verified"
    return result


def kept(result):
    return {d.node.split("/")[-1] for d in result.report.decisions if d.is_matmul and d.dtype == "float32"}


def layers(x, *widths, name, seed=0):
    for i, width in enumerate(widths):
        x = dense(tf.nn.relu(x) if i else x, width, f"{name}{i}", 1.4, seed + i)
    return x


def experts(x, route=lambda scores: tf.math.top_k(scores, 2)[1]):
    hidden = tf.nn.relu(dense(x, 32, "embed"))
    chosen = route(dense(hidden, 8, "router"))
    results = tf.reshape(layers(hidden, 128, 8 * 8, name="experts"), [-1, 8, 8])
    return tf.reduce_sum(tf.gather(results, chosen, batch_dims=1), 1)


ROUTES = {
    "top k": lambda scores: tf.math.top_k(scores, 2)[1],
    "argmax": lambda scores: tf.argmax(scores, 1)[:, None],
    "threshold": lambda scores: tf.cast(scores > 0.1, tf.int32) * tf.range(8),
}


@pytest.mark.parametrize("route", ROUTES)
def test_router_is_kept_with_what_leads_to_it_and_its_experts_are_not(route):
    result = searched(lambda x: experts(x, ROUTES[route]), dtype="bfloat16", tolerance=0.02)
    assert kept(result) == {"embed", "router"} and result.error() < 0.02
    assert error(run(result.before, **OTHER_ROWS), run(result.after, **OTHER_ROWS)) < 0.02


@pytest.mark.parametrize("old_control_flow", [True, False])
def test_router_in_a_loop(old_control_flow):
    def build(x):
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + experts(x + tf.cast(i, "float32"))), (0, x))[
            1
        ]

    result = searched(build, ROWS, old_control_flow)
    assert kept(result) == {"embed", "router"} and result.error() < 0.01


def test_choice_that_changes_in_a_late_batch_is_found():
    result = searched(experts, batch_size=32)
    assert kept(result) == {"embed", "router"} and result.error() < 0.01


def pose(x):
    features = tf.nn.relu(layers(x, 32, 32, name="backbone"))
    peaks = tf.argmax(dense(features, 4, "heatmaps"), 1)
    offsets = layers(features, 48, 48, 1, name="offsets", seed=5)[..., 0]
    return tf.cast(peaks, tf.float32) + tf.gather(offsets, peaks, batch_dims=1)


def two_stage_detector(x):
    features = tf.nn.relu(layers(x, 32, 32, name="backbone"))
    proposals = tf.math.top_k(dense(features, 1, "heatmaps")[..., 0], 8)[1]
    return tf.reduce_mean(layers(tf.gather(features, proposals, batch_dims=1), 96, 96, 4, name="boxes", seed=5), 1)


@pytest.mark.parametrize("build", [pose, two_stage_detector])
def test_head_that_a_choice_only_selects_from_stays_half(build):
    result = searched(build, {"x": normal(256, 32, 8)}, dtype="bfloat16")
    assert "heatmaps" in kept(result) <= {"backbone0", "backbone1", "heatmaps"} and result.error() < 0.01


def cancelling(x, name, offset=60.0):
    weight = normal(x.shape[-1], 8, scale=x.shape[-1] ** -0.5)
    return tf.matmul(x + offset, weight - weight.mean(0), name=name)


def test_choice_that_is_not_to_blame_keeps_nothing():
    def build(x):
        hidden = layers(x, 64, 64, 8, name="body")
        return cancelling(tf.where(hidden > 0, hidden, 0.1 * hidden), "head", 200.0)

    result = searched(build, FEW_ROWS, skip=["simplify"])
    assert kept(result) == {"head"} and result.error() < 0.01


def faulty_early_layer(x):
    x = cancelling(dense(x, name="first"), "cause", 200.0)
    for i in range(12):
        x = x + 0.2 * tf.tanh(dense(x, seed=i))
    return x


def test_cause_is_pinned_and_not_the_layers_that_pass_its_error_on(monkeypatch):
    tries, original = [], Verifier._try
    monkeypatch.setattr(Verifier, "_try", lambda *arguments: tries.append(1) or original(*arguments))
    first, second = (searched(faulty_early_layer, FEW_ROWS, skip=["simplify"]) for _ in range(2))
    assert kept(first) == {"cause"} and first.error() < 0.01 and len(tries) <= 2 * 4
    assert first.report.decisions == second.report.decisions


def test_cheap_layer_goes_first_of_two_that_do_equal_harm():
    def build(x):
        wide = tf.nn.relu(dense(x, 256))
        return cancelling(wide, "costly", 20.0) + cancelling(dense(x), "cheap", 20.0)

    options = {"skip": ["simplify"], "metrics": {"y": "error"}}
    alone = rewritten(build, FEW_ROWS, keep_float32=["cheap", "add_1"], skip=["simplify"]).error()
    both = rewritten(build, FEW_ROWS, skip=["simplify"]).error()
    result = searched(build, FEW_ROWS, tolerance=(alone + both) / 2, **options)
    assert kept(result) == {"cheap"} and result.error() < both


def test_model_that_differs_from_run_to_run_is_still_cured(monkeypatch):
    ranked_by_taps, original = [], Measurer.suspects
    monkeypatch.setattr(Measurer, "suspects", lambda *arguments: ranked_by_taps.append(1) or original(*arguments))
    result = searched(lambda x: tf.nn.dropout(faulty_early_layer(x), 0.5), FEW_ROWS, skip=["simplify"])
    assert ranked_by_taps and "cause" in kept(result) and result.report.half_work_share > 0.5


def test_each_signature_is_cured(tmp_path):
    builds = {"same": experts, "again": experts, "other": lambda x: experts(x, ROUTES["argmax"])}
    signatures = {
        name: tf.function(lambda x, build=build: {"y": build(x)}, [tf.TensorSpec([None, 8], name="x")], autograph=False)
        for name, build in builds.items()
    }
    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), signatures)
    out, report = convert(tmp_path / "model", verify=True, samples=ROWS)
    assert report.verdict == "verified" and report.half_work_share > 0.9
    loaded, x = tf.saved_model.load(str(out)), tf.constant(ROWS["x"])
    for name, build in builds.items():
        assert error(build(x).numpy(), loaded.signatures[name](x=x)["y"].numpy()) < 0.01


def test_small_column_is_traced_to_its_own_layer():
    def build(x):
        return tf.concat([layers(x, 64, 64, 8, name="body"), 1e-3 * cancelling(dense(x), "small", 900.0)], 1)

    result = searched(build, FEW_ROWS, skip=["simplify"])
    expected, actual = (run(graph, **FEW_ROWS)[:, 8:] for graph in (result.before, result.after))
    assert kept(result) == {"small"} and error(expected, actual) < 0.1


def test_detections_that_cross_a_threshold_keep_the_head_of_the_boxes_half():
    def build(x):
        features = tf.nn.relu(dense(x, 32, "backbone"))
        boxes = layers(features, 96, 96, 4, name="boxes", seed=5)
        return tf.boolean_mask(boxes, dense(features, 1, "scores")[:, 0] > 0.1)

    result = searched(build, {"x": normal(8192, 8)}, dtype="bfloat16", tolerance=0.02)
    assert kept(result) == {"backbone", "scores"} and result.error() < 0.02


@pytest.mark.slow
def test_recurrent_layer_counts_with_the_work_of_its_cudnn_form(tmp_path):
    tf_keras.utils.set_random_seed(0)
    given, x = tf_keras.Input((12, 8), name="x"), normal(32, 12, 8)
    model = tf_keras.Model(given, tf_keras.layers.Dense(8)(tf_keras.layers.LSTM(64)(given)))
    model.save(tmp_path / "model")
    unchecked, _ = convert(tmp_path / "model", tmp_path / "unchecked", dtype="bfloat16")
    tolerance = 0.97 * error(model(x).numpy(), serve_object(unchecked, x=x))
    out, report = convert(tmp_path / "model", verify=True, samples={"x": x}, dtype="bfloat16", tolerance=tolerance)
    assert report.half_work_share > 0.9 and error(model(x).numpy(), serve_object(out, x=x)) <= tolerance
