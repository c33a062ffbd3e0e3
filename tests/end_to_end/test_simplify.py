"""What simplify folds and respells in a whole rewrite, and what it must leave alone."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from mprewrite.passes.simplify import folding
from support.blocks import CAUSAL, MASKS, SHAPE, WIDTH, Weights, attend, chain, fused_norm, save_v1, save_v2, served_ops
from support.graphs import all_nodes, error, findings, graph_of, normal, rewritten, run, v1
from support.saved import convert, loaded_session, meta_graph, save_module, serve_object, serve_session, stored

X = normal(*SHAPE)
KERNEL = normal(3, 3, WIDTH, WIDTH, scale=0.1)
HALF = tf.float16.as_datatype_enum


def converted(model, **options):
    """Return the served ops, the folded variables and the report, after checking the result's numbers."""
    out, report = convert(model, **options)
    assert error(serve_object(model, x=X), serve_object(out, x=X)) < 0.01
    return served_ops(meta_graph(out).graph_def), [finding.subject for finding in findings(report, "folded")], report


@pytest.mark.sweep(quick=3)
@pytest.mark.parametrize("norm", ["fused norm", "arithmetic norm"])
@pytest.mark.parametrize(
    "layer", ["conv", "dilated", "depthwise", "transposed conv", "tensordot", "batched", "flipped kernel"]
)
def test_a_batch_norm_becomes_part_of_its_layer(tmp_path, layer, norm):
    ops, folded, report = converted(save_v2(tmp_path, chain(layer, "bias", norm, "relu")))
    assert folded == ["w0"]
    assert not {"FusedBatchNormV3", "Rsqrt", "Mul", "AddV2", "Transpose"} & set(ops)
    assert ops["BiasAdd"] == 1
    assert report.half_matmuls == report.matmuls


@pytest.mark.parametrize(
    ("names", "gone"),
    [
        (["normalized kernel"], {"Rsqrt", "Sum", "Mul"}),
        (["padded conv", "idle"], {"Pad", "Transpose", "Mul", "AddV2"}),
        (["conv", "erfc gelu"], {"Erfc", "Neg"}),
        (["conv", "tanh gelu"], {"Pow", "Tanh"}),
        (["conv", "swish", "conv"], {"IdentityN"}),
        (["conv", "layer norm"], {"SquaredDifference", "Maximum", "StopGradient"}),
        (["conv", "added row"], {"AddV2"}),
    ],
)
def test_slow_spellings_go(tmp_path, names, gone):
    ops, _, _ = converted(save_v2(tmp_path, chain(*names)))
    assert not gone & set(ops)


def test_a_norms_gain_goes_into_every_layer_that_reads_it(tmp_path):
    _, folded, _ = converted(save_v2(tmp_path, chain("conv", "pre-norm", "rms norm")))
    assert len(folded) == 4


def test_a_norm_with_no_layer_beside_it_becomes_constants_and_the_report_names_its_variables(tmp_path):
    ops, folded, report = converted(save_v2(tmp_path, chain("conv", "relu", "arithmetic norm", "relu", "batched")))
    assert (ops["Rsqrt"], folded) == (0, [])
    assert sorted(finding.subject for finding in findings(report, "precomputed")) == ["w1", "w2", "w3", "w4"]


def test_a_bias_comes_straight_after_its_matmul():
    result = rewritten(lambda x: chain("tensordot", "bias", "relu")(x, Weights()), {"x": X}, outputs=["y"])
    nodes = {node.name: node for node in result.after.node}
    served = {node.name for node in v1.graph_util.extract_sub_graph(result.after, ["y"]).node}
    assert [nodes[node.input[0]].op for node in nodes.values() if node.name in served and node.op == "BiasAdd"] == [
        "MatMul"
    ]
    assert result.error() < 0.005


def normalized(x):
    return fused_norm(x, Weights())


def convolved(module, x):
    return tf.nn.conv2d(x, module.kernel, 1, "SAME")


def reads_the_result_twice(module, x):
    result = convolved(module, x)
    return normalized(result) + result


def writes_the_kernel(module, x):
    module.kernel.assign(module.kernel * 1.0)
    return normalized(convolved(module, x))


