"""--xla on TF1 graphs, whose top-level names stay fetchable."""

import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from support.compiled import compiled_calls, compiled_ops
from support.graphs import dense, error, graph_of, normal, rewritten, run, v1, v1_graph
from support.saved import convert, loaded_session, meta_graph, serve_object, serve_session
from support.trainers import assert_trains_alike, save_v1_trainer, v1_loss

X = normal(4, 8)


def two_layers(x):
    return dense(tf.tanh(dense(x, name="first"), name="hidden"), seed=1)


def executed_ops(graph_def, fetch):
    return {node.op for node in v1.graph_util.extract_sub_graph(graph_def, [fetch]).node}


def test_the_output_is_compiled_and_every_name_stays_fetchable():
    result = rewritten(two_layers, xla=True, verify=True)
    assert len(compiled_calls(result.after)) == 1 and "MatMul" not in executed_ops(result.after, "y")
    assert all(result.error(f"{node.name}:0") < 0.01 for node in result.before.node)


def test_converting_again_compiles_anew_or_gives_the_plain_graph_back():
    first = rewritten(two_layers, xla=True)
    for xla in (None, False):
        again, _ = mprewrite.rewrite_graph(first.after, mprewrite.Options(xla=xla))
        assert len(compiled_calls(again)) == len(again.library.function) == (xla is None)
        assert sum(node.op == "MatMul" for node in again.node) == 2
        assert all(error(run(first.before, name, x=X), run(again, name, x=X)) < 0.01 for name in ("y:0", "hidden:0"))


def test_a_loose_end_that_became_half_is_compiled():
    with v1_graph() as graph:
        tf.nn.relu(dense(v1.placeholder(tf.float32, [None, 8], "x")), name="y")
    result, report = mprewrite.rewrite_graph(graph.as_graph_def(), mprewrite.Options(xla=True))
    assert report.compiled_work_share == 1 and "MatMul" not in executed_ops(result, "y")
    assert error(run(graph.as_graph_def(), x=X), run(result, x=X)) < 0.01


def test_a_tensor_that_the_user_feeds_is_not_bypassed():
    before = graph_of(two_layers, x=X)
    options = mprewrite.Options(xla=True, inputs=["hidden"], outputs=["y"])
    result, report = mprewrite.rewrite_graph(before, options)
    assert compiled_calls(result) and report.verdict == "probed"
    assert error(run(before, hidden=X), run(result, hidden=X)) < 0.01


def in_a_loop(x):
    def body(i, h):
        return i + 1, tf.tanh(dense(h) + start)

    start = tf.tanh(dense(x, seed=1))
    return dense(tf.while_loop(lambda i, h: i < 3, body, [0, x])[1] + start, seed=2)


def in_a_branch(x):
    start = tf.tanh(dense(x))
    return tf.cond(x[0, 0] > 0, lambda: tf.tanh(dense(start, seed=1)), lambda: -dense(start, seed=2))


@pytest.mark.parametrize("old_control_flow", [True, False])
@pytest.mark.parametrize("build", [in_a_loop, in_a_branch])
def test_loops_and_branches_are_compiled_from_within(build, old_control_flow):
    result = rewritten(build, old_control_flow=old_control_flow, xla=True)
    assert compiled_ops(result.after)["MatMul"] == 3
    for x in (X, -X):
        assert error(run(result.before, x=x), run(result.after, x=x)) < 0.01


def test_a_loop_whose_tensors_grow_stays_uncompiled():
    def build(x):
        shapes = [tf.TensorShape([]), x.shape]
        return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, tf.concat([h, dense(h)], 0)), [0, x], shapes)[1]

    assert "MatMul" not in compiled_ops(rewritten(build, xla=True).after)


@pytest.mark.parametrize("resource", [True, False])
def test_an_output_needs_only_the_inputs_that_it_needed(tmp_path, resource):
    with v1_graph(), v1.Session() as session:
        x, other = (v1.placeholder(tf.float32, [None, 8], name) for name in ("x", "other"))
        w = v1.get_variable("w", initializer=normal(8, 8, scale=0.4), use_resource=resource)
        tower = tf.debugging.check_numerics(tf.tanh(x @ w), "", name="tower")
        outputs = {"both": tower + tf.debugging.check_numerics(tf.tanh(other @ w), ""), "alone": tf.exp(tower @ w)}
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x, "other": other}, outputs)
        names = [tower.name, outputs["alone"].name]
        expected = session.run(names, {x: X})
    result, report = convert(tmp_path / "model", xla=True, verify=True)
    assert report.compiled_work_share == 1 and compiled_ops(meta_graph(result).graph_def)["MatMul"] == 3
    with loaded_session(result) as (session, _):
        assert all(error(*pair) < 0.01 for pair in zip(expected, session.run(names, {"x:0": X}), strict=True))
    assert all(error(expected[1], serve(result, x=X, other=X)) < 0.01 for serve in (serve_object, serve_session))


def test_a_gradient_through_a_float16_result_is_still_refused(tmp_path):
    with v1_graph(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 8], "x")
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": two_layers(x)})
    loaded, x = tf.saved_model.load(str(convert(tmp_path / "model", xla=True)[0])), tf.constant(X)
    with pytest.raises(LookupError, match=r"mprewrite\.function"), tf.GradientTape() as tape:
        tape.watch(x)
        tape.gradient(loaded.signatures["serving_default"](x=x)["y"], x)


@pytest.mark.parametrize("resource", [True, False])
def test_a_train_op_trains_alike(tmp_path, resource):
    def build(x, y):
        loss = v1_loss(x, y, resource)
        return loss, v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)

    model = save_v1_trainer(tmp_path, build)
    result, report = convert(model, xla=True, verify=True)
    assert np.isclose(report.compiled_work_share, 1)
    assert_trains_alike(model, result / model.name)