MUST_NOT_FOLD = {
    "a kernel with two norms": lambda m, x: normalized(convolved(m, x)) + 0.5 * convolved(m, x * x),
    "a kernel that is also summed": lambda m, x: normalized(convolved(m, x)) + tf.reduce_sum(m.kernel * x[0, 0, 0]),
    "a result with another reader": reads_the_result_twice,
    "a written kernel": writes_the_kernel,
    "batch statistics": lambda m, x: v1.nn.fused_batch_norm(convolved(m, x), *Weights().statistics()[:2])[0],
    "a factor that varies": lambda m, x: convolved(m, x) * x[0, 0, 0],
    "a factor for each row": lambda m, x: convolved(m, x) * normal(4, 1),
    "a factor that would hide an overflow": lambda m, x: convolved(m, x) * 5000,
    "a negation": lambda m, x: -convolved(m, x),
    "a factor that would underflow": lambda m, x: convolved(m, x) * 1e-6,
}


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("case", MUST_NOT_FOLD)
def test_a_kernel_stays_as_it_is(tmp_path, case):
    model = save_module(tmp_path, MUST_NOT_FOLD[case], X, kernel=KERNEL)
    out, report = convert(model)
    assert not findings(report, "folded")
    np.testing.assert_allclose(*stored(out).values(), KERNEL, atol=1e-3)
    assert error(serve_object(model, x=X), serve_object(out, x=X)) < 0.01


def test_a_kernel_that_another_method_returns_stays_as_it_is(tmp_path):
    module = tf.Module()
    module.kernel = tf.Variable(KERNEL)
    module.peek = tf.function(lambda: tf.identity(module.kernel), [])
    module.serve = tf.function(lambda x: normalized(convolved(module, x)), [tf.TensorSpec(SHAPE, name="x")])
    tf.saved_model.save(module, str(tmp_path / "model"), {"serving_default": module.serve})
    loaded = tf.saved_model.load(str(convert(tmp_path / "model")[0]))
    assert error(KERNEL, loaded.peek().numpy()) < 0.002


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize(
    "options", [{"weights": "float32"}, {"skip": ["simplify"]}, {"keep_float32": ["FusedBatchNormV3"]}]
)
def test_options_that_leave_a_batch_norm(tmp_path, options):
    ops, folded, _ = converted(save_v2(tmp_path, chain("conv", "fused norm")), **options)
    assert (ops["FusedBatchNormV3"], folded) == (1, [])


def test_a_model_that_gains_nothing_from_half_is_not_simplified(tmp_path):
    _, report = convert(save_v2(tmp_path, chain("idle", "erfc gelu")))
    assert not report.changed


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("use_resource", [False, True])
def test_a_v1_model_is_folded_and_verified(tmp_path, use_resource):
    model = save_v1(tmp_path, chain("conv", "fused norm", "relu", "conv1d", "factor", "conv", "factor"), use_resource)
    out, report = convert(model, verify=True, samples={"x": X})
    assert (report.verdict, len(findings(report, "folded")), report.half_matmuls) == ("verified", 2, 3)
    assert error(serve_session(model, x=X), serve_session(out, x=X)) < 0.01
    products = []
    for folder in (model, out):
        with loaded_session(folder) as (session, _):
            products.append(session.run("Conv2D:0", {"x:0": X}))
    assert error(*products) < 0.005


OLD_NAMES = ("Const", "Conv2D", "BiasAdd", "FusedBatchNormV3")


def test_old_names_keep_their_meaning_in_half():
    result = rewritten(lambda x: chain("conv", "bias", "fused norm", "relu")(x, Weights()), {"x": X})
    assert "FusedBatchNormV3" not in served_ops(result.after)
    for name in (*OLD_NAMES, "y"):
        assert result.error(f"{name}:0") < 0.005


def test_a_batch_norm_that_is_the_output_no_longer_runs_and_old_names_keep_their_meaning(tmp_path):
    model = save_v1(tmp_path, chain("tensordot", "fused norm"), use_resource=False)
    names, results = ["Tensordot:0", *(f"FusedBatchNormV3:{index}" for index in range(3))], []
    for folder in (model, convert(model)[0]):
        with loaded_session(folder) as (session, meta):
            results.append(session.run(names, {"x:0": X}))
    assert max(map(error, *results)) < 0.005
    served = v1.graph_util.extract_sub_graph(meta.graph_def, ["FusedBatchNormV3"])
    assert "FusedBatchNormV3" not in {node.op for node in served.node}


def test_with_outputs_named_a_tensor_whose_numbers_change_loses_its_name():
    result = rewritten(lambda x: chain("conv", "bias", "fused norm", "relu")(x, Weights()), {"x": X}, outputs=["y"])
    assert {node.name for node in result.after.node}.isdisjoint(OLD_NAMES)
    assert result.error() < 0.005


@pytest.mark.parametrize("use_resource", [False, True])
def test_with_outputs_named_the_tensors_that_variables_list_stay(tmp_path, use_resource):
    def network(x, w):
        drawn = v1.Variable(v1.truncated_normal([WIDTH, WIDTH], seed=1), use_resource=use_resource)  # Adds a mean of 0.
        return tf.matmul(chain("conv", "fused norm", "relu")(x, w), drawn)

    model = save_v1(tmp_path, network, use_resource)
    output = meta_graph(model).signature_def["serving_default"].outputs["y"].name
    out, report = convert(model, outputs=[output])
    assert findings(report, "folded")
    assert error(serve_session(model, x=X), serve_session(out, x=X)) < 0.01


def test_a_fed_tensor_is_not_taken_for_a_constant():
    def build(x):
        return tf.nn.conv2d(x, KERNEL, 1, "SAME") * tf.constant(np.full(WIDTH, 2, np.float32), name="gain")

    before, fed = graph_of(build, x=X), {"x": X, "gain": normal(WIDTH)}
    after, _ = mprewrite.rewrite_graph(before, mprewrite.Options(verify=False, inputs=list(fed), outputs=["y"]))
    assert error(run(before, **fed), run(after, **fed)) < 0.005


@pytest.mark.parametrize("default", [1.0, 2.0])
def test_a_named_scalar_can_still_be_fed(default):
    result = rewritten(lambda x: tf.nn.conv2d(x, KERNEL, 1, "SAME") / tf.constant(default, name="heat"), {"x": X})
    result.inputs["heat"] = np.float32(0.2)
    assert result.error() < 0.005


def test_a_mask_behind_other_arithmetic_stays_as_it_is():
    def masked(scores, keep):
        return MASKS["minus 1e9"](tf.where(CAUSAL, scores, -1e9) * 0.5, keep)

    assert rewritten(lambda x: attend(chain("conv")(x, Weights()), masked), {"x": X}).error() < 0.01


@pytest.mark.slow
def test_verification_compares_with_the_model_before_the_pass(tmp_path, monkeypatch):
    rebuild = folding._Folder._rebuild
    monkeypatch.setattr(
        folding._Folder, "_rebuild", lambda self, tail: rebuild(self, replace(tail, shift=tail.shift + 1))
    )
    model = save_v2(tmp_path, chain("conv", "fused norm"))
    ops, folded, report = converted(model, verify=True, samples={"x": X})
    assert (report.verdict, ops["FusedBatchNormV3"], folded) == ("verified", 1, [])
    assert findings(report, "not-simplified")


def test_an_op_that_simplify_added_can_be_named(tmp_path):
    model = save_v2(tmp_path, chain("conv", "erfc gelu", "conv"))
    name = next(decision.node for decision in convert(model)[1].decisions if decision.op == "Erf")
    report = converted(model, keep_float32=[name])[2]
    assert [decision.dtype for decision in report.decisions if decision.op == "Erf"] == ["float32"]
    with pytest.raises(mprewrite.UsageError, match="matches no op"):
        convert(model, keep_float32=[f"{name}_typo"])


def softmax_dtypes(graph_def):
    return {node.attr["T"].type for node in all_nodes(graph_def) if node.op == "Softmax"}


@pytest.mark.sweep(quick=4)
@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_masked_attention_stays_half_and_empty_rows_stay_right(mask, verify):
    def build(x):
        return attend(chain("conv")(x, Weights()), MASKS[mask])

    result = rewritten(build, {"x": X}, verify=verify, samples={"x": X} if verify else None, outputs=["y"])
    assert softmax_dtypes(result.after) == {HALF}
    assert result.error() < 0.01


@pytest.mark.parametrize("filler", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_mask_that_is_fed_may_hold_anything(filler):
    mask = np.where(normal(3, 1, 4, 4) > 0.5, 0, filler).astype(np.float32)
    mask[0], mask[1, :, 0] = filler, 500 + normal(4)

    def build(x, mask):
        return attend(chain("conv")(x, Weights()), lambda scores, _: scores + mask)

    result = rewritten(build, {"x": X, "mask": mask}, outputs=["y"])
    assert softmax_dtypes(result.after) == {HALF}
    assert result.error() < 0.01


@pytest.mark.sweep(quick=6)
@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_that_was_not_shifted_keeps_its_softmax_float32(mask):
    result = rewritten(lambda x: attend(chain("conv")(x, Weights()), MASKS[mask]), {"x": X}, skip=["simplify"])
    assert softmax_dtypes(result.after) == {tf.float32.as_datatype_enum}
    assert result.error() < 0.01


def test_attention_weights_that_are_returned_stay_float32():
    def build(x):
        weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True), name="weights")
        return tf.matmul(weights, x)

    result = rewritten(build, {"x": X}, outputs=["y", "weights"])
    assert result.dtype("weights") == "float32"


def test_a_gelu_of_large_numbers_stays_half():
    def build(x):
        return chain("tanh gelu", "conv")(tf.nn.conv2d(x, KERNEL * 300, 1, "SAME"), Weights())

    result = rewritten(build, {"x": X}, verify=True, samples={"x": X}, outputs=["y"])
    assert served_ops(result.after)["Cast"] <= 5  # In, out, and three scalars that Grappler folds.
    assert result.error() < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("is_exported", [False, True])
def test_batch_norms_that_a_training_trace_updates_stay_and_the_report_names_the_cure(tmp_path, is_exported):
    keras = pytest.importorskip("tf_keras")
    layers = keras.layers
    body = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.Flatten(), layers.Dense(8)]
    model = keras.Sequential([keras.Input(SHAPE[1:], name="x"), *body, layers.BatchNormalization(), layers.Dense(4)])
    (model.export if is_exported else model.save)(str(tmp_path / "model"))
    out, report = convert(tmp_path / "model")
    assert error(serve_object(tmp_path / "model", x=X), serve_object(out, x=X)) < 0.01
    stuck = [finding.subject for finding in findings(report, "not-folded")]
    assert len(findings(report, "folded")) == (2 if is_exported else 0)
    assert stuck == ([] if is_exported else [f"{body[1].name}/moving_variance and 1 more"])


@pytest.mark.parametrize("is_tied", [True, False])
def test_tied_table_is_looked_up_in_its_value_so_that_reads_do_not_copy_it(tmp_path, is_tied):
    def serve(m, x):
        return tf.matmul(tf.gather(m.table, x), m.table if is_tied else m.head, transpose_b=True)

    ids = np.int32([[3, 1, 4], [1, 5, 9]])
    model = save_module(tmp_path, serve, ids, table=normal(64, 16), head=normal(64, 16, seed=1))
    out, _ = convert(model)
    assert any(node.op == "ResourceGather" for node in all_nodes(meta_graph(out).graph_def)) != is_tied
    assert stored(out)["table/.ATTRIBUTES/VARIABLE_VALUE"].dtype == np.float16
    assert error(serve_object(model, x=ids), serve_object(out, x=ids)) < 0.005


@pytest.mark.parametrize(
    "rule", [lambda dy, h: dy, lambda dy, h: dy * tf.sigmoid(h), lambda dy, h: -dy * tf.sigmoid(h) * (1 + h)]
)
def test_a_swish_keeps_a_gradient_that_is_not_its_own(tmp_path, rule):
    @tf.custom_gradient
    def swish(h):
        return h * tf.sigmoid(h), lambda dy: rule(dy, h)

    model, gradients = save_module(tmp_path, lambda m, x: swish(x @ m.w) @ m.w, w=normal(8, 8, scale=0.3)), []
    for folder in (model, convert(model, dtype="bfloat16")[0]):
        loaded, x = tf.saved_model.load(str(folder)), tf.constant(normal(4, 8))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = loaded.serve(x)["y"]
        gradients.append(tape.gradient(y, x).numpy())
    assert error(*gradients) < 0.03
